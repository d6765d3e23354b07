#include "launcher/cluster/hostfile.h"

#include <algorithm>
#include <filesystem>
#include <optional>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "worker/base/file.h"
#include "worker/base/quote.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

constexpr int kMaxSlots = 4096;
constexpr size_t kMaxHosts = 4096;
constexpr size_t kMaxNameSize = 253;
constexpr size_t kMaxFileBytes = 1 << 20;

// What is said of a host in one place.
struct Mention {
  std::string name;
  std::string user;
  std::optional<int> slots;
  std::optional<int> max_slots;
};

absl::StatusOr<std::string> ParseName(absl::string_view text, const char* kind) {
  const auto is_plain = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  const auto is_inner = [&](char c) { return is_plain(c) || c == '-' || c == '.'; };
  if (text.empty() || text.size() > kMaxNameSize || !is_plain(text.front()) ||
      !std::ranges::all_of(text, is_inner)) {
    return InvalidArgument(Quoted(text), " is not a ", kind,
                           " name; write one of letters and digits, with any - . _ between them");
  }
  return std::string(text);
}

absl::Status SetCount(std::optional<int>& count, absl::string_view text) {
  if (count) return InvalidArgument("the slots are counted twice; give one number");
  if (absl::SimpleAtoi(text, &count.emplace()) && *count >= 0 && *count <= kMaxSlots) {
    return absl::OkStatus();
  }
  return InvalidArgument(Quoted(text), " is not a number of slots from 0 to ", kMaxSlots);
}

absl::StatusOr<Mention> ParseHost(absl::string_view word) {
  Mention mention;
  if (const size_t at = word.find('@'); at != word.npos) {
    ASSIGN_OR_RETURN(mention.user, ParseName(word.substr(0, at), "user"));
    word.remove_prefix(at + 1);
  }
  if (std::ranges::count(word, ':') > 1) {
    return InvalidArgument(Quoted(word), " is not HOST or HOST:SLOTS; for IPv6, give a name");
  }
  const size_t colon = word.find(':');
  ASSIGN_OR_RETURN(mention.name, ParseName(word.substr(0, colon), "host"));
  if (colon != word.npos) RETURN_IF_ERROR(SetCount(mention.slots, word.substr(colon + 1)));
  return mention;
}

absl::Status SetField(Mention& mention, absl::string_view key, absl::string_view value) {
  const std::string name = absl::StrReplaceAll(absl::AsciiStrToLower(key), {{"-", "_"}});
  if (name == "slots" || name == "cpu" || name == "count") return SetCount(mention.slots, value);
  if (name == "max_slots" || name == "slots_max") return SetCount(mention.max_slots, value);
  if (name == "username" || name == "user_name") {
    ASSIGN_OR_RETURN(mention.user, ParseName(value, "user"));
    return absl::OkStatus();
  }
  if (name == "port") return InvalidArgument("give the port of ssh in ~/.ssh/config instead");
  return InvalidArgument(Quoted(key), " is not slots, max_slots or username");
}

// Nothing for a line that is blank or a comment.
absl::StatusOr<std::optional<Mention>> ParseLine(absl::string_view line) {
  line = line.substr(0, std::min(line.find('#'), line.find("//")));
  const std::vector<std::string> words = absl::StrSplit(absl::StrReplaceAll(line, {{"=", " = "}}),
                                                        absl::ByAnyChar(" \t"), absl::SkipEmpty());
  if (words.empty()) return std::nullopt;
  ASSIGN_OR_RETURN(Mention mention, ParseHost(words.front()));
  for (size_t i = 1; i < words.size(); i += 3) {
    if (i + 2 >= words.size() || words[i + 1] != "=") {
      return InvalidArgument("cannot read ", Quoted(absl::StripAsciiWhitespace(line)),
                             "; write one host a line, like gpu1 slots=4");
    }
    RETURN_IF_ERROR(SetField(mention, words[i], words[i + 2]));
  }
  return mention;
}

class HostList {
 public:
  absl::Status Add(const Mention& mention) {
    auto known = std::ranges::find_if(mentions_, [&](const Mention& other) {
      return absl::EqualsIgnoreCase(other.name, mention.name);
    });
    if (known == mentions_.end()) {
      if (mentions_.size() == kMaxHosts) return InvalidArgument("more than ", kMaxHosts, " hosts");
      known = mentions_.insert(known, {mention.name, mention.user});
    }
    if (known->user.empty()) known->user = mention.user;
    if (!mention.user.empty() && known->user != mention.user) {
      return InvalidArgument(known->name, " already has the user ", known->user, "; give only one");
    }
    if (mention.max_slots) known->max_slots = mention.max_slots;
    known->slots = known->slots.value_or(0) + mention.slots.value_or(mention.max_slots.value_or(1));
    if (const int most = known->max_slots.value_or(kMaxSlots); known->slots > most) {
      return InvalidArgument(known->name, " has ", *known->slots, " slots, but its max_slots is ",
                             most);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<Host>> Finish(absl::string_view origin) const {
    std::vector<Host> hosts;
    for (const Mention& mention : mentions_) {
      if (mention.slots > 0) hosts.push_back({mention.name, mention.user, *mention.slots});
    }
    if (hosts.empty()) return InvalidArgument(origin, " names no host with a slot");
    return hosts;
  }

 private:
  std::vector<Mention> mentions_;
};

absl::Status AddLine(HostList& hosts, absl::string_view line) {
  ASSIGN_OR_RETURN(const std::optional<Mention> mention, ParseLine(line));
  return mention ? hosts.Add(*mention) : absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<Host>> ReadHostfile(const std::string& path) {
  std::error_code unknown;  // As the size of a pipe is.
  if (std::filesystem::file_size(path, unknown) > kMaxFileBytes && !unknown) {
    return InvalidArgument(path, " is larger than 1 MiB, so it is no hostfile");
  }
  const absl::StatusOr<std::string> text = ReadTextFile(path);
  if (!text.ok()) return InvalidArgument("--hostfile: ", text.status().message());
  if (absl::StrContains(*text, '\0'))
    return InvalidArgument(path, " is not text; save it as UTF-8");

  HostList hosts;
  int number = 0;
  const std::string lines = absl::StrReplaceAll(*text, {{"\r\n", "\n"}, {"\r", "\n"}});
  for (const absl::string_view line : absl::StrSplit(lines, '\n')) {
    ++number;
    if (const absl::Status status = AddLine(hosts, line); !status.ok()) {
      return WithContext(absl::StrCat(path, ", line ", number), status);
    }
  }
  return hosts.Finish(path);
}

absl::StatusOr<std::vector<Host>> ParseHostList(absl::string_view list) {
  HostList hosts;
  for (const auto word : absl::StrSplit(list, absl::ByAnyChar(", \t\r\n"), absl::SkipEmpty())) {
    const absl::StatusOr<Mention> mention = ParseHost(word);
    const absl::Status status = mention.ok() ? hosts.Add(*mention) : mention.status();
    if (!status.ok()) return WithContext("--hosts", status);
  }
  return hosts.Finish("--hosts");
}

}  // namespace lockstep
