// What the answers of /v1/completions and /v1/chat/completions have in common.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "worker/api/generation.h"
#include "worker/api/reply.h"
#include "worker/api/routes/body.h"
#include "worker/api/routes/json_writer.h"
#include "worker/api/routes/logprobs.h"

namespace lockstep {

// The part of a choice that is its route's own.
class ChoiceWriter {
 public:
  virtual ~ChoiceWriter() = default;

  virtual void AddPromptScore(const ScoredToken& /*token*/) {}
  virtual void Add(const AnswerChunk& chunk) = 0;

  // Writes what has been added since the last time.
  virtual void TakeInto(JsonObject& choice) = 0;

  virtual bool called_tools() const { return false; }
  virtual Reply::Size draft_size() const = 0;
};

struct AnswerForm {
  enum class Kind : uint8_t { kCompletion, kChat };

  static AnswerForm Read(Kind kind, const Body& body, const ServedModel& model,
                         const std::string& request_id);

  Kind kind;
  std::string id;
  TokenNamer namer;
  bool streams;
  bool has_usage_event;
  bool has_usage_in_every_event;
  bool has_token_ids;
  bool has_prompt_logprobs;
};

// The choices come prompt by prompt, and each has its writer.
Query MakeOpenAiQuery(const Intake& intake, const GenerationOptions& options, AnswerForm form,
                      std::vector<Generation> choices,
                      std::vector<std::unique_ptr<ChoiceWriter>> writers);

}  // namespace lockstep
