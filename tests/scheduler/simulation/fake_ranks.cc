#include "tests/scheduler/simulation/fake_ranks.h"

#include <algorithm>

#include <glog/logging.h>

namespace lockstep::simulation {

FakeRanks::FakeRanks(const Scenario& scenario, Dice& dice)
    : scenario_(scenario),
      dice_(dice),
      model_(scenario),
      memory_(scenario.num_ranks, {scenario.pool.floor_pages}) {}

void FakeRanks::SleepUntil(absl::Time time) {
  while (true) {
    const auto next = std::ranges::min_element(memory_, {}, &Memory::next_change);
    if (next->next_change > time) break;
    now_ = next->next_change;
    Change(static_cast<int>(next - memory_.begin()));
    model_.Map(Survey().num_pages);
  }
  now_ = std::max(now_, time);
}

std::vector<ReadoutResult> FakeRanks::Wait() {
  SleepUntil(now_ + absl::Microseconds(100) + dice_.UpTo(scenario_.longest_step));
  std::vector<ReadoutResult> results = model_.Run(in_flight_.front());
  in_flight_.pop_front();
  return results;
}

void FakeRanks::ResizeKv(int num_pages) {
  CHECK(Survey().done) << "an order came before the last one was carried out";
  CHECK_EQ(num_pages, scenario_.pool.SizeFor(num_pages)) << "that size is not on the ladder";
  target_pages_ = num_pages;
  for (Memory& memory : memory_) memory.next_change = now_ + dice_.UpTo(scenario_.longest_rung);
}

ResizeProgress FakeRanks::Survey() const {
  return {std::ranges::min(memory_, {}, &Memory::num_pages).num_pages,
          NextChange() == absl::InfiniteFuture()};
}

absl::Time FakeRanks::NextChange() const {
  return std::ranges::min(memory_, {}, &Memory::next_change).next_change;
}

int FakeRanks::most_pages() const {
  return std::ranges::max(memory_, {}, &Memory::num_pages).num_pages;
}

void FakeRanks::Change(int rank) {
  Memory& memory = memory_[rank];
  const int next = std::min(scenario_.pool.SizeFor(memory.num_pages + 1), target_pages_);
  const auto is_in_the_way = [&](const Neighbour& other) {
    return other.rank == rank && other.from <= now_ && now_ < other.until && next > other.num_pages;
  };
  const bool fails =
      next > memory.num_pages && std::ranges::any_of(scenario_.neighbours, is_in_the_way);
  if (!fails) memory.num_pages = next;
  memory.next_change = fails || next == target_pages_ ? absl::InfiniteFuture()
                                                      : now_ + dice_.UpTo(scenario_.longest_rung);
}

}  // namespace lockstep::simulation
