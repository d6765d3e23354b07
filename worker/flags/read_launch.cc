#include "worker/flags/read_launch.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "worker/base/status.h"
#include "worker/checkpoint/hub/names.h"
#include "worker/flags/config_file.h"
#include "worker/flags/key_variables.h"
#include "worker/flags/setters.h"

namespace lockstep {
namespace {

using enum Setting::Source;
using Takes = Flag::Takes;

// mpirun joins all arguments into one variable, which Linux holds to 128 KiB.
constexpr size_t kMaxForwardedBytes = 100'000;

// Flags that set the same thing, so that one given in a stronger place displaces the other.
constexpr std::pair<const char*, const char*> kRivals[] = {
    {"--tensor-parallel-size", "--sharded"},
    {"--quantization", "--quantize"},
    {"--gpu-memory-utilization", "--memory-limit"},
    {"--kv-cache-memory-bytes", "--max-batch-total-tokens"},
    {"--speculate", "--speculative-config"},
    {"--speculate", "--speculative-model"},
    {"--hostfile", "--hosts"},
    {"--enforce-eager", "--cuda-graphs"}};

bool AreRivals(const Flag& a, const Flag& b) {
  return std::ranges::any_of(kRivals, [&](const auto& pair) {
    return (a.name() == pair.first && b.name() == pair.second) ||
           (a.name() == pair.second && b.name() == pair.first);
  });
}

bool LooksLikeAModel(const std::string& word) {
  std::error_code ignored;
  return std::filesystem::is_directory(word, ignored) ||
         (absl::StrContains(word, '/') && hub::IsRepoId(word));
}

class Reader {
 public:
  Reader(std::vector<Setting> command_line, const Flags& flags, Scope scope, Launch& launch)
      : settings_(std::move(command_line)),
        flags_(flags),
        scope_(scope),
        launch_(launch),
        supervised_(Last("--supervised") != nullptr) {}

  absl::Status Read(const Environment& environment) {
    for (const Setting& setting : settings_) {
      if (setting.flag->IsIn(scope_)) continue;
      return InvalidArgument(setting.origin, " is not a flag of this command; see --help");
    }
    RETURN_IF_ERROR(AddConfigFile());
    RETURN_IF_ERROR(FindModelInLists());
    AddVariables(environment);
    // A file or an environment made for `serve` does for the other commands too.
    std::erase_if(settings_, [&](const Setting& setting) { return !setting.flag->IsIn(scope_); });

    for (const Flag& flag : flags_) {
      ASSIGN_OR_RETURN(const std::vector<Setting> winners, Winners(flag));
      for (const Setting& setting : winners) {
        if (const absl::Status status = Apply(setting); !status.ok()) {
          return WithContext(setting.origin, status);
        }
      }
    }
    return Finish();
  }

 private:
  const Setting* Last(absl::string_view name) const {
    const Setting* last = nullptr;
    for (const Setting& setting : settings_) {
      if (setting.flag->name() != name) continue;
      if (last == nullptr || setting.source >= last->source) last = &setting;
    }
    return last;
  }

  absl::Status AddConfigFile() {
    std::vector<std::string> paths;
    for (const Setting& setting : settings_) {
      if (setting.flag->name() == "--config") paths.push_back(setting.values.front());
    }
    if (paths.empty()) return absl::OkStatus();
    if (paths.size() > 1) return InvalidArgument("--config is given twice; join the files");
    ASSIGN_OR_RETURN(const std::vector<Setting> from_file, ReadConfigFile(paths.front(), flags_));
    settings_.insert(settings_.begin(), from_file.begin(), from_file.end());
    return absl::OkStatus();
  }

  // In `--served-model-name NAME MODEL`, the list has taken a word too many.
  absl::Status FindModelInLists() {
    const Setting* model = Last("--model");
    if (model != nullptr && model->source == kCommandLine) return absl::OkStatus();
    Setting* holder = nullptr;
    for (Setting& list : settings_) {
      if (list.source != kCommandLine || list.values.size() < 2) continue;
      // MODEL is quoted in messages and sent to the hub, so a key must not be taken for it.
      if (LooksLikeAModel(list.values.back())) {
        if (model != nullptr && list.flag->secret) {
          return InvalidArgument("the last word of ", list.origin,
                                 " may be a key or MODEL; put MODEL first, or repeat the flag");
        }
        holder = &list;
      } else if (!list.flag->secret && (!holder || !LooksLikeAModel(holder->values.back()))) {
        holder = &list;
      }
    }
    if (model != nullptr || holder == nullptr) return absl::OkStatus();
    Setting found = {FindFlag(flags_, "--model"), kCommandLine, "MODEL", {holder->values.back()}};
    holder->values.pop_back();
    settings_.push_back(std::move(found));
    return absl::OkStatus();
  }

