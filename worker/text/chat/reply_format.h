// How a chat model marks the parts of its reply.
#pragma once

#include <cstdint>

namespace lockstep {

enum class ToolFormat : uint8_t { kNone, kHermes, kLlama3Json, kMistral };

enum class ReasoningFormat : uint8_t { kNone, kThink };

struct ReplyFormat {
  ToolFormat tools = ToolFormat::kNone;
  ReasoningFormat reasoning = ReasoningFormat::kNone;
};

}  // namespace lockstep
