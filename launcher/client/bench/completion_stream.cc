#include "launcher/client/bench/completion_stream.h"

#include <algorithm>
#include <limits>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/strip.h>
#include <nlohmann/json.hpp>

#include "worker/base/json.h"
#include "worker/base/status.h"

namespace lockstep::bench {
namespace {

constexpr size_t kMaxQuotedBytes = 400;

template <typename... Pieces>
absl::Status Fault(const Pieces&... pieces) {
  return absl::InternalError(absl::StrCat(pieces...));
}

// Like Member, these two give null for whatever is missing or of another type.
Json Parse(absl::string_view text) { return ParseClientJson(text, "it").value_or(Json()); }

const Json& First(const Json& list) {
  static const Json kNull;
  return list.is_array() && !list.empty() ? list.front() : kNull;
}

std::optional<int> Count(const Json& value) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() > std::numeric_limits<int>::max())
    return std::nullopt;
  return value.get<int>();
}

std::string OneLine(absl::string_view text) {
  std::string line(text.substr(0, kMaxQuotedBytes));
  std::ranges::replace_if(line, absl::ascii_iscntrl, ' ');
  absl::RemoveExtraAsciiWhitespace(&line);
  return text.size() > kMaxQuotedBytes ? line + "..." : line;
}

}  // namespace

absl::Status CompletionStream::Read(absl::string_view bytes, double now) {
  while (true) {
    const size_t end = bytes.find('\n');
    absl::StrAppend(&line_, bytes.substr(0, end));
    if (line_.size() + data_.size() > kMaxMessageBytes) {
      return Fault("sent an event of more than ", kMaxMessageBytes, " bytes");
    }
    if (end == absl::string_view::npos) return absl::OkStatus();
    RETURN_IF_ERROR(ReadLine(absl::StripSuffix(line_, "\r"), now));
    line_.clear();
    bytes.remove_prefix(end + 1);
  }
}

absl::Status CompletionStream::End(double now) {
  RETURN_IF_ERROR(Read("\n\n", now));  // Not every server closes its last event.
  if (!has_events_) return Fault("did not stream its answer; it must know \"stream\"");
  if (!has_finished_) return Fault("broke an answer off; its log may say why");
  if (!has_usage_) {
    return Fault("sent no usage, so its tokens cannot be counted; it must know \"stream_options\"");
  }
  return absl::OkStatus();
}

absl::Status CompletionStream::ReadLine(absl::string_view line, double now) {
  if (absl::ConsumePrefix(&line, "data:")) {
    absl::StrAppend(&data_, line, "\n");
  } else if (absl::ConsumePrefix(&line, "error:")) {  // Older llama.cpp's.
    return Fault("failed: ", ErrorMessage(line));
  } else if (line.empty() && !data_.empty()) {
    return ReadEvent(absl::StripAsciiWhitespace(std::exchange(data_, {})), now);
  }
  return absl::OkStatus();
}

absl::Status CompletionStream::ReadEvent(absl::string_view data, double now) {
  has_events_ = true;
  if (data == "[DONE]") has_finished_ = true;
  if (data == "[DONE]" || data.empty()) return absl::OkStatus();
  const Json event = Parse(data);
  if (!event.is_object()) return Fault("sent an event that is no JSON object: ", OneLine(data));
  if (!Member(event, "error").is_null() || Member(event, "object") == "error") {
    return Fault("failed: ", ErrorMessage(data));
  }

  int num_new = 0;
  const Json& usage = Member(event, "usage");
  if (const std::optional<int> total = Count(Member(usage, "completion_tokens"))) {
    // Some count an end of text on top.
    if (*total - 1 > max_tokens_)
      return Fault("counted ", *total, " tokens in an answer of at most ", max_tokens_);
    has_usage_ = true;
    num_new = *total - std::exchange(timing_.completion_tokens, *total);
    timing_.prompt_tokens = Count(Member(usage, "prompt_tokens")).value_or(timing_.prompt_tokens);
    for (const Json* cached : {&Member(Member(event, "timings"), "cache_n"),  // llama.cpp's.
                               &Member(Member(usage, "prompt_tokens_details"), "cached_tokens")}) {
      timing_.cached_tokens = Count(*cached).value_or(timing_.cached_tokens);
    }
  }

  // A token may have no text, but neither have the events that only open or close a stream.
  const Json& choice = First(Member(event, "choices"));
  const Json& text = Member(choice, "text");
  if (knows_piece_sizes_ && num_new > 0) {
    timing_.pieces.push_back({now, num_new});
  } else if (text.is_string() && !text.get_ref<const std::string&>().empty()) {
    timing_.pieces.push_back({now});
    knows_piece_sizes_ = false;
  }
  if (Member(choice, "finish_reason").is_string()) has_finished_ = true;
  return absl::OkStatus();
}

std::optional<std::string> FirstModel(absl::string_view body) {
  const Json list = Parse(body);
  const Json& id = Member(First(Member(list, "data")), "id");
  return id.is_string() ? std::optional(id.get<std::string>()) : std::nullopt;
}

std::string ErrorMessage(absl::string_view body) {
  const Json json = Parse(body);
  const Json& error = Member(json, "error");
  for (const Json* message :
       {&Member(error, "message"), &error, &Member(json, "message"), &Member(json, "detail")}) {
    if (message->is_string()) return OneLine(message->get<std::string>());
  }
  return OneLine(body);
}

}  // namespace lockstep::bench
