#pragma once

#include <string>

#include <absl/status/statusor.h>

#include "worker/base/json.h"
#include "worker/text/chat_template.h"
#include "worker/text/memory_check.h"

namespace lockstep {

// The prompt for a chat request in OpenAI's form. It takes these fields out of `request`, and reads
// no others: messages, tools, documents, add_generation_prompt, continue_final_message,
// reasoning_effort and chat_template_kwargs. A null is as good as absent.
//
// Every failure but that of `check` is an InvalidField.
absl::StatusOr<std::string> RenderConversation(const ChatTemplate& chat_template, Json& request,
                                               const MemoryCheck& check = {});

}  // namespace lockstep
