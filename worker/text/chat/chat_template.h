#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include <absl/status/statusor.h>

#include "worker/base/json.h"
#include "worker/base/memory_check.h"
#include "worker/text/chat/reply_format.h"
#include "worker/text/chat/template_traits.h"

namespace lockstep {

// A model's own Jinja chat template, rendered as `transformers` does. Immutable: any thread may
// call it.
class ChatTemplate {
 public:
  // What the user gave at launch. Empty stands for not given.
  struct Overrides {
    std::string source;     // The template's text, in place of the folder's.
    std::string variables;  // A JSON object of variables, which a request's own override.
  };

  // Takes the first of: chat_template.jinja with additional_chat_templates/, the `chat_template` of
  // tokenizer_config.json, and that of chat_template.json.
  // kNotFound if the model has none; another error if it has one that cannot be parsed, that uses
  // anything that we lack, or that fails on a one-turn chat other than by its own raise_exception.
  static absl::StatusOr<std::unique_ptr<ChatTemplate>> Load(const std::filesystem::path& folder,
                                                            const Overrides& overrides = {});
  ~ChatTemplate();

  // kNone for a model that marks its calls or its reasoning in a way that ReplyParser cannot read.
  ReplyFormat reply_format() const;

  // Of the template that a request with or without tools gets.
  const TemplateTraits& traits(bool with_tools) const;

  // `variables` is an object: "messages", "add_generation_prompt", and any others, such as "tools".
  // The special tokens (bos_token and the like) are added to them. The text carries its own
  // special tokens, so encode it without adding any.
  //
  // A request with "tools" gets the template named tool_use, if there is one. Every failure but
  // that of `check` is kInvalidArgument: the template's own raise_exception, an error in it, or one
  // of jinja/limits.h.
  absl::StatusOr<std::string> Render(const Json& variables, MemoryCheck check = {}) const;

 private:
  struct Parts;

  explicit ChatTemplate(std::unique_ptr<const Parts> parts);

  const std::unique_ptr<const Parts> parts_;
};

// The `eos_token` of tokenizer_config.json or special_tokens_map.json, or "" if there is none.
absl::StatusOr<std::string> ReadEosToken(const std::filesystem::path& folder);

}  // namespace lockstep
