#pragma once

#include <functional>
#include <span>
#include <vector>

#include "kernels/cpu/kernels.h"
#include "worker/backend/backend.h"
#include "worker/backend/cpu/exchange.h"
#include "worker/backend/cpu/matmul.h"
#include "worker/backend/cpu/rows.h"
#include "worker/base/arena.h"
#include "worker/base/thread_pool.h"
#include "worker/plan/cpu_workspace.h"
#include "worker/plan/job_plan.h"
#include "worker/plan/step_plan.h"

namespace lockstep {

// For measuring accuracy: sees the logits of the readouts that fall to this rank, on any thread.
using LogitsObserver = std::function<void(int row, std::span<const float> logits)>;

// From the last hidden states to tokens. Each rank computes its part of the vocabulary for a tile
// of rows; the rows are then dealt to the ranks, each of which reads its own whole and shares the
// result. So one rank chooses each token, and ranks on unlike CPUs cannot disagree.
class OutputHead {
 public:
  // Takes its tables from `workspace`. The other references must outlive it.
  OutputHead(const JobPlan& job, int rank, const CpuWorkspace& sizes, const CpuKernels& kernels,
             ThreadPool& pool, ParallelMatMul& matmul, Exchange& exchange, Arena& workspace,
             LogitsObserver observer);

  // The token of a sequence at some position: an input, or a sample that waits to become one.
  TokenId& token(RowPlace place) { return History(place.slot)[place.position]; }

  void set_stopwatch(Stopwatch* stopwatch) { stopwatch_ = stopwatch; }

  // Drops the last results, and takes in the tokens of restored sequences.
  void BeginStep(const StepPlan& plan);

  void ReadOut(const StepPlan& plan, std::span<const RowPlace> places, Rows hidden,
               const Linear& head);

  std::span<const ReadoutResult> results() const { return results_; }

 private:
  std::span<TokenId> History(int slot) const;
  void ShareLogits(std::span<const Readout> tile, Rows hidden, const Linear& head);
  void GatherLogits(int row_in_tile, std::span<float> out) const;

  const JobPlan& job_;
  const int rank_;
  const CpuWorkspace& sizes_;
  const int logits_width_;
  const CpuKernels& kernels_;
  ThreadPool& pool_;
  ParallelMatMul& matmul_;
  Exchange& exchange_;
  std::span<TokenId> tokens_;  // [slot][position]
  std::span<float> scratch_;   // [thread][sizes_.sampler]
  std::vector<ReadoutResult> results_;
  LogitsObserver observer_;
  Stopwatch* stopwatch_ = nullptr;
};

}  // namespace lockstep
