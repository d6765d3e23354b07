#include "worker/text/vocabulary.h"

#include <algorithm>

#include "worker/base/quote.h"
#include "worker/base/status.h"

namespace lockstep {

void TokenStrings::Set(TokenId id, absl::string_view text) {
  if (id >= size()) spans_.resize(id + 1);
  spans_[id] = {static_cast<uint32_t>(buffer_.size()), static_cast<uint32_t>(text.size())};
  buffer_.append(text.data(), text.size());
}

Vocabulary::Vocabulary(size_t expected_tokens)
    : spellings_(std::make_unique<TokenStrings>()),
      ids_(0, BySpelling{spellings_.get()}, BySpelling{spellings_.get()}) {
  ids_.reserve(expected_tokens);
}

absl::Status Vocabulary::Add(absl::string_view spelling, TokenId id) {
  if (const absl::string_view other = spellings()[id]; !other.empty()) {
    return InvalidArgument(Quoted(other), " and ", Quoted(spelling), " share id ", id);
  }
  spellings_->Set(id, spelling);
  ++num_tokens_;
  max_spelling_bytes_ = std::max(max_spelling_bytes_, spelling.size());
  if (spelling.empty()) return absl::OkStatus();  // No text yields it.
  if (!ids_.insert(id).second) return InvalidArgument(Quoted(spelling), " is listed twice");
  return absl::OkStatus();
}

}  // namespace lockstep
