#include "worker/flags/words.h"

#include <optional>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>

#include "worker/base/status.h"

namespace lockstep {
namespace {

using enum Flag::Takes;
constexpr Setting::Source kSource = Setting::Source::kCommandLine;
constexpr size_t kMaxJoinedSize = 6;  // As -qint8 and -p8000 are, and no key.

bool IsFlag(const std::string& word) { return word.size() > 1 && word.front() == '-'; }

bool IsTrueOrFalse(const std::string& word) {
  return absl::EqualsIgnoreCase(word, "true") || absl::EqualsIgnoreCase(word, "false");
}

class Sorter {
 public:
  Sorter(std::span<const std::string> words, const Flags& flags, const CommandFlags& command_flags)
      : words_(words), flags_(flags), command_flags_(command_flags) {}

  absl::StatusOr<SortedWords> Sort() {
    while (!words_.empty() && words_.front() != "--") {
      const std::string& word = Take();
      RETURN_IF_ERROR(IsFlag(word) ? ReadFlag(word) : ReadModel(word));
    }
    if (!words_.empty()) Take();
    while (!words_.empty()) RETURN_IF_ERROR(ReadModel(Take()));
    return std::move(sorted_);
  }

 private:
  const std::string& Take() { return std::exchange(words_, words_.subspan(1)).front(); }
  bool NextIsPlain() const { return !words_.empty() && !IsFlag(words_.front()); }
  bool NextIsValue() const { return !words_.empty() && !words_.front().starts_with("--"); }

  // Of a word with one dash, which may also be a value. -O3 and -qint8 are flags.
  bool IsKnown(const std::string& word) const {
    const std::string name = word.substr(0, word.find('='));
    return command_flags_.contains(name) || NameSetting(flags_, name, kSource).flag != nullptr ||
           (word.size() <= kMaxJoinedSize && FindFlag(flags_, word.substr(0, 2)) != nullptr);
  }

  absl::Status ReadModel(const std::string& word) {
    const Flag* model = FindFlag(flags_, "--model");
    if (model == nullptr || std::exchange(has_model_, true)) {
      return InvalidArgument(last_flag_.empty() ? QuotedName(word) : "a word after " + last_flag_,
                             model ? " is a second MODEL" : " belongs to no flag",
                             "; put a value with spaces in quotes");
    }
    sorted_.settings.push_back({model, kSource, "MODEL", {word}});
    return absl::OkStatus();
  }

  absl::Status ReadFlag(const std::string& word) {
    std::string name = word.substr(0, word.find('='));
    std::optional<std::string> value;
    if (name != word) value = word.substr(name.size() + 1);

    if (std::exchange(after_keys_, false) && !name.starts_with("--") && !IsKnown(name)) {
      return InvalidArgument("a word after ", last_flag_, " starts with a dash, but is no flag; ",
                             "write such a key as ", last_flag_, "=KEY");
    }
    last_flag_ = absl::StrReplaceAll(name, {{"_", "-"}});
    if (const auto own = command_flags_.find(last_flag_); own != command_flags_.end()) {
      return PassOn(own->first, own->second, std::move(value));
    }

    Setting setting = NameSetting(flags_, name, kSource);
    if (const Flag* letter = FindFlag(flags_, word.substr(0, 2));
        setting.flag == nullptr && letter != nullptr && letter->takes == kOne) {
      setting = {letter, kSource};  // As in -O3.
      value = word.substr(2);
    }
    if (setting.flag == nullptr) {
      return InvalidArgument(
          "there is no flag ", QuotedName(name),
          absl::StrContains(name, ' ') ? "; give its value as another word" : "");
    }
    after_keys_ = setting.flag->secret && setting.flag->takes == kList && !value;
    if (!name.starts_with("--")) setting.origin = setting.flag->name();
    setting.values = value ? std::vector{*value} : TakeValues(*setting.flag);
    if (setting.values.empty()) return NeedsValue(name);
    sorted_.settings.push_back(std::move(setting));
    return absl::OkStatus();
  }

  std::vector<std::string> TakeValues(const Flag& flag) {
    std::vector<std::string> values;
    switch (flag.takes) {
      case kSwitch:
        return {NextIsPlain() && IsTrueOrFalse(words_.front()) ? Take() : "true"};
      case kOptional:
        return {NextIsPlain() ? Take() : "true"};
      case kList:  // The first may start with a dash, as a random key sometimes does.
        if (NextIsValue() && !IsKnown(words_.front())) values.push_back(Take());
        while (NextIsPlain()) values.push_back(Take());
        break;
      case kEach:
        if (!words_.empty()) values.push_back(Take());
        break;
      case kOne:
      case kObject:  // The value may be -1.
        if (NextIsValue()) values.push_back(Take());
        break;
    }
    return values;
  }

  // A value goes as a word of its own, since CLI11 takes the next word for an empty one after "=".
  absl::Status PassOn(const std::string& name, bool takes_value, std::optional<std::string> value) {
    if (!takes_value) {
      sorted_.for_command.push_back(value ? absl::StrCat(name, "=", *value) : name);
      return absl::OkStatus();
    }
    if (!value && words_.empty()) return NeedsValue(name);
    sorted_.for_command.push_back(name);
    sorted_.for_command.push_back(value ? *value : Take());
    return absl::OkStatus();
  }

  static absl::Status NeedsValue(const std::string& name) {
    return InvalidArgument(name, " needs a value; write one that starts with a dash after =");
  }

  std::span<const std::string> words_;  // Those not yet read.
  const Flags& flags_;
  const CommandFlags& command_flags_;
  SortedWords sorted_;
  std::string last_flag_;
  bool after_keys_ = false;
  bool has_model_ = false;
};

}  // namespace

absl::StatusOr<SortedWords> SortWords(std::span<const std::string> words, const Flags& flags,
                                      const CommandFlags& command_flags) {
  return Sorter(words, flags, command_flags).Sort();
}

}  // namespace lockstep
