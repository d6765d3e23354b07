// A model's text files, simple enough to read token ids by eye: each byte is the token of that id.
#pragma once

#include <string>
#include <vector>

#include <absl/strings/str_format.h>
#include <glog/logging.h>

#include "tests/support/files.h"
#include "worker/api/served_model.h"
#include "worker/scheduler/request.h"

namespace lockstep {

inline constexpr TokenId kBos = 256;
inline constexpr TokenId kEos = 257;        // In generation_config.json.
inline constexpr TokenId kEndOfTurn = 258;  // Only in tokenizer_config.json.
inline constexpr TokenId kWord = 259;       // "word"
inline constexpr RequestLimits kToyLimits = {.vocab_size = 260, .max_model_len = 64};

inline std::vector<TokenId> Ids(absl::string_view text) {
  std::vector<TokenId> ids;
  for (const unsigned char byte : text) ids.push_back(byte);
  return ids;
}

inline RequestUpdate Output(const std::vector<TokenId>& ids,
                            std::optional<FinishReason> finish = std::nullopt) {
  RequestUpdate update{.finish = finish};
  for (const TokenId id : ids) update.output.push_back({.token = id, .logprob = -0.5F});
  return update;
}

inline void WriteToyTokenizer(const TempFolder& folder) {
  std::string bytes;
  for (int id = 0; id < 256; ++id) absl::StrAppendFormat(&bytes, R"("<0x%02X>": %d, )", id, id);
  folder.Write("tokenizer.json", absl::StrFormat(R"({
    "added_tokens": [
      {"id": 256, "content": "<s>", "special": true, "normalized": false},
      {"id": 257, "content": "</s>", "special": true, "normalized": false},
      {"id": 258, "content": "<end>", "special": true, "normalized": false}],
    "post_processor": {
      "type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
      "special_tokens": {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}}},
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "ByteFallback"}, {"type": "Fuse"},
      {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    "model": {"type": "BPE", "byte_fallback": true, "merges": [],
              "vocab": {%s "<s>": 256, "</s>": 257, "<end>": 258, "word": 259}}})",
                                                 bytes));
  folder.Write("tokenizer_config.json",
               R"({"bos_token": "<s>", "eos_token": "<end>", "chat_template": ")"
               "{{ bos_token }}{% for m in messages %}"
               "{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
               "{{ m.role }}:{{ m.content }};{% endfor %}"
               "{% if add_generation_prompt %}bot:{% endif %}\"}");
}

inline ServedModel LoadToyModel(absl::string_view generation_config = R"({"eos_token_id": 257})",
                                bool with_tokenizer = true) {
  const TempFolder folder;
  folder.Write("config.json", "{}");
  folder.Write("generation_config.json", generation_config);
  if (with_tokenizer) WriteToyTokenizer(folder);
  absl::StatusOr<ServedModel> model = ServedModel::Load(folder.path(), "toy", {}, with_tokenizer);
  CHECK(model.ok()) << model.status();
  return *std::move(model);
}

}  // namespace lockstep
