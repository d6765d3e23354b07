// From what the ranks found to what is wrong, and how to put it right. All of it is pure.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "worker/doctor/facts.h"

namespace lockstep {

struct Examination {
  std::string model_folder;       // Empty if there is none to look for.
  std::string model_to_download;  // A hub id, if the cache lacks some of it.
  // What the launcher ran into, each as "problem; way out".
  std::vector<std::string> obstacles;
  std::vector<RankFacts> ranks;  // Those that reported, in order.
};

struct Finding {
  enum class Severity : uint8_t { kError, kWarning };  // An error would stop a job.

  Severity severity;
  std::vector<std::string> hosts;  // Empty if it is about the whole job.
  std::string problem;
  std::string fix;
};

// Errors first. What is the same on several hosts is one finding.
std::vector<Finding> Judge(const Examination& examination);

int CountErrors(std::span<const Finding> findings);

// In the order of their first ranks.
std::vector<std::vector<RankFacts>> GroupByHost(std::span<const RankFacts> ranks);

}  // namespace lockstep
