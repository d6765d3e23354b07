#include "worker/api/routes/logprobs.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <absl/strings/str_format.h>

#include "worker/base/utf8.h"

namespace lockstep {
namespace {

JsonObject DescribeForChat(const TokenNamer& namer, TokenId token, float logprob) {
  JsonList bytes;
  for (const uint8_t byte : namer.Bytes(token)) bytes.Add(int{byte});
  return JsonObject()
      .Add("token", namer.Name(token))
      .Add("logprob", Writable(logprob))
      .Add("bytes", bytes);
}

// The likeliest first.
std::vector<TokenLogprob> TopAndActual(const ScoredToken& token) {
  std::vector<TokenLogprob> entries = token.top;
  if (std::ranges::count(entries, token.token, &TokenLogprob::token) == 0) {
    entries.push_back({token.token, token.logprob});
  }
  return entries;
}

}  // namespace

float Writable(float logprob) { return std::max(logprob, -9999.0F); }

absl::string_view TokenNamer::Bytes(TokenId id) const {
  return tokenizer == nullptr ? "" : tokenizer->Bytes(id);
}

std::string TokenNamer::Name(TokenId id) const {
  const absl::string_view bytes = Bytes(id);
  if (by_id || bytes.empty()) return absl::StrCat("token_id:", id);
  if (IsUtf8(bytes)) return std::string(bytes);
  std::string name = "bytes:";
  for (const uint8_t byte : bytes) absl::StrAppendFormat(&name, "\\x%02x", byte);
  return name;
}

JsonObject ChatLogprob(const TokenNamer& namer, const ScoredToken& token) {
  JsonList top;
  for (const auto& [other, logprob] : token.top) top.Add(DescribeForChat(namer, other, logprob));
  return DescribeForChat(namer, token.token, token.logprob).Add("top_logprobs", top);
}

JsonObject PromptLogprob(const TokenNamer& namer, const ScoredToken& token) {
  const std::vector<TokenLogprob> entries = TopAndActual(token);
  JsonObject by_id;
  const auto add = [&](size_t place) {
    const auto& [id, logprob] = entries[place];
    by_id.Add(absl::StrCat(id),
              JsonObject()
                  .Add("logprob", Writable(logprob))
                  .Add("rank", place < token.top.size() ? JsonText(place + 1) : JsonText(nullptr))
                  .Add("decoded_token", namer.Name(id)));
  };
  // Clients take the first for the prompt's own.
  const size_t actual =
      std::ranges::find(entries, token.token, &TokenLogprob::token) - entries.begin();
  add(actual);
  for (size_t place = 0; place < entries.size(); ++place) {
    if (place != actual) add(place);
  }
  return by_id;
}

void CompletionLogprobs::Add(const ScoredToken& token, int64_t text_offset) {
  JsonObject top;
  std::vector<std::string> names;
  for (const auto& [id, logprob] : TopAndActual(token)) {
    std::string name = namer_.Name(id);
    if (std::ranges::count(names, name) > 0) continue;  // As with a space and its fallback byte.
    top.Add(name, Writable(logprob));
    names.push_back(std::move(name));
  }
  tokens_.Add(namer_.Name(token.token));
  logprobs_.Add(Writable(token.logprob));
  top_.Add(top);
  offsets_.Add(text_offset);
}

void CompletionLogprobs::AddUnscored(TokenId token, int64_t text_offset) {
  tokens_.Add(namer_.Name(token));
  logprobs_.Add(nullptr);
  top_.Add(nullptr);
  offsets_.Add(text_offset);
}

JsonObject CompletionLogprobs::Take() {
  return JsonObject()
      .Add("tokens", std::exchange(tokens_, {}))
      .Add("token_logprobs", std::exchange(logprobs_, {}))
      .Add("top_logprobs", std::exchange(top_, {}))
      .Add("text_offset", std::exchange(offsets_, {}));
}

int64_t CompletionLogprobs::bytes() const {
  return tokens_.bytes() + logprobs_.bytes() + top_.bytes() + offsets_.bytes();
}

int64_t ExpectedLogprobsBytes(const Request& request, bool holds_output_logprobs) {
  constexpr int64_t kEntryBytes = 64;
  // Most answers end long before their limit. Room for all of it would keep others waiting.
  constexpr int kUsualTokens = 256;
  int64_t num_entries = 0;
  if (request.num_prompt_top_logprobs) {
    num_entries += std::ssize(request.prompt) * (1 + *request.num_prompt_top_logprobs);
  }
  if (holds_output_logprobs) {
    const int64_t num_tokens = std::min(request.max_tokens.value_or(kUsualTokens), kUsualTokens);
    num_entries += num_tokens * (1 + request.num_top_logprobs);
  }
  return num_entries * kEntryBytes;
}

}  // namespace lockstep
