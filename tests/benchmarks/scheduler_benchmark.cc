// What rank 0 spends on a step besides running it: KvSizer::Update, Plan, Serialize and Commit, at
// pipeline depth two, with up to 256 requests running and a long queue behind them.
//
//   scheduler_benchmark [Google Benchmark's flags] FOLDER
//
// FOLDER has the models' configs, as tests/fixtures/configs does. Read the column "Time": it is
// this thread's CPU time in those four calls, and leaves out making up the requests.

#include <algorithm>
#include <ctime>
#include <deque>
#include <iostream>
#include <random>

#include <absl/time/time.h>
#include <benchmark/benchmark.h>
#include <glog/logging.h>

#include "worker/scheduler/kv_sizer.h"
#include "worker/scheduler/scheduler.h"

namespace lockstep {
namespace {

constexpr StepLimits kLimits = {
    .max_model_len = 1 << 16, .max_num_seqs = 256, .max_num_tokens = 2048};
constexpr int kWarmUpSteps = 3000;

std::filesystem::path configs_folder;

// Each prompt is a prefix that all share, then 50 or more tokens of its own. Answers have 50 or
// more.
struct Workload {
  int num_waiting;
  int prefix_length;
  int most_own_tokens;
  int longest_answer;
  int num_requests_held;  // At the ceiling, beside the prefix, if each had 2,000 tokens.
  bool must_preempt = false;
};

constexpr Workload kRoomy = {10'000, 512, 1500, 1000, 500};
constexpr Workload kFull = {10'000, 512, 200, 4000, 190, true};
constexpr Workload kFullWithADocument = {500, 32'768, 1500, 4000, 245};

absl::Duration CpuTime() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return absl::DurationFromTimespec(time);
}

KvPool PoolFor(const KvLayout& layout, const Workload& workload) {
  return {.floor_pages = layout.PagesFor(8192),
          .ceiling_pages = layout.PagesAt({0, workload.prefix_length}) +
                           workload.num_requests_held * layout.PagesAt({2000, 2001}),
          .rung_pages = layout.PagesFor(512)};
}

class Server {
 public:
  Server(const KvLayout& layout, const Workload& workload)
      : workload_(workload),
        scheduler_(kLimits, layout, PoolFor(layout, workload), /*caches_prefixes=*/true),
        sizer_(PoolFor(layout, workload), absl::Seconds(10)) {}

  // Returns the time that the step took.
  absl::Duration Step() {
    while (std::ssize(scheduler_.waiting()) < workload_.num_waiting) Arrive();
    now_ += absl::Milliseconds(20);
    updates_.clear();

    const absl::Duration start = CpuTime();
    if (const auto order = sizer_.Update(scheduler_, now_)) sizer_.Report({*order, true}, now_);
    const bool planned = scheduler_.Plan(plan_, updates_);
    if (planned) {
      plan_.Serialize(message_);
      num_results_.push_back(plan_.readouts.size());
    }
    if (num_results_.size() > (planned ? 1 : 0)) {
      scheduler_.Commit(std::span(results_).first(num_results_.front()), updates_);
      num_results_.pop_front();
    }
    return CpuTime() - start;
  }

  EngineLoad load() const { return scheduler_.load(); }

 private:
  void Arrive() {
    const auto draw = [&](int low, int high) {
      return std::uniform_int_distribution(low, high)(random_);
    };
    std::vector<TokenId> prompt(workload_.prefix_length + draw(50, workload_.most_own_tokens));
    std::fill(prompt.begin() + workload_.prefix_length, prompt.end(), ++last_id_);
    scheduler_.Add(last_id_,
                   {.prompt = std::move(prompt), .max_tokens = draw(50, workload_.longest_answer)});
  }

  const Workload workload_;
  const std::vector<ReadoutResult> results_ =
      std::vector<ReadoutResult>(kLimits.max_num_seqs, {.finite = true});
  Scheduler scheduler_;
  KvSizer sizer_;
  std::mt19937 random_;
  absl::Time now_;
  int last_id_ = 0;
  StepPlan plan_;
  std::vector<std::byte> message_;
  std::deque<size_t> num_results_;  // Of each step in flight.
  std::vector<RequestUpdate> updates_;
};

void Step(benchmark::State& state, const char* model, const Workload& workload) {
  const ModelConfig config = ReadModelConfig(configs_folder / model).value();
  Server server({config.layers, config.window, kLimits}, workload);
  for (int step = 0; step < kWarmUpSteps; ++step) server.Step();
  const EngineLoad before = server.load();
  CHECK_GT(before.num_cached_tokens, 0);
  CHECK(before.num_preemptions > 0 || !workload.must_preempt);

  std::vector<absl::Duration> times;
  for (auto _ : state) {
    state.SetIterationTime(absl::ToDoubleSeconds(times.emplace_back(server.Step())));
  }
  std::ranges::sort(times);
  const EngineLoad after = server.load();
  state.counters["p99_us"] = absl::ToDoubleMicroseconds(times[times.size() * 99 / 100]);
  state.counters["streams"] = {
      static_cast<double>(after.num_generated_tokens - before.num_generated_tokens),
      benchmark::Counter::kAvgIterations};
  state.counters["preemptions"] = {
      static_cast<double>(after.num_preemptions - before.num_preemptions),
      benchmark::Counter::kAvgIterations};
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (argc != 2) {
    std::cerr << "usage: scheduler_benchmark [--benchmark_filter=REGEX] FOLDER\n";
    return 2;
  }
  lockstep::configs_folder = argv[1];
  for (const char* model : {"llama-3.1-8b", "gemma-3-27b-it"}) {
    for (const auto& [name, workload] :
         {std::pair("/roomy", lockstep::kRoomy), std::pair("/full", lockstep::kFull),
          std::pair("/document", lockstep::kFullWithADocument)}) {
      benchmark::RegisterBenchmark((std::string(model) + name).c_str(), lockstep::Step, model,
                                   workload)
          ->UseManualTime()
          ->Unit(benchmark::kMicrosecond);
    }
  }
  benchmark::RunSpecifiedBenchmarks();
}