  void AddVariables(const Environment& environment) {
    AddVariable(*FindFlag(flags_, "--model"), environment);
    // Variables have no prefix, so another program may have set them. Only a server expects them.
    if (scope_ < Scope::kServer && !NamesModelAsTgiDoes()) return;
    for (const Flag& flag : flags_) {
      if (flag.name() != "--model") AddVariable(flag, environment);
    }
  }

  bool NamesModelAsTgiDoes() const {
    const Setting* model = Last("--model");
    return model != nullptr && (model->source == kVariable || model->origin == "--model-id" ||
                                model->origin == "--model_id");
  }

  // Null unless the variable was evidently set for another purpose.
  const char* WhyIgnore(const std::string& name, absl::string_view text) const {
    if (absl::StartsWith(text, "tcp://")) return "it is the address of a Kubernetes service";
    if ((name == "REVISION" || name == "DTYPE") && !NamesModelAsTgiDoes()) {
      return "it counts only beside MODEL_ID or --model-id, so give the flag instead";
    }
    const Setting* grpc_port = Last("--grpc-port");
    if (name == "PORT" && grpc_port != nullptr && grpc_port->values.front() == text) {
      return "--grpc-port has taken it";
    }
    return nullptr;
  }

  void AddVariable(const Flag& flag, const Environment& environment) {
    if (!flag.IsIn(scope_) || Last(flag.name()) != nullptr) return;
    std::string empty_secret;
    for (const std::string& name : flag.variables) {
      // The launcher has read the others, and passed on what counts.
      if (supervised_ && name != kKeysVariable) continue;
      const char* raw = environment(name.c_str());
      const absl::string_view text = absl::StripAsciiWhitespace(absl::NullSafeStringView(raw));
      if (text.empty()) {
        if (raw != nullptr && flag.secret) empty_secret = name;
      } else if (const char* reason = flag.secret ? nullptr : WhyIgnore(name, text)) {
        launch_.notes.push_back(absl::StrCat(name, ": ignored; ", reason));
      } else {
        Setting& setting = settings_.emplace_back(&flag, kVariable, name);
        setting.values = absl::StrSplit(text, '\n', absl::SkipWhitespace());
        return;
      }
    }
    if (!empty_secret.empty()) {
      launch_.notes.push_back(empty_secret + " is empty, so no key is needed");
    }
  }

  // The settings of `flag` that count, in order.
  absl::StatusOr<std::vector<Setting>> Winners(const Flag& flag) const {
    const Setting* last = Last(flag.name());
    std::vector<Setting> winners;
    const auto displaces = [&](const Setting& other) {
      return other.source > last->source && AreRivals(flag, *other.flag);
    };
    if (last == nullptr || std::ranges::any_of(settings_, displaces)) return winners;

    for (const Setting& setting : settings_) {
      if (setting.flag == &flag && setting.source == last->source) winners.push_back(setting);
    }
    if (flag.takes == Takes::kObject) return JoinMembers(winners);
    if (flag.joins_words) {
      Setting joined = *last;
      joined.values = {absl::StrJoin(last->values, " ")};
      return std::vector{joined};
    }
    // As in most programs, the last value counts. But repeating a flag is how a list is forwarded,
    // and how keys and origins are commonly given.
    const bool adds = flag.takes == Takes::kEach ||
                      (flag.takes == Takes::kList && (supervised_ || !flag.variables.empty()));
    return adds ? winners : std::vector{*last};
  }

  static absl::StatusOr<std::vector<Setting>> JoinMembers(const std::vector<Setting>& parts) {
    Setting whole = parts.back();
    std::string object = "{}";
    for (const Setting& part : parts) {
      absl::StatusOr<std::string> joined = part.values.front();
      if (!part.member.empty()) joined = WithMember(object, part.member, *joined);
      if (!joined.ok()) return WithContext(part.origin, joined.status());
      object = *std::move(joined);
    }
    whole.values = {object};
    return std::vector{whole};
  }

  // A list of arguments, as in Kubernetes, is easily written as one string. Its first flag would
  // then publish the key, and the server would ask for none.
  absl::Status RefuseSwallowedSecret(absl::string_view value) const {
    for (const absl::string_view word : absl::StrSplit(value, absl::ByAnyChar(" \t\n="))) {
      if (!absl::StartsWith(word, "--")) continue;
      if (const Flag* flag = FindFlag(flags_, word); flag != nullptr && flag->secret) {
        return InvalidArgument("the value has ", word, " in it; give that as its own argument");
      }
    }
    return absl::OkStatus();
  }

