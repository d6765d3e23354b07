#include <map>
#include <random>
#include <set>

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <gmock/gmock.h>

#include "tests/support/files.h"
#include "tests/support/status.h"
#include "worker/base/file.h"
#include "worker/flags/launch.h"
#include "worker/flags/read_launch.h"
#include "worker/flags/words.h"

namespace lockstep {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::StartsWith;
using ::testing::UnorderedElementsAre;

using Words = std::vector<std::string>;
using Variables = std::map<std::string, std::string>;

absl::StatusOr<Launch> Read(const Words& words, const Variables& variables, Scope scope) {
  Launch launch;
  const Flags flags = AllFlags(launch.options);
  ASSIGN_OR_RETURN(SortedWords sorted, SortWords(words, flags, {}));
  const auto environment = [&](const char* name) {
    return variables.contains(name) ? variables.at(name).c_str() : nullptr;
  };
  RETURN_IF_ERROR(ReadLaunch(std::move(sorted.settings), environment, flags, scope, launch));
  return launch;
}

// As a shell would split it, had it no quotes: NAME=VALUE... WORD...
absl::StatusOr<Launch> Read(absl::string_view line, Scope scope = Scope::kServer) {
  Words words;
  Variables variables;
  for (const absl::string_view word : absl::StrSplit(line, ' ', absl::SkipEmpty())) {
    if (words.empty() && absl::ascii_isupper(word[0]) && absl::StrContains(word, '=')) {
      variables.insert(absl::StrSplit(word, absl::MaxSplits('=', 1)));
    } else {
      words.emplace_back(word);
    }
  }
  return Read(words, variables, scope);
}

JobOptions Options(absl::string_view line, Scope scope = Scope::kServer) {
  const absl::StatusOr<Launch> launch = Read(line, scope);
  EXPECT_OK(launch) << line;
  return launch.value_or(Launch()).options;
}

auto Refused(const std::string& text) {
  return FailsWith(absl::StatusCode::kInvalidArgument, text);
}

TEST(VllmLine, SetsWhatItSays) {
  ASSERT_OK_AND_ASSIGN(
      const Launch launch,
      Read("--model=a/b -tp 2 --max_model_len 32k --gpu_memory_utilization=0.5 --dtype half "
           "--served-model-name x y --api-key k1 k2 --host 0.0.0.0 --trust-remote-code -qint8 "
           "--no-enable_prefix_caching --enable-auto-tool-choice --tool-call-parser hermes -O3 "
           "--enable-chunked-prefill False -pp 1 --seed -1 --allowed-origins [\"http://a\"] "
           "--kv-cache-dtype None --limit-mm-per-prompt.image 0 --hf-token"));
  const auto& [listen, policy, model, file, timeout] = launch.options.server;
  const EngineOptions& engine = launch.options.engine;
  EXPECT_EQ(launch.options.source.model, "a/b");
  EXPECT_EQ(launch.options.num_ranks, 2);
  EXPECT_EQ(launch.options.hub_token, "");
  EXPECT_EQ(engine.max_model_len, 32000);
  EXPECT_EQ(engine.gpu_memory_utilization, 0.5);
  EXPECT_EQ(engine.quantization->codes, Codes::kInt8);
  EXPECT_FALSE(engine.enable_prefix_caching);
  EXPECT_THAT(model.names, ElementsAre("x", "y"));
  EXPECT_EQ(model.tool_format, ToolFormat::kHermes);
  EXPECT_THAT(listen.api_keys, ElementsAre("k1", "k2"));
  EXPECT_THAT(listen.allowed_origins, ElementsAre("http://a"));
  EXPECT_EQ(listen.host, "0.0.0.0");
  EXPECT_EQ(policy.seed, UINT64_MAX);
  EXPECT_THAT(launch.notes,
              UnorderedElementsAre(StartsWith("--dtype: taken as auto"),
                                   StartsWith("--trust-remote-code: ignored"),
                                   StartsWith("--enable-auto-tool-choice: ignored"),
                                   StartsWith("--optimization-level: ignored"),
                                   StartsWith("--enable-chunked-prefill: ignored"),
                                   StartsWith("--limit-mm-per-prompt.image: ignored")));
}

TEST(VllmLine, TheLastValueCounts) {
  EXPECT_EQ(Options("m --max-model-len 1K").engine.max_model_len, 1024);
  EXPECT_EQ(Options("m --max-model-len 1K --max-model-len auto").engine.max_model_len,
            std::nullopt);
  EXPECT_EQ(Options("m --max-total-tokens 9 --max-model-len -1").engine.max_model_len,
            std::nullopt);
  EXPECT_THAT(Options("m --served-model-name a --served-model-name b").server.model.names,
              ElementsAre("b"));
  EXPECT_THAT(Options("m --api-key a --api-key b").server.listen.api_keys, ElementsAre("a", "b"));
  EXPECT_EQ(Options("m --host=").server.listen.host, "127.0.0.1");
}

TEST(VllmLine, AnObjectMayComeAMemberAtATime) {
  const std::string flag = " --default-chat-template-kwargs";
  const JobOptions job =
      Options("m" + flag + R"( {"a":1})" + flag + ".enable_thinking=false" + flag + ".b.c low");
  EXPECT_EQ(job.server.model.template_kwargs, R"({"a":1,"enable_thinking":false,"b":{"c":"low"}})");
  EXPECT_THAT(Read(R"(m --override-generation-config {"top_k":1,"num_beams":4})")->notes,
              ElementsAre(HasSubstr("ignored \"num_beams\";")));
}

TEST(VllmLine, AListLeavesTheModelThatFollowsIt) {
  for (const char* line :
       {"--served-model-name x o/m --api-key k1 k2", "--served-model-name x --api-key k1 k2 o/m",
        "MODEL_ID=other --api-key k1 k2 --served-model-name x o/m",
        "--api-key k1 k2 --served-model-name x -- o/m"}) {
    const JobOptions job = Options(line);
    EXPECT_EQ(job.source.model, "o/m") << line;
    EXPECT_THAT(job.server.model.names, ElementsAre("x")) << line;
    EXPECT_THAT(job.server.listen.api_keys, ElementsAre("k1", "k2")) << line;
  }
  EXPECT_EQ(Options("--served-model-name x gpt2").source.model, "gpt2");
  EXPECT_THAT(Options("m --served-model-name x o/m").server.model.names, ElementsAre("x", "o/m"));
}

TEST(SpeculationFlags, EachServersWordsTurnItOn) {
  for (const char* line :
       {"m --speculate 5 --ngram-prompt-lookup-min 3 --ngram-prompt-lookup-max 4",
        "SPECULATE=5 m --ngram-prompt-lookup-min 3 --ngram-prompt-lookup-max 4",
        "m --num-speculative-tokens 5 --speculative-model [ngram] --ngram-prompt-lookup-min 3 "
        "--ngram-prompt-lookup-max 4",
        R"(SPECULATE=2 m -sc {"method":"ngram","num_speculative_tokens":5,"prompt_lookup_min":3})"
        " --speculative-config.prompt_lookup_max 4"}) {
    ASSERT_OK_AND_ASSIGN(const Launch launch, Read(line));
    EXPECT_THAT(launch.options.engine.speculation, testing::FieldsAre(5, 3, 4)) << line;
    EXPECT_THAT(launch.notes, IsEmpty()) << line;
  }
  EXPECT_EQ(Options("m").engine.speculation.max_tokens, 0);
  EXPECT_EQ(Options(R"(m -sc {"model":"ngram"})").engine.speculation.max_tokens, 8);
}

TEST(SpeculationFlags, WhatOnlyChangesTheSpeedGetsANote) {
  for (const auto& [line, max_tokens, note] :
       std::vector<std::tuple<std::string, int, std::string>>{
           {"m --speculative-model a/b --num-speculative-tokens 5", 0, "ignored; the only"},
           {R"(m -sc {"method":"eagle","num_speculative_tokens":5})", 0, "ignored; the only"},
           {R"(m -sc {"method":"ngram","disable_logprobs":true})", 8, "logprobs\" is ignored"},
           {"m --speculate 100", 32, "100 is taken as 32"}}) {
    ASSERT_OK_AND_ASSIGN(const Launch launch, Read(line));
    EXPECT_EQ(launch.options.engine.speculation.max_tokens, max_tokens) << line;
    EXPECT_THAT(launch.notes, Contains(HasSubstr(note))) << line;
  }
}

TEST(TensorSplit, IsReadAsPeopleTypeIt) {
  for (const char* line :
       {"m --tensor-split 3,1", "m -ts 3/1", "m --tensor_split 3 1", "m -ts 3, 1", "-ts 3,1 m",
        "m -ts 3.0 , 1e0", "m -ts 1,1,1 -ts=3,1", "-ts 3 1 m -np 2"}) {
    EXPECT_THAT(Options(line).engine.tensor_split, ElementsAre(3, 1)) << line;
  }
  EXPECT_THAT(Options("m -ts .75,0.25").engine.tensor_split, ElementsAre(0.75, 0.25));
  EXPECT_THAT(Options("m -ts 3,1 -ts auto").engine.tensor_split, IsEmpty());
  for (const char* share : {"-1", "nan", "inf", "1e16", "1e999", "3/4", "75%", "24GB"}) {
    EXPECT_THAT(Read(absl::StrCat("m -ts ", share, ",1")),
                Refused(absl::StrCat("--tensor-split: \"", share, "\" is not a number")));
  }
  for (const char* split : {"", "3,", ",1", "3,,1", "3//1"}) {
    EXPECT_THAT(Read(absl::StrCat("m -ts=", split)), Refused("has an empty share"));
  }
  EXPECT_THAT(Read("m -ts " + absl::StrJoin(Words(1025, "1"), ",")), Refused("1025 shares"));
}

TEST(VllmLine, AListMayStartWithADashThatIsNoFlag) {
  const JobOptions job =
      Options("m --served-model-name -7b --api-key -pQ2xv9 -O3 --api-key k -tp 2");
  EXPECT_THAT(job.server.model.names, ElementsAre("-7b"));
  EXPECT_THAT(job.server.listen.api_keys, ElementsAre("-pQ2xv9", "k"));
  EXPECT_EQ(job.num_ranks, 2);
  EXPECT_THAT(Read("m --api-key -tp 2"), Refused("--api-key needs a value"));
}

TEST(TgiLine, VariablesAndFlagsSetTheSame) {
  const std::string variables =
      "MODEL_ID=a/b REVISION=v1 NUM_SHARD=2 SHARDED=true QUANTIZE=bitsandbytes DTYPE=bfloat16 "
      "MAX_INPUT_LENGTH=8000 MAX_TOTAL_TOKENS=8192 MAX_BATCH_PREFILL_TOKENS=16182 PORT=80 "
      "MAX_BATCH_TOTAL_TOKENS=20000 CUDA_MEMORY_FRACTION=0.5 MAX_CONCURRENT_REQUESTS=7 "
      "MAX_BATCH_SIZE=5 PAYLOAD_LIMIT=2000000 API_KEY=k CUDA_GRAPHS=0 MAX_STOP_SEQUENCES=6 "
      "MAX_TOP_N_TOKENS=3 MAX_CLIENT_BATCH_SIZE=4 CORS_ALLOW_ORIGIN=a,b";
  std::string flags;
  for (const absl::string_view word : absl::StrSplit(variables, ' ')) {
    absl::StrAppend(&flags, " --", absl::AsciiStrToLower(word));
  }
  for (const std::string& line : {variables, flags}) {
    const JobOptions job = Options(line);
    const auto& [listen, policy, model, file, timeout] = job.server;
    EXPECT_EQ(job.source.model, "a/b");
    EXPECT_EQ(job.source.revision, "v1");
    EXPECT_EQ(job.num_ranks, 2);
    EXPECT_EQ(job.engine.quantize->codes, Codes::kInt8);
    EXPECT_EQ(job.engine.precision, Precision::kBFloat16);
    EXPECT_EQ(job.engine.max_model_len, 8192);
    EXPECT_EQ(job.engine.max_num_batched_tokens, 16182);
    EXPECT_EQ(job.engine.max_kv_tokens, 20000);
    EXPECT_EQ(job.engine.gpu_memory_utilization, 0.5);
    EXPECT_EQ(job.engine.max_num_seqs, 5);
    EXPECT_TRUE(job.engine.enforce_eager);
    EXPECT_EQ(policy.max_input_tokens, 8000);
    EXPECT_EQ(policy.max_concurrent_requests, 7);
    EXPECT_EQ(policy.max_stop_strings, 6);
    EXPECT_EQ(policy.max_logprobs, 3);
    EXPECT_EQ(policy.max_prompts, 4);
    EXPECT_EQ(listen.http_port, 80);
    EXPECT_EQ(listen.max_request_bytes, 2000000);
    EXPECT_THAT(listen.api_keys, ElementsAre("k"));
    EXPECT_THAT(listen.allowed_origins, ElementsAre("a", "b"));
  }
}

TEST(TgiLine, AVariableThatLosesIsNotRead) {
  EXPECT_EQ(Options("NUM_SHARD=junk SHARDED=false m -np 2").num_ranks, 2);
  EXPECT_EQ(Options("NUM_SHARD=2 m --sharded false").num_ranks, 1);
  EXPECT_EQ(Options("QUANTIZE=eetq m -q nf4").engine.quantize, nullptr);
  EXPECT_EQ(Options("CUDA_MEMORY_FRACTION=1 m --memory-limit 1GB").engine.gpu_memory_utilization,
            std::nullopt);
  EXPECT_THAT(Options("API_KEY=c VLLM_API_KEY=b LOCKSTEP_API_KEY= m").server.listen.api_keys,
              ElementsAre("b"));
}

TEST(TgiLine, WhatShellsAndKubernetesSetIsLeftAlone) {
  ASSERT_OK_AND_ASSIGN(const Launch launch, Read("HOSTNAME=pod-1 PORT=tcp://10.0.0.1:80 QUANTIZE= "
                                                 "PROMETHEUS_PORT=tcp://10.0.0.2:9090 m"));
  EXPECT_EQ(launch.options.server.listen.host, "127.0.0.1");
  EXPECT_EQ(launch.options.server.listen.http_port, 8000);
  EXPECT_THAT(launch.notes, ElementsAre(StartsWith("PORT: ignored")));
}

TEST(TgiLine, CommonNamesCountOnlyBesideItsNameForTheModel) {
  for (const Scope scope : {Scope::kServer, Scope::kWorker}) {
    ASSERT_OK_AND_ASSIGN(const Launch launch, Read("REVISION=1f3a DTYPE=int32 m", scope));
    EXPECT_EQ(launch.options.source.revision, "main");
    EXPECT_THAT(launch.notes,
                ElementsAre(StartsWith("REVISION: ignored"), StartsWith("DTYPE: ignored")));
  }
  EXPECT_EQ(Options("REVISION=v1 --model-id m").source.revision, "v1");
}

TEST(TgiLine, RunAndDownloadReadVariablesOnlyBesideItsNameForTheModel) {
  EXPECT_EQ(Options("QUANTIZE=1 NUM_SHARD=2 m", Scope::kEngine).num_ranks, std::nullopt);
  EXPECT_EQ(Options("REVISION=1f3a m", Scope::kModel).source.revision, "main");
  EXPECT_EQ(Options("REVISION=v1 MODEL_ID=m", Scope::kModel).source.revision, "v1");

  const JobOptions run = Options("PORT=junk API_KEY=k NUM_SHARD=2 MODEL_ID=m", Scope::kEngine);
  EXPECT_THAT(run.server.listen.api_keys, IsEmpty());
  EXPECT_EQ(run.num_ranks, 2);
}

TEST(Ports, TheOneThatIsNotGivenIsAnyFreeOne) {
  for (const auto& [line, http, grpc] : {std::tuple{"m", 8000, 50051},
                                         {"m --port 1", 1, 0},
                                         {"PORT=1 m", 1, 0},
                                         {"m --grpc-port 2", 0, 2},
                                         {"PORT=2 m --grpc-port 2", 0, 2},
                                         {"m -p 1 --grpc-port 2", 1, 2}}) {
    const ListenOptions listen = Options(line).server.listen;
    EXPECT_EQ(std::pair(listen.http_port, listen.grpc_port), std::pair(http, grpc)) << line;
  }
}

TEST(BadLine, IsRefusedInTheUsersTerms) {
  for (const auto& [line, text] : std::map<std::string, std::string>{
           {"", "MODEL is required"},
           {"m n", "\"n\" is a second MODEL"},
           {"m --max-model-length 9", "no flag \"--max-model-length\""},
           {"m --port", "--port needs a value"},
           {"m --api-key --port 1", "--api-key needs a value"},
           {"m --api-key=", "--api-key: the value is empty"},
           {"m --ssl-certfile=", "--ssl-certfile: the value is empty"},
           {"m --ssl-keyfile k", "needs the --ssl-certfile"},
           {"m --supervised", "--supervised is not a flag of this command"},
           {"m -pp 2", "--pipeline-parallel-size: only 1 is supported; split the model"},
           {"m --enable-lora", "--enable-lora: not supported; merge"},
           {"m --hf-overrides.rope_theta 1", "not supported; make the change in config.json"},
           {"m --tool-call-parser pythonic", "pythonic not in {hermes,"},
           {"m --max-logprobs 21", "21 is not from 0 to 20"},
           {"m --speculate many", "--speculate: cannot read \"many\""},
           {R"(m -sc {"method":"ngram","prompt_lookup_min":0})",
            "prompt_lookup_min: 0 is not from 1"},
           {"m --override-generation-config [1]", "is not a JSON object"},
           {"m --sharded false --num-shard 2", "(--num-shard sets --tensor-parallel-size)"},
           {"PORT=http m", "PORT: cannot read \"http\""},
           {"m --port 1 --grpc-port 1", "are both 1"},
           {"LORA_ADAPTERS=a/b m", "LORA_ADAPTERS: not supported"},
           {"MAX_INPUT_TOKENS=9 MAX_TOTAL_TOKENS=9 m", "MAX_INPUT_TOKENS sets"}}) {
    EXPECT_THAT(Read(line), Refused(text)) << line;
  }
  EXPECT_OK(Read("m --no-enable-lora --hf-overrides {} --task generate --ssl-cert-reqs 0"));
}

TEST(BadLine, NeverHasItsKeyQuoted) {
  for (const Words& line : std::vector<Words>{{"m", "--api-key SECRET"},
                                              {"m", "--api-key:SECRET"},
                                              {"m", "VLLM_API_KEY=SECRET"},
                                              {"m --hf_token SECRET"},
                                              {"m", "--port=80 --api-key=SECRET"},
                                              {"m", "--served-model-name=x --api-key SECRET"},
                                              {"m", "--api-key", "k", "-SECRET"},
                                              {"m", "--api-key", "k", "-pSECRET"}}) {
    const absl::Status status = Read(line, {}, Scope::kServer).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << line.back();
    EXPECT_THAT(status.ToString(), Not(HasSubstr("SECRET")));
  }
}

class ConfigFile : public testing::Test {
 protected:
  absl::StatusOr<Launch> ReadWith(absl::string_view yaml, absl::string_view before = "") {
    return Read(absl::StrCat(before, " --config ", folder_.Write("a.yaml", yaml).string()));
  }

