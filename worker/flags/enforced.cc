// The flags that do something here.

#include <algorithm>
#include <cstdlib>
#include <span>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "worker/base/quote.h"
#include "worker/base/sizes.h"
#include "worker/flags/flag.h"
#include "worker/flags/key_variables.h"
#include "worker/flags/setters.h"
#include "worker/flags/speculation.h"
#include "worker/plan/quantization_choice.h"

namespace lockstep {
namespace {

using enum Flag::Takes;
using Note = absl::StatusOr<std::string>;

constexpr int kMaxRanks = 1024;
constexpr int kMaxThreads = 1024;
constexpr int kMaxSeqs = 1 << 16;
constexpr int kMaxBatchedTokens = 1 << 20;
constexpr int kMaxCount = 1 << 30;
constexpr int kMaxStopStrings = 1024;
constexpr int kMaxIdleSeconds = 1'000'000'000;
constexpr int kSecondsInADay = 86400;
constexpr char kSizeExample[] = "512MiB or 40GB";

absl::StatusOr<std::optional<int>> ParseContext(const std::string& text) {
  if (text == "auto" || text == "-1") return std::nullopt;
  return ParseCount(text, 1, kMaxCount, "8192, 32k or auto");
}

absl::StatusOr<double> ParseShare(const std::string& text) {
  if (double share = 0; absl::SimpleAtod(text, &share) && share > 0 && share <= 1) return share;
  return InvalidArgument(Quoted(text), " is not a number above 0 and at most 1");
}

// "3,1", "0.75, 0.25", "3 1" or llama.cpp's "3/1". CheckSplit has more to say of a 0.
absl::StatusOr<std::vector<double>> ParseSplit(const std::string& text) {
  constexpr double kLargestShare = 1e15;  // Cards' sizes in bytes will do.
  constexpr char kAdvice[] = "; give a number for each rank, like 3,1 or 0.75,0.25";
  std::vector<double> shares;
  if (text == "auto") return shares;
  for (const absl::string_view part :
       absl::StrSplit(text, absl::StrContains(text, ',') ? ',' : '/')) {
    const std::vector<absl::string_view> words =
        absl::StrSplit(part, absl::ByAnyChar(" \t\r\n"), absl::SkipEmpty());
    if (words.empty()) return InvalidArgument(Quoted(text), " has an empty share", kAdvice);
    for (const absl::string_view word : words) {
      double& share = shares.emplace_back();
      if (absl::SimpleAtod(word, &share) && share >= 0 && share <= kLargestShare) continue;
      return InvalidArgument(Quoted(word), " is not a number above 0 and at most ", kLargestShare,
                             kAdvice);
    }
  }
  if (shares.size() <= kMaxRanks) return shares;
  return InvalidArgument(shares.size(), " shares are too many; the most ranks is ", kMaxRanks);
}

absl::StatusOr<double> ParseIdleSeconds(const std::string& text) {
  double seconds = 0;
  if (absl::SimpleAtod(text, &seconds) && seconds >= 0 && seconds <= kMaxIdleSeconds) {
    return seconds;
  }
  return InvalidArgument(Quoted(text), " is not a number from 0 to ", kMaxIdleSeconds);
}

absl::StatusOr<int64_t> ParseSwapSpace(const std::string& text) {
  const bool has_unit = std::ranges::any_of(text, absl::ascii_isalpha);
  if (const std::optional<int64_t> size = ParseSize(has_unit ? text : text + "GiB")) return *size;
  return InvalidArgument(Quoted(text), " is not a number of GiB, or a size like 512MiB");
}

absl::StatusOr<uint64_t> ParseSeed(const std::string& text) {
  if (uint64_t seed = 0; absl::SimpleAtoi(text, &seed)) return seed;
  if (int64_t seed = 0; absl::SimpleAtoi(text, &seed)) return static_cast<uint64_t>(seed);
  return InvalidArgument(Quoted(text), " is not a whole number of 64 bits");
}

// For a flag whose absence leaves the server less safe. An unset shell variable gives it "".
absl::StatusOr<std::string> NotEmpty(const std::string& text) {
  const absl::string_view trimmed = absl::StripAsciiWhitespace(text);
  if (!trimmed.empty()) return std::string(trimmed);
  return InvalidArgument("the value is empty; give one, or leave it out to serve without");
}

Setter AppendKey(std::vector<std::string>& keys) {
  return [&keys](const std::string& text) -> Note {
    ASSIGN_OR_RETURN(keys.emplace_back(), NotEmpty(text));
    if (std::ranges::all_of(keys.back(), absl::ascii_isprint)) return "";
    return InvalidArgument("a key travels in a header, so it must be printable ASCII");
  };
}

// vLLM's flag may stand alone, for the token that the hub's tools have saved.
Setter HubToken(std::string& token) {
  return Parsed(token, [](const std::string& text) -> absl::StatusOr<std::string> {
    return ParseSwitch(text).ok() ? "" : text;
  });
}

Setter QuantizationOf(const QuantizationWord*& field, std::span<const QuantizationWord> words) {
  std::vector<Choice<const QuantizationWord*>> choices = {{"none", nullptr}};
  for (const QuantizationWord& word : words) choices.push_back({word.word, &word});
  return OneOf(field, std::move(choices));
}

Setter HeadQuantization(std::optional<Codes>& field) {
  std::vector<Choice<std::optional<Codes>>> choices = {{"auto", {}}, {"none", Codes::kNone}};
  for (const QuantizationWord& word : OnLoadWords()) choices.push_back({word.word, word.codes});
  return OneOf(field, std::move(choices));
}

Setter PrecisionOf(Precision& field) {
  constexpr char kNoHalf[] = "taken as auto; activations are bfloat16 or float32, never float16";
  return OneOf(field, {{"auto", Precision::kAuto},
                       {"bfloat16", Precision::kBFloat16},
                       {"float32", Precision::kFloat32},
                       {"float", Precision::kFloat32, ""},
                       {"float16", Precision::kAuto, kNoHalf},
                       {"half", Precision::kAuto, kNoHalf}});
}

Setter LoadFormatOf(LoadFormat& field) {
  std::vector<Choice<LoadFormat>> choices = {{"auto", LoadFormat::kFiles},
                                             {"safetensors", LoadFormat::kFiles},
                                             {"dummy", LoadFormat::kDummy}};
  for (const char* word :
       {"hf", "pt", "bitsandbytes", "mistral", "fastsafetensors", "runai_streamer"}) {
    choices.push_back(
        {word, LoadFormat::kFiles, "taken as auto; the weights are read from transformers' files"});
  }
  return OneOf(field, std::move(choices));
}

Setter CudaGraphs(bool& enforce_eager) {
  return [&enforce_eager](const std::string& text) {
    if (text != "0") return "ignored; only 0, which turns CUDA graphs off, means anything here";
    enforce_eager = true;
    return "";
  };
}

Setter PayloadLimit(int64_t& field) {
  return [&field](const std::string& text) -> Note {
    ASSIGN_OR_RETURN(const int64_t bytes, ParseCount(text, 1, INT64_MAX, "2MB"));
    field = std::min(bytes, kMaxRequestBytes);
    return field == bytes ? "" : absl::StrCat("taken as the most there is, ", FormatBytes(field));
  };
}

// Left empty by an unset shell variable, it would quietly put every rank on this host.
absl::StatusOr<std::string> NamesHosts(const std::string& text) {
  if (!text.empty()) return text;
  return InvalidArgument("the value is empty; give one, or leave it out to use this host");
}

Setter AppendWords(std::vector<std::string>& words) {
  return [&words](const std::string& text) {
    for (const auto word : absl::StrSplit(text, absl::ByAnyChar(" \t\n"), absl::SkipEmpty())) {
      words.emplace_back(word);
    }
    return "";
  };
}

Setter AppendVariable(std::vector<std::string>& variables) {
  return [&variables](const std::string& text) -> Note {
    const std::string name = text.substr(0, text.find('='));
    const auto is_plain = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
    if (name.empty() || !std::ranges::all_of(name, is_plain)) {
      return InvalidArgument("write NAME or NAME=VALUE, and repeat the flag for each variable");
    }
    if (name != text && (name == kKeysVariable || name == kVllmKeysVariable)) {
      return InvalidArgument("set ", name, " in the launcher's environment, or use --api-key");
    }
    variables.push_back(text);
    return name != text || std::getenv(name.c_str()) ? "" : "one of the variables is not set";
  };
}

Flags ModelFlags(JobOptions& job) {
  return {
      {.names = {"--model", "--model-id", "--model-tag"},
       .set = Text(job.source.model),
       .variables = {"MODEL_ID"},
       .value_name = "MODEL",
       .help = "A folder, or an id on huggingface.co. The flag's name may be left out"},
      {.names = {"--revision"},
       .set = Text(job.source.revision),
       .variables = {"REVISION"},
       .value_name = "NAME",
       .help = "A branch, tag or commit on the hub (default: main)"},
      {.names = {"--config"},
       .set = [](const std::string& /*file*/) { return ""; },  // It has been read by then.
       .value_name = "FILE",
       .help = "More flags, in vLLM's YAML; the command line wins"},
      {.names = {"--download-dir", "--huggingface-hub-cache"}, .set = Text(job.hub_cache)},
      {.names = {"--hf-token"}, .set = HubToken(job.hub_token), .takes = kOptional, .secret = true},
  };
}

Flags EngineFlags(JobOptions& job) {
  EngineOptions& engine = job.engine;
  return {
      {.names = {"--tensor-parallel-size", "-np", "-tp", "--tensor-parallel", "--num-shard"},
       .set = Count(job.num_ranks, 1, kMaxRanks),
       .variables = {"NUM_SHARD"},
       .value_name = "N",
       .help =
           "Ranks to split the model over (default: the fewest GPUs that fit, or one CPU rank)"},
      {.names = {"--tensor-split", "-ts"},
       .set = Parsed(engine.tensor_split, ParseSplit),
       .takes = kList,
       .value_name = "A,B,...",
       .help = "Each rank's share of the model, such as 3,1 (default: by the GPUs' memory)",
       .joins_words = true},
      {.names = {"--sharded"},
       .set = Switch(job.sharded),
       .takes = kSwitch,
       .variables = {"SHARDED"}},
      {.names = {"--device"},
       .set = OneOf(engine.device,
                    {{"auto", Device::kAuto}, {"cpu", Device::kCpu}, {"cuda", Device::kCuda}}),
       .value_name = "auto|cpu|cuda",
       .help = "Where the ranks compute"},
      {.names = {"--threads"},
       .set = Count(engine.threads, 1, kMaxThreads),
       .value_name = "N",
       .help = "Threads of each CPU rank (default: its share of the cores)"},
      {.names = {"--dtype"},
       .set = PrecisionOf(engine.precision),
       .variables = {"DTYPE"},
       .value_name = "auto|bfloat16|float32",
       .help = "auto is bfloat16, but CPUs keep weights as stored; float32 rounds nothing"},
      {.names = {"--quantization", "-q"},
       .set = QuantizationOf(engine.quantization, QuantizationWords()),
       .value_name = "int8|fp8|fp8_w8a8|int4|nf4|fp4",
       .help = "Quantize float weights on load. A quantized checkpoint needs no flag"},
      {.names = {"--quantize"},
       .set = QuantizationOf(engine.quantize, QuantizeWords()),
       .variables = {"QUANTIZE"},
       .value_name = "FORMAT",
       .help =
           "The same in text-generation-inference's words, where bitsandbytes is int8, not nf4"},
      {.names = {"--head-quantization"},
       .set = HeadQuantization(engine.head_quantization),
       .value_name = "none|FORMAT",
       .help = "For the output head (default: int8 if quantizing on load, else as stored)"},
      {.names = {"--load-format"},
       .set = LoadFormatOf(engine.load_format),
       .value_name = "auto|dummy",
       .help = "dummy makes random weights from config.json alone"},
      {.names = {"--max-model-len", "--max-total-tokens"},
       .set = Parsed(engine.max_model_len, ParseContext),
       .variables = {"MAX_TOTAL_TOKENS"},
       .value_name = "N",
       .help = "Tokens of prompt and answer (default: the model's, or the most that fit)"},
      {.names = {"--max-num-seqs", "--max-batch-size"},
       .set = Count(engine.max_num_seqs, 1, kMaxSeqs),
       .variables = {"MAX_BATCH_SIZE"},
       .value_name = "N",
       .help = absl::StrCat("Requests that run at once (default: ", engine.max_num_seqs, ")")},
      {.names = {"--max-num-batched-tokens", "--max-batch-prefill-tokens"},
       .set = Count(engine.max_num_batched_tokens, 1, kMaxBatchedTokens),
       .variables = {"MAX_BATCH_PREFILL_TOKENS"},
       .value_name = "N",
       .help = absl::StrCat("Tokens in one step; longer prompts are cut into chunks (default: ",
                            engine.max_num_batched_tokens, ")")},
      {.names = {"--deterministic"},
       .set = Switch(engine.deterministic),
       .takes = kSwitch,
       .help =
           "The same tokens and logprobs, bit for bit, on any number of ranks and in any batch"},
      {.names = {"--enforce-eager"},
       .set = Switch(engine.enforce_eager),
       .takes = kSwitch,
       .help = "Do not use CUDA graphs"},
      {.names = {"--cuda-graphs"},
       .set = CudaGraphs(engine.enforce_eager),
       .variables = {"CUDA_GRAPHS"}},
      {.names = {"--profile"},
       .set = Switch(engine.profile),
       .takes = kSwitch,
       .help = "Log where each rank's time goes in a step; on GPUs, also emit NVTX ranges"},
      {.names = {"--distributed-timeout-seconds"},
       .set = Count(engine.distributed_timeout_seconds, 1, kSecondsInADay),
       .value_name = "N",
       .help = absl::StrCat("How long start-up may stall, and GPUs may take to connect (default: ",
                            engine.distributed_timeout_seconds, ")")},
      {.names = {"--step-timeout-seconds"},
       .set = Count(job.step_timeout_seconds, 1, kSecondsInADay),
       .value_name = "N",
       .help = absl::StrCat("How long a rank may be silent, or a step make no progress (default: ",
                            job.step_timeout_seconds, ")")},
  };
}

Flags MemoryFlags(EngineOptions& engine) {
  return {
      {.names = {"--gpu-memory-utilization", "--cuda-memory-fraction"},
       .set = Parsed(engine.gpu_memory_utilization, ParseShare),
       .variables = {"CUDA_MEMORY_FRACTION"},
       .value_name = "SHARE",
       .help = absl::StrCat("A rank's budget, of its GPU or of its part of the host (default: ",
                            kDefaultUtilization, ")")},
      {.names = {"--memory-limit"},
       .set = Count(engine.memory_limit_bytes, 1, INT64_MAX, kSizeExample),
       .value_name = "SIZE",
       .help = "A rank's budget as a size, such as 20GiB"},
      {.names = {"--kv-cache-policy"},
       .set = OneOf(engine.kv_cache_policy,
                    {{"elastic", KvPolicy::kElastic}, {"fixed", KvPolicy::kFixed}}),
       .value_name = "elastic|fixed",
       .help = "KV follows the load (the default), or is all committed at the start"},
      {.names = {"--kv-cache-dtype"},
       .set = OneOf(engine.kv_cache_dtype, {{"auto", KvDType::kAuto},
                                            {"bfloat16", KvDType::kBFloat16},
                                            {"int8", KvDType::kInt8},
                                            {"fp8", KvDType::kFp8},
                                            {"fp8_e4m3", KvDType::kFp8},
                                            {"fp8_e4m3fn", KvDType::kFp8, ""}}),
       .variables = {"KV_CACHE_DTYPE"},
       .value_name = "auto|int8|fp8",
       .help = "int8 and fp8 hold nearly twice the tokens of bfloat16; int8 is the more exact"},
      {.names = {"--kv-cache-memory-bytes", "--kv-cache-memory"},
       .set = Count(engine.kv_cache_memory_bytes, 1, INT64_MAX, kSizeExample),
       .value_name = "SIZE",
       .help = "A fixed size for each rank's KV cache, such as 512MiB"},
      {.names = {"--max-batch-total-tokens"},
       .set = Count(engine.max_kv_tokens, 1, kMaxCount, "65536"),
       .variables = {"MAX_BATCH_TOTAL_TOKENS"}},
      {.names = {"--kv-idle-seconds"},
       .set = Parsed(engine.kv_idle_seconds, ParseIdleSeconds),
       .value_name = "SECONDS",
       .help = absl::StrCat("KV that no request has needed for this long is handed back (default: ",
                            engine.kv_idle_seconds, ")")},
      {.names = {"--swap-space"},
       .set = Parsed(engine.swap_space_bytes, ParseSwapSpace),
       .value_name = "GiB|SIZE",
       .help = "Host memory of each rank for the KV of preempted requests (default: 0, recompute)"},
      {.names = {"--enable-prefix-caching"},
       .set = Switch(engine.enable_prefix_caching),
       .takes = kSwitch,
       .help = "Reuse the KV of prompts that begin alike, unless --no-enable-prefix-caching"},
  };
}

Flags TextFlags(JobOptions& job) {
  ModelOverrides& model = job.server.model;
  return {
      {.names = {"--tokenizer"}, .set = Text(job.tokenizer.model)},
      {.names = {"--tokenizer-revision"}, .set = Text(job.tokenizer.revision)},
      {.names = {"--chat-template"},
       .set = Text(model.chat_template),
       .value_name = "FILE",
       .help = "A Jinja template in place of the model's"},
      {.names = {"--default-chat-template-kwargs"},
       .set = Object(model.template_kwargs),
       .takes = kObject},
      {.names = {"--tool-call-parser"},
       .set = OneOf(model.tool_format, {{"hermes", ToolFormat::kHermes},
                                        {"llama3_json", ToolFormat::kLlama3Json},
                                        {"mistral", ToolFormat::kMistral},
                                        {"none", ToolFormat::kNone}}),
       .value_name = "hermes|llama3_json|mistral|none",
       .help = "How the model writes tool calls (default: as its template does)"},
      {.names = {"--reasoning-parser"},
       .set = OneOf(model.reasoning_format, {{"deepseek_r1", ReasoningFormat::kThink},
                                             {"qwen3", ReasoningFormat::kThink},
                                             {"none", ReasoningFormat::kNone}}),
       .value_name = "qwen3|deepseek_r1|none",
       .help = "Whether <think> blocks are split from the answer (default: as in its template)"},
      {.names = {"--generation-config"}, .set = Text(model.generation_config)},
      {.names = {"--override-generation-config"},
       .set =
           Object(model.sampling_defaults, {"temperature", "top_k", "top_p", "min_p",
                                            "repetition_penalty", "max_new_tokens", "do_sample"}),
       .takes = kObject},
  };
}

Flags RequestFlags(ServerOptions& server) {
  RequestPolicy& policy = server.policy;
  return {
      {.names = {"--served-model-name"},
       .set = Append(server.model.names),
       .takes = kList,
       .value_name = "NAME...",
       .help = "What clients call the model; answers carry the first (default: MODEL)"},
      {.names = {"--seed"}, .set = Parsed(policy.seed, ParseSeed)},
      {.names = {"--max-input-tokens", "--max-input-length"},
       .set = Count(policy.max_input_tokens, 1, kMaxCount),
       .variables = {"MAX_INPUT_TOKENS", "MAX_INPUT_LENGTH"}},
      {.names = {"--max-logprobs", "--max-top-n-tokens"},
       .set = Count(policy.max_logprobs, 0, kMaxTopLogprobs, "20, which is the most"),
       .variables = {"MAX_TOP_N_TOKENS"}},
      {.names = {"--max-stop-sequences"},
       .set = Count(policy.max_stop_strings, 0, kMaxStopStrings),
       .variables = {"MAX_STOP_SEQUENCES"}},
      {.names = {"--max-client-batch-size"},
       .set = Count(policy.max_prompts, 1, kMaxSeqs),
       .variables = {"MAX_CLIENT_BATCH_SIZE"}},
  };
}

Flags ServerFlags(ServerOptions& server) {
  ListenOptions& listen = server.listen;
  RequestPolicy& policy = server.policy;
  return {
      // Every shell sets HOSTNAME, so text-generation-inference's variable is not read.
      {.names = {"--host", "--hostname"},
       .set = Text(listen.host),
       .value_name = "ADDRESS",
       .help = absl::StrCat("Where to listen (default: ", listen.host, ")")},
      {.names = {"--port", "-p"},
       .set = Count(listen.http_port, 0, UINT16_MAX, "8000"),
       .variables = {"PORT"},
       .value_name = "N",
       .help = absl::StrCat("For HTTP; 0 takes any free port (default: ", listen.http_port,
                            ", or any if only --grpc-port is given)")},
      {.names = {"--grpc-port"},
       .set = Count(listen.grpc_port, 0, UINT16_MAX, "50051"),
       .value_name = "N",
       .help = absl::StrCat("For gRPC (default: ", listen.grpc_port,
                            ", or any if only --port is given)")},
      {.names = {"--api-key"},
       .set = AppendKey(listen.api_keys),
       .takes = kList,
       .variables = {kKeysVariable, kVllmKeysVariable, kTgiKeysVariable},
       .value_name = "KEY...",
       .help = "Clients must send one of these; LOCKSTEP_API_KEY keeps it off the command line",
       .secret = true},
      {.names = {"--ssl-certfile"},
       .set = Parsed(listen.tls_certificate_file, NotEmpty),
       .value_name = "FILE",
       .help = "Use TLS on both ports, with this PEM certificate"},
      {.names = {"--ssl-keyfile"},
       .set = Text(listen.tls_key_file),
       .value_name = "FILE",
       .help = "Its private key, if that is in another file"},
      {.names = {"--allowed-origins", "--cors-allow-origin"},
       .set = AppendList(listen.allowed_origins),
       .takes = kList,
       .variables = {"CORS_ALLOW_ORIGIN"}},
      {.names = {"--endpoint-file"},
       .set = Text(server.endpoint_file),
       .value_name = "FILE",
       .help = "Once ready, write the addresses and the ranks here, as JSON"},
      {.names = {"--shutdown-timeout", "--graceful-termination-timeout", "-g"},
       .set = Count(server.shutdown_timeout_seconds, 0, kSecondsInADay),
       .variables = {"GRACEFUL_TERMINATION_TIMEOUT"},
       .value_name = "N",
       .help = absl::StrCat("Seconds that requests get to finish after SIGTERM (default: ",
                            server.shutdown_timeout_seconds, ")")},
      {.names = {"--payload-limit"},
       .set = PayloadLimit(listen.max_request_bytes),
       .variables = {"PAYLOAD_LIMIT"}},
      {.names = {"--max-concurrent-requests"},
       .set = Count(policy.max_concurrent_requests, 1, kMaxCount),
       .variables = {"MAX_CONCURRENT_REQUESTS"}},
  };
}

Flags ClusterFlags(ClusterOptions& cluster) {
  return {
      {.names = {"--hostfile", "--machinefile"},
       .set = Parsed(cluster.hostfile, NamesHosts),
       .value_name = "FILE",
       .help = "The hosts, a line each, as for Open MPI: gpu1 slots=4"},
      {.names = {"--hosts", "-H"},
       .set = Parsed(cluster.hosts, NamesHosts),
       .value_name = "HOST[:SLOTS],...",
       .help = "The same on the command line: gpu1:4,gpu2:4"},
      {.names = {"--launcher"},
       .set = OneOf(
           cluster.starter,
           {{"auto", Starter::kAuto}, {"mpirun", Starter::kMpirun}, {"srun", Starter::kSrun}}),
       .value_name = "auto|srun|mpirun",
       .help = "What starts the ranks; auto is srun in a Slurm allocation that has PMIx"},
      {.names = {"--launcher-args"},
       .set = AppendWords(cluster.starter_arguments),
       .takes = kEach,
       .value_name = "'WORD...'",
       .help = "More arguments for mpirun or srun, between spaces"},
      {.names = {"--forward-env", "-x"},
       .set = AppendVariable(cluster.forwarded_variables),
       .takes = kEach,
       .value_name = "NAME[=VALUE]",
       .help = "Give every rank this variable, as it gets NCCL_*, HF_* and LOCKSTEP_*",
       .secret = true},
      {.names = {"--launch-timeout"},
       .set = Count(cluster.launch_timeout_seconds, 1, kSecondsInADay),
       .value_name = "N",
       .help = absl::StrCat("Seconds for the hosts to answer and the ranks to meet (default: ",
                            cluster.launch_timeout_seconds, ")")},
      {.names = {"--dry-run"},
       .set = Switch(cluster.dry_run),
       .takes = kSwitch,
       .help = "Print the placement and the command, and start nothing"},
  };
}

Flags RestartFlags(ClusterOptions& cluster) {
  return {{.names = {"--max-restarts"},
           .set = Count(cluster.max_restarts, 0, kMaxCount),
           .value_name = "N",
           .help = "Times to start the ranks again, on the same ports, if they die (default: 0)"}};
}

Flags ForLauncher(Flags flags) {
  for (Flag& flag : flags) flag.for_launcher = true;
  return flags;
}

// From the launcher to its workers.
Flags WorkerFlags(JobOptions& job) {
  return {{.names = {"--supervised"}, .set = Switch(job.supervised), .takes = kSwitch},
          {.names = {"--doctor"}, .set = Switch(job.doctor), .takes = kSwitch},
          {.names = {"--advertised-host"}, .set = Text(job.advertised_host)},
          {.names = {"--model-as-typed"}, .set = Text(job.model_as_typed)}};
}

}  // namespace

Flags EnforcedFlags(JobOptions& options) {
  Flags flags;
  const auto add = [&](const char* group, Scope scope, Flags members) {
    for (Flag& flag : members) {
      flag.group = group;
      flag.scope = scope;
      flags.push_back(std::move(flag));
    }
  };
  add("Model", Scope::kModel, ModelFlags(options));
  add("Engine", Scope::kEngine, EngineFlags(options));
  add("Memory", Scope::kEngine, MemoryFlags(options.engine));
  add("Speculation", Scope::kEngine, SpeculationFlags(options.engine.speculation));
  add("Text", Scope::kEngine, TextFlags(options));
  add("Requests", Scope::kBatch, RequestFlags(options.server));
  add("Server", Scope::kServer, ServerFlags(options.server));
  add("Cluster", Scope::kEngine, ForLauncher(ClusterFlags(options.cluster)));
  add("Cluster", Scope::kBatch, ForLauncher(RestartFlags(options.cluster)));
  add("Worker", Scope::kWorker, WorkerFlags(options));
  return flags;
}

}  // namespace lockstep
