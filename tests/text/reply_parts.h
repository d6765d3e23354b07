// What holds of every reply, for the tests of ReplyParser and its fuzzer.
#pragma once

#include <algorithm>
#include <cstddef>
#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <glog/logging.h>

#include "worker/base/quote.h"
#include "worker/base/utf8.h"
#include "worker/text/chat/reply_parser.h"

namespace lockstep {

// A reply's deltas, joined.
struct ReplyParts {
  bool operator==(const ReplyParts&) const = default;

  void Add(const ReplyDelta& delta) {
    const auto append = [](std::string& to, const std::string& piece) {
      CHECK_EQ(ValidUtf8Size(piece), piece.size());
      to += piece;
    };
    append(reasoning, delta.reasoning);
    append(content, delta.content);
    for (const ToolCallDelta& call : delta.tool_calls) {
      if (!call.name.empty()) calls.emplace_back();
      CHECK_EQ(call.index + 1, std::ssize(calls));
      append(calls.back().first, call.name);
      append(calls.back().second, call.arguments);
      CHECK(calls.back().second.starts_with('{'));
    }
  }

  friend std::ostream& operator<<(std::ostream& out, const ReplyParts& parts) {
    out << "reasoning " << Quoted(parts.reasoning) << ", content " << Quoted(parts.content);
    for (const auto& [name, arguments] : parts.calls) out << ", " << name << arguments;
    return out;
  }

  std::string reasoning;
  std::string content;
  std::vector<std::pair<std::string, std::string>> calls;  // Name and arguments.
};

// Pieces have `piece_size()` bytes, rounded up to whole characters.
inline ReplyParts ParseInPieces(const ReplyParser::Options& options, absl::string_view text,
                                absl::FunctionRef<size_t()> piece_size) {
  ReplyParser parser(options);
  ReplyParts parts;
  while (!text.empty()) {
    size_t size = std::min(piece_size(), text.size());
    while (size < text.size() && IsContinuationByte(text[size])) ++size;
    parts.Add(parser.Push(text.substr(0, size)));
    text.remove_prefix(size);
  }
  parts.Add(parser.Flush());
  CHECK_EQ(parser.held_bytes(), 0U);
  return parts;
}

inline ReplyParts ParseWhole(const ReplyParser::Options& options, absl::string_view text) {
  return ParseInPieces(options, text, [&] { return text.size(); });
}

// Without a call, nothing goes but the markers of reasoning and the white space around them.
inline bool KeepsAllText(const ReplyParser::Options& options, absl::string_view text,
                         const ReplyParts& parts) {
  if (!parts.calls.empty()) return true;
  if (options.format.reasoning == ReasoningFormat::kNone) return parts.content == text;
  const auto words = [](absl::string_view from) {
    std::string kept(from);
    std::erase_if(kept, absl::ascii_isspace);
    while (absl::StrReplaceAll({{"<think>", ""}, {"</think>", ""}}, &kept) > 0) {
    }
    return kept;
  };
  return words(parts.reasoning + parts.content) == words(text);
}

// Every combination, from the bits of a number.
inline ReplyParser::Options OptionsFromBits(size_t bits) {
  return {
      .format = {static_cast<ToolFormat>(bits & 3), static_cast<ReasoningFormat>(bits >> 2 & 1)},
      .starts_in_reasoning = (bits & 8) != 0,
      .single_call = (bits & 16) != 0};
}

}  // namespace lockstep
