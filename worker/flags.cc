#include "worker/flags.h"

#include <algorithm>
#include <iostream>
#include <map>

#include <CLI/CLI.hpp>
#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "worker/base/sizes.h"
#include "worker/plan/quantization_choice.h"

namespace lockstep {
namespace {

constexpr char kEngineGroup[] = "Engine";
constexpr char kMemoryGroup[] = "Memory";
constexpr char kServerGroup[] = "Server";

constexpr int kMaxRanks = 1024;
constexpr int kMaxThreads = 1024;
constexpr int kMaxSeqs = 1 << 16;
constexpr int kMaxBatchedTokens = 1 << 20;
constexpr int kMaxModelLen = 1 << 30;
constexpr int kMaxIdleSeconds = 1'000'000'000;

// A whole number that may carry a unit.
CLI::Validator Size(int64_t least, int64_t most, const char* example) {
  const auto convert = [=](std::string& text) -> std::string {
    const std::optional<int64_t> size = ParseSize(text);
    if (!size) return absl::StrCat("cannot read '", text, "'; write it like ", example);
    if (*size < least || *size > most) {
      return absl::StrCat(text, " is not from ", least, " to ", most);
    }
    text = absl::StrCat(*size);
    return "";
  };
  return {convert, ""};
}

// A flag whose text `parse` turns into a value, or refuses. The text itself is what is forwarded.
template <typename Value, typename Parse>
CLI::Option* AddParsed(CLI::App& command, const std::string& name, Value& value, Parse parse,
                       const std::string& expected, const std::string& help) {
  const auto set = [&value, parse](const std::string& text) { value = *parse(text); };
  return command.add_option_function<std::string>(name, set, help)
      ->check([parse, expected](const std::string& text) {
        return parse(text) ? "" : absl::StrCat("'", text, "' is not ", expected);
      });
}

std::optional<double> ParseShare(const std::string& text) {
  double share = 0;
  if (absl::SimpleAtod(text, &share) && share > 0 && share <= 1) return share;
  return std::nullopt;
}

std::optional<double> ParseIdleSeconds(const std::string& text) {
  double seconds = 0;
  if (absl::SimpleAtod(text, &seconds) && seconds >= 0 && seconds <= kMaxIdleSeconds) {
    return seconds;
  }
  return std::nullopt;
}

std::optional<int64_t> ParseSwapSpace(const std::string& text) {
  const bool has_unit = std::ranges::any_of(text, absl::ascii_isalpha);
  return ParseSize(has_unit ? text : text + "GiB");
}

template <typename Enum, typename Value>
CLI::Option* AddChoice(CLI::App& command, const std::string& name, Value& value,
                       const std::map<std::string, Enum>& choices, const std::string& help) {
  std::vector<std::string> names;
  for (const auto& choice : choices) names.push_back(choice.first);
  const auto set = [&value, choices](const std::string& text) { value = choices.at(text); };
  return command.add_option_function<std::string>(name, set, help)
      ->check(CLI::IsMember(names).description(""))
      ->type_name(absl::StrJoin(names, "|"));
}

void AddQuantizationFlags(CLI::App& command, EngineOptions& engine) {
  const auto choices = [](std::span<const QuantizationWord> words) {
    std::map<std::string, const QuantizationWord*> choices = {{"none", nullptr}};
    for (const QuantizationWord& word : words) choices[word.word] = &word;
    return choices;
  };
  AddChoice<const QuantizationWord*>(
      command, "--quantization,-q", engine.quantization, choices(QuantizationWords()),
      "Quantize float weights on load: int8, fp8, int4, nf4 or fp4. As in vLLM, bitsandbytes is "
      "nf4. A quantized checkpoint needs no flag")
      ->type_name("FORMAT");
  AddChoice<const QuantizationWord*>(
      command, "--quantize", engine.quantize, choices(QuantizeWords()),
      "The same in text-generation-inference's words: eetq and bitsandbytes (both int8), fp8, "
      "bitsandbytes-nf4 or bitsandbytes-fp4")
      ->type_name("FORMAT");
  std::map<std::string, std::optional<Codes>> head = {{"auto", std::nullopt},
                                                      {"none", Codes::kNone}};
  for (const QuantizationWord& word : OnLoadWords()) head[word.word] = word.codes;
  AddChoice<std::optional<Codes>>(
      command, "--head-quantization", engine.head_quantization, head,
      "For the output head, and an embedding that is tied to it: none, or a format (default: int8 "
      "if quantizing on load, else as stored)")
      ->type_name("FORMAT");
}

// Puts the flags that `add` defines in `group`. As in most programs, the last value given counts.
template <typename Add>
void AddGroup(CLI::App& command, const char* group, Add add) {
  const size_t first = command.get_options().size();
  add();
  const std::vector<CLI::Option*> options = command.get_options();
  for (size_t i = first; i < options.size(); ++i) options[i]->group(group)->take_last();
}

void AddMemoryFlags(CLI::App& command, EngineOptions& engine) {
  const auto add_size = [&](const char* name, auto& value, const char* help) {
    command.add_option(name, value, help)
        ->type_name("SIZE")
        ->transform(Size(1, INT64_MAX, "512MiB or 40GB"));
  };
  AddParsed(command, "--gpu-memory-utilization", engine.gpu_memory_utilization, ParseShare,
            "a number above 0 and at most 1",
            "A rank's budget, as a share of its GPU, or of its part of the host")
      ->type_name("SHARE")
      ->default_str(absl::StrCat(kDefaultUtilization));
  add_size("--memory-limit", engine.memory_limit_bytes, "A rank's budget as a size, such as 20GiB");
  AddChoice<KvPolicy>(command, "--kv-cache-policy", engine.kv_cache_policy,
                      {{"elastic", KvPolicy::kElastic}, {"fixed", KvPolicy::kFixed}},
                      "KV follows the load (the default), or is all committed at the start");
  AddChoice<KvDType>(command, "--kv-cache-dtype", engine.kv_cache_dtype,
                     {{"auto", KvDType::kAuto},
                      {"bfloat16", KvDType::kBFloat16},
                      {"int8", KvDType::kInt8},
                      {"fp8", KvDType::kFp8},
                      {"fp8_e4m3", KvDType::kFp8}},
                     "auto follows --dtype. int8 and fp8 hold nearly twice the tokens of bfloat16, "
                     "and int8 is the more exact")
      ->type_name("auto|int8|fp8");
  add_size("--kv-cache-memory-bytes", engine.kv_cache_memory_bytes,
           "A fixed size for each rank's KV cache, such as 512MiB");
  AddParsed(command, "--kv-idle-seconds", engine.kv_idle_seconds, ParseIdleSeconds,
            absl::StrCat("a number from 0 to ", kMaxIdleSeconds),
            "KV that no request has needed for this long is handed back")
      ->type_name("SECONDS")
      ->default_str(absl::StrCat(engine.kv_idle_seconds));
  AddParsed(command, "--swap-space", engine.swap_space_bytes, ParseSwapSpace,
            "a number of GiB, or a size like 512MiB",
            "Host memory of each rank for the KV of preempted requests; 0 recomputes it")
      ->type_name("GiB|SIZE")
      ->default_str("0");
  command.add_flag("--enable-prefix-caching,!--no-enable-prefix-caching",
                   engine.enable_prefix_caching,
                   "Reuse the KV of prompts that begin alike (default: on)");
}

// CLI11 cannot declare a long name with one dash, so -np and -tp are spelled out here: wherever
// they stand, except as the value of the flag before them.
std::vector<std::string> Arguments(const CLI::App& app, int argc, char** argv) {
  std::vector<std::string> arguments(argv + 1, argv + argc);
  const CLI::App* command = &app;
  for (size_t i = 0; i < arguments.size(); ++i) {
    std::string& word = arguments[i];
    for (const CLI::App* subcommand : app.get_subcommands({})) {
      if (command == &app && subcommand->check_name(word)) command = subcommand;
    }
    const std::string name = word.substr(0, word.find('='));
    if (name == "-np" || name == "-tp") word.replace(0, name.size(), "--tensor-parallel-size");
    if (word.starts_with("--") && word.find('=') + 1 == word.size()) {
      // An empty value: CLI11 would take the next word for it.
      word.pop_back();
      arguments.emplace(arguments.begin() + static_cast<ptrdiff_t>(++i));
      continue;
    }
    const CLI::Option* flag = word.starts_with("--") ? command->get_option_no_throw(word) : nullptr;
    if (flag != nullptr && flag->get_items_expected_min() > 0) ++i;
  }
  std::ranges::reverse(arguments);  // As CLI11 wants them.
  return arguments;
}

}  // namespace

void AddModelFlags(CLI::App& command, ModelSource& source) {
  command.add_option("MODEL", source.model, "A folder, or an id on huggingface.co")->required();
  command.add_option("--revision", source.revision, "A branch, tag or commit on the hub")
      ->capture_default_str();
}

void AddEngineFlags(CLI::App& command, JobOptions& options) {
  AddModelFlags(command, options.source);
  EngineOptions& engine = options.engine;
  AddGroup(command, kEngineGroup, [&] {
    const auto add_count = [&](const char* name, auto& value, int most, const char* help) {
      return command.add_option(name, value, help)->type_name("N")->transform(Size(1, most, "8"));
    };
    add_count("--tensor-parallel-size,--num-shard", options.num_ranks, kMaxRanks,
              "Ranks to split the model over; also -np and -tp (default: the fewest GPUs that "
              "fit, or one CPU rank)");
    AddChoice<Device>(command, "--device", engine.device,
                      {{"auto", Device::kAuto}, {"cpu", Device::kCpu}, {"cuda", Device::kCuda}},
                      "Where the ranks compute");
    add_count("--threads", engine.threads, kMaxThreads,
              "Threads of each CPU rank (default: its share of the cores)");
    AddChoice<Precision>(
        command, "--dtype", engine.precision,
        {{"auto", Precision::kAuto},
         {"bfloat16", Precision::kBFloat16},
         {"float32", Precision::kFloat32}},
        "auto is bfloat16, but CPUs keep weights as stored; float32 rounds nothing");
    AddQuantizationFlags(command, engine);
    AddChoice<LoadFormat>(command, "--load-format", engine.load_format,
                          {{"auto", LoadFormat::kSafetensors},
                           {"safetensors", LoadFormat::kSafetensors},
                           {"dummy", LoadFormat::kDummy}},
                          "dummy makes random weights from config.json alone");
    add_count("--max-model-len", engine.max_model_len, kMaxModelLen,
              "Tokens of prompt and answer (default: the model's, or the most that fit)");
    add_count("--max-num-seqs", engine.max_num_seqs, kMaxSeqs, "Requests that run at once")
        ->capture_default_str();
    add_count("--max-num-batched-tokens", engine.max_num_batched_tokens, kMaxBatchedTokens,
              "Tokens in one step; longer prompts are cut into chunks")
        ->capture_default_str();
    command.add_flag("--enforce-eager", engine.enforce_eager, "Do not use CUDA graphs");
    add_count("--distributed-timeout-seconds", engine.distributed_timeout_seconds, 86400,
              "How long GPUs may take to connect, and to answer at start-up")
        ->capture_default_str();
  });
  AddGroup(command, kMemoryGroup, [&] { AddMemoryFlags(command, engine); });
}

void AddServerFlags(CLI::App& command, ServerOptions& options) {
  AddGroup(command, kServerGroup, [&] {
    ListenOptions& listen = options.listen;
    command.add_option("--host", listen.host, "The address to listen on")->capture_default_str();
    const CLI::Option* grpc = command.add_option("--grpc-port", listen.grpc_port, "0 takes any")
                                  ->check(CLI::Range(0, 65535));
    const CLI::Option* http =
        command.add_option("--port", listen.http_port, "For HTTP")->check(CLI::Range(0, 65535));
    command.parse_complete_callback([&listen, grpc, http] {
      if (grpc->empty() && !http->empty()) listen.grpc_port = 0;
      if (http->empty() && !grpc->empty()) listen.http_port = 0;
    });
    const auto add_one = [&](const char* name, std::vector<std::string>& list, const char* help) {
      command.add_option_function<std::string>(
          name, [&list](const std::string& text) { list = {text}; }, help);
    };
    add_one("--api-key", listen.api_keys, "A key that clients must send");
    add_one("--allowed-origins", listen.allowed_origins, "Web pages that may call the server");
    add_one("--served-model-name", options.model.names, "The model's name (default: MODEL)");
    command.add_option("--ssl-certfile", listen.tls_certificate_file, "Use TLS");
    command.add_option("--ssl-keyfile", listen.tls_key_file, "The certificate's key");
    command.add_option("--payload-limit", listen.max_request_bytes, "Bytes in a request");
    RequestPolicy& policy = options.policy;
    command.add_option("--max-input-tokens", policy.max_input_tokens, "Tokens in a prompt");
    command.add_option("--max-concurrent-requests", policy.max_concurrent_requests, "At once");
    command.add_option("--max-logprobs", policy.max_logprobs, "Alternatives for each token");
    command.add_option("--seed", policy.seed, "For requests that bring none");
    ModelOverrides& model = options.model;
    command.add_option("--chat-template", model.chat_template, "A file, or the template itself");
    command.add_option("--default-chat-template-kwargs", model.template_kwargs, "A JSON object");
    AddChoice<ToolFormat>(command, "--tool-call-parser", model.tool_format,
                          {{"hermes", ToolFormat::kHermes},
                           {"llama3_json", ToolFormat::kLlama3Json},
                           {"mistral", ToolFormat::kMistral}},
                          "How the model writes tool calls");
    AddChoice<ReasoningFormat>(
        command, "--reasoning-parser", model.reasoning_format,
        {{"deepseek_r1", ReasoningFormat::kThink}, {"qwen3", ReasoningFormat::kThink}},
        "How the model marks its reasoning");
    command.add_option("--endpoint-file", options.endpoint_file,
                       "Once ready, write the address and the ranks here, as JSON");
    command
        .add_option("--shutdown-timeout", options.shutdown_timeout_seconds,
                    "Seconds that requests get to finish after SIGTERM")
        ->check(CLI::Range(0, 86400))
        ->capture_default_str();
  });
}

std::vector<std::string> FlagsToForward(const CLI::App& command) {
  std::vector<std::string> flags;
  for (const CLI::Option* option : command.get_options()) {
    const std::string& group = option->get_group();
    const bool for_workers =
        group == kEngineGroup || group == kMemoryGroup || group == kServerGroup;
    if (option->empty() || !for_workers) continue;
    // One word, so that mpirun cannot take a value for an argument of its own.
    const std::string& value = option->results().back();
    if (!value.empty()) flags.push_back(absl::StrCat("--", option->get_lnames()[0], "=", value));
  }
  return flags;
}

std::optional<int> ParseCommandLine(CLI::App& app, int argc, char** argv) {
  app.set_version_flag("--version", "lockstep " LOCKSTEP_VERSION);
  try {
    app.parse(Arguments(app, argc, argv));
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    std::cerr << app.get_name() << ": " << error.what() << "; see --help\n";
    return 2;
  }
}

std::optional<int> ParseWorkerCommandLine(int argc, char** argv, JobOptions& options) {
  CLI::App app("One rank of a lockstep server. Start it with mpirun, or alone.", "lockstep-worker");
  AddEngineFlags(app, options);
  AddServerFlags(app, options.server);
  app.add_flag("--supervised", options.supervised)->group("");
  app.add_option("--model-as-typed", options.model_as_typed)->group("");
  const std::optional<int> exit_code = ParseCommandLine(app, argc, argv);
  if (options.model_as_typed.empty()) options.model_as_typed = options.source.model;
  return exit_code;
}

}  // namespace lockstep
