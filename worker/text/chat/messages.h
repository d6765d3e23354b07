#pragma once

#include <cstddef>

#include <absl/status/status.h>

#include "worker/base/memory_check.h"
#include "worker/text/chat/chat_field.h"
#include "worker/text/chat/template_traits.h"

namespace lockstep {

// A MemoryGauge that does not throw, so that it can be the check of other work. It keeps the
// refusal, to tell that from the request's faults.
class MemoryAccount {
 public:
  explicit MemoryAccount(const MemoryCheck& check) : gauge_(check) {}

  absl::Status Keep(size_t bytes);
  absl::Status Borrow(size_t bytes);

  const absl::Status& refusal() const { return refusal_; }

 private:
  MemoryGauge gauge_;
  absl::Status refusal_;
};

// What a tool and a call have in common.
absl::Status CheckFunction(const ChatField& holder);

// Rewrites OpenAI's messages in place, as a template with `traits` expects them.
absl::Status ConvertMessages(ChatField& messages, const TemplateTraits& traits,
                             MemoryAccount& memory);

}  // namespace lockstep