  const TempFolder folder_;
};

TEST_F(ConfigFile, StandsBetweenTheCommandLineAndTheVariables) {
  const std::string yaml = R"(---
# A comment.
model: a/b
port: 1

tensor_parallel_size: 2
max-model-len: 2K
enable-prefix-caching: no
quantization: null
served-model-name: [x, "y z"]
default-chat-template-kwargs:
  enable_thinking: False
  level: "1"
  sizes: [1, 0.5, n]
chat-template: |
  {{ messages }}
  end
)";
  for (const std::string& text :
       {yaml, "\xEF\xBB\xBF" + absl::StrReplaceAll(yaml, {{"\n", "\r\n"}}),
        absl::StrReplaceAll(yaml, {{"\n", "\r"}})}) {
    ASSERT_OK_AND_ASSIGN(const Launch launch, ReadWith(text, "PORT=2 MAX_BATCH_SIZE=3 -tp 4"));
    const JobOptions& job = launch.options;
    EXPECT_EQ(job.source.model, "a/b");
    EXPECT_EQ(job.server.listen.http_port, 1);
    EXPECT_EQ(job.num_ranks, 4);
    EXPECT_EQ(job.engine.max_num_seqs, 3);
    EXPECT_EQ(job.engine.max_model_len, 2048);
    EXPECT_FALSE(job.engine.enable_prefix_caching);
    EXPECT_THAT(job.server.model.names, ElementsAre("x", "y z"));
    EXPECT_EQ(job.server.model.template_kwargs,
              R"({"enable_thinking":false,"level":"1","sizes":[1,0.5,"n"]})");
    EXPECT_EQ(job.server.model.chat_template, "{{ messages }}\nend\n");
  }
  EXPECT_EQ(ReadWith(yaml, "c/d")->options.source.model, "c/d");
  EXPECT_OK(ReadWith("# Nothing yet.\n", "m"));
}

