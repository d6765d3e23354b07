#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <absl/strings/cord.h>

#include "worker/api/generation.h"
#include "worker/api/transcriber.h"
#include "worker/scheduler/request.h"

namespace lockstep {

// Writes the answer to one call in its protocol's form. Choices are counted from 0, and their
// pieces may come interleaved.
class Reply {
 public:
  virtual ~Reply() = default;

  // Comes first, with the engine's id for choice 0.
  virtual void Begin(RequestId /*id*/) {}

  // All of a choice's scores come before its chunks. The prompt's first token has none.
  virtual void AddPromptScore(int choice, const ScoredToken& token) = 0;
  virtual void Add(int choice, const AnswerChunk& chunk) = 0;

  // A message with what has been added since the one before. Unless the call streams, the only one
  // is the last, which follows the ending of every choice.
  virtual absl::Cord Take(bool is_last) = 0;

  // The memory of what Take has yet to return, and the part of it that is logprobs.
  struct Size {
    int64_t bytes = 0;
    int64_t logprobs_bytes = 0;
  };
  virtual Size draft_size() const = 0;
};

// A call that generates, ready for the engine.
struct Query {
  std::vector<Generation> choices;
  std::unique_ptr<Reply> reply;
  bool streams = false;
  int64_t reply_bytes = 0;  // What `reply` keeps of the request.
  // The room to wait for, so that the first message's logprobs fit. If they outgrow it, the call
  // goes on only while the server has more to spare.
  int64_t logprobs_bytes = 0;
};

}  // namespace lockstep
