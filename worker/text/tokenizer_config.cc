#include "worker/text/tokenizer_config.h"

#include <algorithm>
#include <array>
#include <utility>

#include <absl/container/flat_hash_map.h>
#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>
#include <nlohmann/json.hpp>

#include "worker/base/file.h"
#include "worker/base/json.h"
#include "worker/base/quote.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Tokens that the vocabulary lacks take the next ids in this order.
constexpr std::array kStandardRoles = {"bos_token", "eos_token", "unk_token", "sep_token",
                                       "pad_token", "cls_token", "mask_token"};

template <typename T>
void SetUnlessNull(const Json& value, T& target) {
  if (!value.is_null()) value.get_to(target);
}

void SetUnlessNull(const Json& value, std::optional<bool>& target) {
  if (!value.is_null()) target = value.get<bool>();
}

// A token is a string, or an object with `content` and flags.
AddedToken ReadToken(const Json& value, bool is_special) {
  if (!value.is_object()) return {.content = value.get<std::string>(), .special = is_special};
  const bool special = is_special || value.value("special", false);
  return {.content = value.at("content").get<std::string>(),
          .special = special,
          .normalized = value.value("normalized", !special),
          .single_word = value.value("single_word", false),
          .lstrip = value.value("lstrip", false),
          .rstrip = value.value("rstrip", false)};
}

// The readers below take one member of a file. A value of the wrong type makes them throw.
using MemberReader = absl::Status (*)(const std::string& key, const Json& value,
                                      TokenizerConfig& config);

absl::Status ReadMembers(const fs::path& path, MemberReader read, TokenizerConfig& config) {
  if (!IsPresent(path)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Json file, ReadJsonObject(path));
  for (const auto& [key, value] : file.items()) {
    absl::Status status;
    try {
      status = read(key, value, config);
    } catch (const Json::exception& error) {
      const absl::string_view what = error.what();  // "[json.exception.NAME] reason"
      status = InvalidArgument(what.substr(what.find(' ') + 1));
    }
    if (!status.ok()) return WithContext(absl::StrCat(path.string(), ": ", Quoted(key)), status);
  }
  return absl::OkStatus();
}

absl::Status AddNumbered(absl::string_view id, AddedToken token, TokenizerConfig& config) {
  if (!absl::SimpleAtoi(id, &token.id) || token.id < 0 || token.id > Vocabulary::kMaxId) {
    return InvalidArgument(Quoted(id), " is not an id from 0 to ", Vocabulary::kMaxId);
  }
  if (!token.content.empty()) config.numbered_tokens[token.id] = token;
  return absl::OkStatus();
}

absl::Status ReadAddedToken(const std::string& key, const Json& value, TokenizerConfig& config) {
  return AddNumbered(value.is_primitive() ? value.dump() : value.type_name(),
                     {.content = key, .normalized = true}, config);
}

absl::Status ReadSpecialToken(const std::string& key, const Json& value, TokenizerConfig& config) {
  if (key == "additional_special_tokens" || key == "extra_special_tokens") {
    for (const Json& token : value) config.other_special_tokens.push_back(ReadToken(token, true));
  } else if (key.ends_with("_token") &&
             (value.is_string() || value.is_object() || value.is_null())) {
    config.tokens_by_role[key] = value.is_null() ? AddedToken() : ReadToken(value, true);
  }
  return absl::OkStatus();
}

absl::Status ReadModelKey(const std::string& key, const Json& value, TokenizerConfig& config) {
  if (key == "model_type") SetUnlessNull(value, config.model_type);
  if (key == "tokenizer_class") SetUnlessNull(value, config.class_name);
  return absl::OkStatus();
}

absl::Status ReadConfigKey(const std::string& key, const Json& value, TokenizerConfig& config) {
  if (key == "tokenizer_class") {
    SetUnlessNull(value, config.class_name);
  } else if (key == "add_bos_token") {
    SetUnlessNull(value, config.add_bos_token);
  } else if (key == "add_eos_token") {
    SetUnlessNull(value, config.add_eos_token);
  } else if (key == "add_prefix_space") {
    SetUnlessNull(value, config.add_prefix_space);
  } else if (key == "legacy") {
    SetUnlessNull(value, config.legacy);
  } else if (key == "added_tokens_decoder") {
    config.has_added_tokens_decoder = true;
    for (const auto& [id, token] : value.items()) {
      RETURN_IF_ERROR(AddNumbered(id, ReadToken(token, false), config));
    }
  } else {
    return ReadSpecialToken(key, value, config);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TokenizerConfig> TokenizerConfig::Read(const fs::path& folder) {
  TokenizerConfig config;
  RETURN_IF_ERROR(ReadMembers(folder / "config.json", ReadModelKey, config));
  RETURN_IF_ERROR(ReadMembers(folder / "tokenizer_config.json", ReadConfigKey, config));
  config.class_name = std::string(absl::StripSuffix(config.class_name, "Fast"));
  if (config.has_added_tokens_decoder) return config;

  // Older folders keep their tokens in two more files, of which only one knows what is special.
  RETURN_IF_ERROR(ReadMembers(folder / "special_tokens_map.json", ReadSpecialToken, config));
  RETURN_IF_ERROR(ReadMembers(folder / "added_tokens.json", ReadAddedToken, config));
  return config;
}

void TokenizerConfig::SetDefault(const std::string& role, const std::string& token,
                                 const Vocabulary& vocabulary) {
  if (vocabulary.Find(token)) {
    tokens_by_role.try_emplace(role, AddedToken{.content = token, .special = true});
  }
}

void TokenizerConfig::AddTokensTo(TokenizerSpec& spec) const {
  std::map<TokenId, AddedToken> tokens;
  absl::flat_hash_map<std::string, TokenId> ids;
  TokenId next_id = spec.vocabulary.spellings().size();
  for (const auto& [stated_id, token] : numbered_tokens) {
    // An id within the vocabulary renames a placeholder.
    const TokenId id = spec.vocabulary.Find(token.content).value_or(stated_id);
    tokens[id] = token;
    ids[token.content] = id;
    next_id = std::max(next_id, id + 1);
  }
  const auto add_special = [&](const AddedToken& token) {
    if (token.content.empty()) return;
    const auto [entry, is_new] = ids.try_emplace(token.content);
    if (is_new) {
      const std::optional<TokenId> known = spec.vocabulary.Find(token.content);
      entry->second = known ? *known : next_id++;
    }
    AddedToken& added = tokens.try_emplace(entry->second, token).first->second;
    if (added.content == token.content && !std::exchange(added.special, true)) {
      added.normalized = false;
    }
  };
  for (const char* role : kStandardRoles) {
    if (tokens_by_role.contains(role)) add_special(tokens_by_role.at(role));
  }
  for (const auto& [role, token] : tokens_by_role) add_special(token);
  for (const AddedToken& token : other_special_tokens) add_special(token);
  for (const auto& [id, token] : tokens) spec.added_tokens.emplace_back(token).id = id;

  const auto ids_of = [&](const char* role) -> std::vector<TokenId> {
    const auto token = tokens_by_role.find(role);
    if (token == tokens_by_role.end() || token->second.content.empty()) return {};
    return {ids.at(token->second.content)};
  };
  if (add_bos_token.value_or(false)) spec.prefix = ids_of("bos_token");
  if (add_eos_token.value_or(false)) spec.suffix = ids_of("eos_token");
}

}  // namespace lockstep