  absl::Status Apply(const Setting& setting) {
    const Flag& flag = *setting.flag;
    std::string note;
    for (std::string value : setting.values) {
      if (value == "None" && flag.takes != Takes::kList) return absl::OkStatus();  // As in vLLM.
      if (absl::StrContains(value, '\0')) return InvalidArgument("the value has a NUL byte");
      RETURN_IF_ERROR(RefuseSwallowedSecret(value));
      if (setting.negated) {
        ASSIGN_OR_RETURN(const bool on, ParseSwitch(value));
        value = on ? "false" : "true";
      }
      ASSIGN_OR_RETURN(note, flag.set(value));
      if (flag.support == Flag::Support::kEnforced && flag.scope != Scope::kModel && !flag.secret &&
          !flag.for_launcher) {
        // One word, so that mpirun cannot take a value for an argument of its own.
        launch_.worker_flags.push_back(absl::StrCat(flag.name(), "=", value));
        forwarded_bytes_ += launch_.worker_flags.back().size();
      }
      if (forwarded_bytes_ > kMaxForwardedBytes && !supervised_) {
        return InvalidArgument("the flags are longer than ", kMaxForwardedBytes,
                               " bytes in all; put a long template in a file");
      }
    }
    if (!note.empty()) launch_.notes.push_back(absl::StrCat(setting.origin, ": ", note));
    if (flag.support == Flag::Support::kEnforced && setting.origin != flag.name()) {
      launch_.aliases.push_back({flag.name(), setting.origin, setting.source == kVariable});
    }
    given_.push_back(flag.name());
    return absl::OkStatus();
  }

  bool Given(absl::string_view name) const { return std::ranges::count(given_, name) > 0; }

  // What takes more than one flag to decide.
  absl::Status Finish() {
    JobOptions& job = launch_.options;
    if (job.source.model.empty() && !job.doctor) {
      return InvalidArgument("MODEL is required: a folder or a hub id, best before the flags");
    }
    if (job.model_as_typed.empty()) job.model_as_typed = job.source.model;

    if (job.sharded && job.num_ranks && *job.sharded != (*job.num_ranks > 1)) {
      return Conflict("--sharded is ", *job.sharded ? "true" : "false",
                      ", but --tensor-parallel-size is ", *job.num_ranks, "; give only one");
    }
    if (job.sharded == false) job.num_ranks = 1;

    const std::optional<int> max_input = job.server.policy.max_input_tokens;
    if (max_input && job.engine.max_model_len && *max_input >= *job.engine.max_model_len) {
      return Conflict("--max-input-tokens ", *max_input, " leaves no room for an answer in ",
                      "--max-model-len ", *job.engine.max_model_len, "; make it the smaller");
    }

    if (!job.cluster.hostfile.empty() && !job.cluster.hosts.empty()) {
      return Conflict("--hostfile and --hosts both name the hosts; give only one");
    }

    ListenOptions& listen = job.server.listen;
    if (absl::StrContains(listen.host, ',')) {
      return Conflict("--host is the one address to listen on; list the ranks' hosts in --hosts");
    }
    launch_.chose_listen_host = Given("--host");
    // Servers that were told apart by one port must not meet on the other.
    if (Given("--port") && !Given("--grpc-port")) listen.grpc_port = 0;
    if (Given("--grpc-port") && !Given("--port")) listen.http_port = 0;
    // Whoever names no port may want only gRPC, beside some other server on 8000.
    listen.http_port_may_move = !Given("--port");
    if (listen.http_port == listen.grpc_port && listen.http_port != 0) {
      return Conflict("--port and --grpc-port are both ", listen.http_port, "; give each its own");
    }
    if (!listen.tls_key_file.empty() && listen.tls_certificate_file.empty()) {
      return Conflict("--ssl-keyfile needs the --ssl-certfile that it is the key of");
    }
    return absl::OkStatus();
  }

  template <typename... Pieces>
  absl::Status Conflict(const Pieces&... pieces) const {
    return InUsersTerms(InvalidArgument(pieces...), launch_);
  }

  std::vector<Setting> settings_;
  const Flags& flags_;
  const Scope scope_;
  Launch& launch_;
  const bool supervised_;
  std::vector<std::string> given_;
  size_t forwarded_bytes_ = 0;
};

}  // namespace

absl::Status ReadLaunch(std::vector<Setting> command_line, const Environment& environment,
                        const Flags& flags, Scope scope, Launch& launch) {
  return Reader(std::move(command_line), flags, scope, launch).Read(environment);
}

}  // namespace lockstep
