#pragma once

#include <vector>

#include "kernels/types.h"
#include "worker/text/added_tokens.h"
#include "worker/text/bpe.h"
#include "worker/text/normalizer.h"
#include "worker/text/pre_tokenizer.h"
#include "worker/text/token_decoder.h"
#include "worker/text/vocabulary.h"

namespace lockstep {

// All that defines a tokenizer, checked, and free of the file format it came from.
struct TokenizerSpec {
  std::vector<AddedToken> added_tokens;
  Normalizer normalizer;
  PreTokenizer pre_tokenizer;

  Vocabulary vocabulary;
  std::vector<TokenId> whole_tokens;  // Cut out of the normalized text, and so never merged.
  std::vector<Merge> merges;
  Bpe::Options bpe_options;

  // The special tokens that go around a text.
  std::vector<TokenId> prefix;
  std::vector<TokenId> suffix;

  DecoderRules decoder_rules;
};

}  // namespace lockstep
