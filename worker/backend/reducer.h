#pragma once

#include <span>
#include <string>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

namespace lockstep {

// A back end's all-reduce with no model around it, to be checked and timed.
class Reducer {
 public:
  virtual ~Reducer() = default;

  // What carries the values, such as "NCCL", and how wide each is on the way.
  virtual std::string transport() const = 0;
  virtual int value_bytes() const = 0;

  // Replaces `values` with their sums over the ranks, `num_rounds` times over, and returns how long
  // the rounds took. Collective. After an error the process must exit without destroying this.
  virtual absl::StatusOr<absl::Duration> Sum(std::span<float> values, int num_rounds) = 0;
};

}  // namespace lockstep
