#pragma once

#include <cstddef>
#include <string>

#include <absl/status/statusor.h>

#include "worker/base/json.h"
#include "worker/base/memory_check.h"
#include "worker/text/chat/chat_template.h"

namespace lockstep {

// Keeps the work of rendering a template in bounds.
inline constexpr size_t kMaxChatMessages = 16384;

// The prompt for a chat request in OpenAI's form. It takes these fields out of `request`, leaving
// nulls, and reads no others: messages, tools, documents, add_generation_prompt,
// continue_final_message, reasoning_effort and chat_template_kwargs. A null is as good as absent.
//
// Messages become what templates expect: null content is "", parts of text are joined with newlines
// unless the template reads them, the arguments of calls are objects, `developer` is `system`
// unless the template knows it, and fields that mean nothing to a model are left out.
//
// `check` is told what the work holds beyond `request` itself. Every failure but that of `check` is
// an InvalidField.
absl::StatusOr<std::string> RenderConversation(const ChatTemplate& chat_template, Json& request,
                                               const MemoryCheck& check = {});

// Whether the prompt for `request`, which is yet to be rendered, will end inside its last message.
bool ContinuesFinalMessage(const Json& request);

}  // namespace lockstep
