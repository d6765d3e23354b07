// What a chat template expects of messages, and how it writes a model's calls. Templates say so in
// too many ways to tell from their text, so it is found by rendering small chats.
#pragma once

#include <functional>
#include <string>

#include <absl/container/flat_hash_set.h>
#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "worker/text/chat/reply_format.h"

namespace lockstep {

struct TemplateTraits {
  ReplyFormat reply_format;
  bool knows_developer_role = false;
  absl::flat_hash_set<std::string> roles_reading_parts;  // It shows each part of their content.
  absl::flat_hash_set<std::string> roles_needing_parts;  // It would lose a plain string.
};

// Renders the template with the variables in the text of a JSON object.
using TrialRenderer = std::function<absl::StatusOr<std::string>(absl::string_view variables)>;

// Fails if a one-turn chat does, other than by the template's own raise_exception. `needs_tools` is
// for a template that only requests with tools get.
absl::StatusOr<TemplateTraits> FindTraits(absl::string_view source, const TrialRenderer& render,
                                          bool needs_tools);

}  // namespace lockstep