TEST_F(ConfigFile, GivesASplitAsAListOrAsText) {
  for (const char* value : {"[3, 1]", "3,1", "\"3, 1\"", "\n- 3\n- 1"}) {
    const std::string yaml = absl::StrCat("tensor-split: ", value);
    EXPECT_THAT(ReadWith(yaml, "m").value().options.engine.tensor_split, ElementsAre(3, 1));
    EXPECT_THAT(ReadWith(yaml, "m -ts 1,2").value().options.engine.tensor_split, ElementsAre(1, 2));
  }
  EXPECT_THAT(ReadWith("tensor-split: [3, null, 1]", "m"), Refused("an empty item"));
}

TEST_F(ConfigFile, AMistakeIsNamedWithItsLine) {
  for (const auto& [yaml, text] : std::map<std::string, std::string>{
           {"seed: 1\nprot: 1", "a.yaml:2: \"prot\" is not a flag"},
           {"seed: 1\nport: high", "a.yaml:2: port: cannot read"},
           {"seed: 1\nport: [1", "not valid YAML"},
           {"port: [1, 2]", "port: the value is a list"},
           {"api-key:", "api-key: the value is empty"},
           {"api-key: []", "api-key: the value is empty"},
           {"host: \"a\\0b\"", "NUL"},
           {"config: a.yaml", "\"config\" is not a flag"},
           {"- port", "one YAML mapping"},
           {"port: 1\n---\napi-key: k", "one YAML mapping"},
           {"hf-overrides: &a [*a]", "at most 1000 parts"},
           {"chat-template: " + std::string(200'000, 'x'), "put a long template in a file"},
           {std::string(2 << 20, '#'), "over 1 MiB"}}) {
    EXPECT_THAT(ReadWith(yaml, "m"), Refused(text));
  }
  EXPECT_THAT(ReadWith("model: m", "--api-key k a/b"), Refused("may be a key or MODEL"));
  EXPECT_THAT(Read("m --config /no/such.yaml"),
              FailsWith(absl::StatusCode::kNotFound, "such.yaml"));
}

TEST_F(ConfigFile, AMistypedKeyIsNotQuoted) {
  for (const char* yaml : {"port: 1\napi-key:SECRET", "api-key:\nSECRET", "{api-key:SECRET}",
                           "port: 1\napi-key SECRET: x"}) {
    const absl::Status status = ReadWith(yaml, "m").status();
    EXPECT_THAT(status, Refused("a.yaml:"));
    EXPECT_THAT(status.ToString(), Not(HasSubstr("SECRET")));
  }
}

// Whatever the line, a worker takes what the launcher forwards and would forward the same, and a
// secret is in nothing that either prints.
TEST(AnyLine, ReachesTheWorkersWholeButForItsSecrets) {
  JobOptions unused;
  const Flags flags = EnforcedFlags(unused);
  const Words values = {"1", "2k", "0.5", "auto", "true", "fp8", "", "a b", "{\"top_k\":1}", "-1"};
  std::mt19937 random(7);
  int num_accepted = 0;
  Words accepted;  // Each line is the last good one and another flag.
  for (int round = 0; round < 300; ++round) {
    if (round % 30 == 0) accepted = {"m"};
    Words line = accepted;
    const Flag& flag = flags[random() % flags.size()];
    line.push_back(flag.names[random() % flag.names.size()]);
    for (int count = random() % 8 == 0 ? 2 : 1; count > 0; --count) {
      line.push_back(flag.secret ? "SECRET" : values[random() % values.size()]);
    }
    SCOPED_TRACE(absl::StrJoin(line, "|"));
    const Variables variables = {{"API_KEY", "SECRET"}, {"MAX_BATCH_SIZE", "9"}};
    const absl::StatusOr<Launch> launch = Read(line, variables, Scope::kServer);
    EXPECT_THAT(launch.status().ToString(), Not(HasSubstr("SECRET")));
    if (!launch.ok()) continue;
    accepted = line;
    ++num_accepted;
    EXPECT_THAT(launch->notes, Not(Contains(HasSubstr("SECRET"))));
    Words forwarded = launch->worker_flags;
    EXPECT_THAT(forwarded, Not(Contains(HasSubstr("SECRET"))));
    forwarded.emplace_back("--supervised=true");
    Words worker_line = forwarded;
    worker_line.emplace_back("m");
    ASSERT_OK_AND_ASSIGN(const Launch worker, Read(worker_line, {{"PORT", "1"}}, Scope::kWorker));
    EXPECT_EQ(worker.worker_flags, forwarded);
  }
  EXPECT_GT(num_accepted, 30);
}

// The flags and variables in the first column of the tables under `heading`, each with its row.
std::map<std::string, std::string> Documented(const char* page, absl::string_view heading) {
  const std::string text = ReadTextFile(std::filesystem::path(DOCS) / page).value();
  std::map<std::string, std::string> rows;
  bool inside = false;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    if (absl::StartsWith(line, "## ")) inside = line.substr(3) == heading;
    if (!inside || !absl::StartsWith(line, "| `")) continue;
    const Words parts = absl::StrSplit(line.substr(0, line.find(" | ")), '`');
    for (size_t i = 1; i < parts.size(); i += 2)
      rows[parts[i]] = absl::StrReplaceAll(line, {{"`", ""}});
  }
  return rows;
}

TEST(Manual, ListsEveryFlagAndVariableAsItIsTreated) {
  using enum Flag::Support;
  std::map<Flag::Support, std::map<std::string, std::string>> documented = {
      {kEnforced, Documented("migrating.md", "Enforced")},
      {kIgnored, Documented("migrating.md", "Ignored")},
      {kRefused, Documented("migrating.md", "Refused")}};
  for (const char* heading : {"Engine flags", "Server flags", "Cluster flags"}) {
    documented[kEnforced].merge(Documented("command-line.md", heading));
  }
  documented[kEnforced].erase("--no-enable-prefix-caching");

  JobOptions unused;
  std::set<std::string> seen;
  for (const Flag& flag : AllFlags(unused)) {
    if (flag.scope == Scope::kWorker) continue;
    Words names = flag.names;
    names.insert(names.end(), flag.variables.begin(), flag.variables.end());
    for (const std::string& name : names) {
      EXPECT_TRUE(seen.insert(name).second) << name << " names two flags";
      const auto row = documented[flag.support].extract(name);
      ASSERT_TRUE(row) << name << " is not in its table";
      if (flag.support == kEnforced) continue;
      const absl::StatusOr<std::string> outcome = flag.set("true");
      const std::string said = outcome.value_or(std::string(outcome.status().message()));
      EXPECT_THAT(absl::AsciiStrToLower(row.mapped()),
                  HasSubstr(absl::AsciiStrToLower(said.substr(said.find("; ") + 2))));
    }
  }
  for (const auto& [support, rows] : documented) EXPECT_THAT(rows, IsEmpty());
}

}  // namespace
}  // namespace lockstep
