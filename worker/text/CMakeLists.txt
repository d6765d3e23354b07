lockstep_library(text
  SOURCES added_tokens.cc bpe.cc detokenizer.cc merge_rules.cc normalizer.cc pre_tokenizer.cc
          regex.cc sentencepiece.cc stop_strings.cc token_decoder.cc tokenizer.cc
          tokenizer_config.cc tokenizer_folder.cc tokenizer_json.cc vocabulary.cc whole_chars.cc
          word_cache.cc word_patterns.cc
  PUBLIC lockstep::base
  PRIVATE absl::fixed_array absl::function_ref PkgConfig::pcre2 PkgConfig::utf8proc
          PkgConfig::protobuf simdjson::simdjson)
