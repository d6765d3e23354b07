#include "tests/support/thread_world.h"

#include <algorithm>
#include <barrier>
#include <thread>
#include <vector>

namespace lockstep {
namespace {

struct MeetingPlace {
  explicit MeetingPlace(int num_ranks) : barrier(num_ranks), offers(num_ranks) {}

  std::barrier<> barrier;
  std::vector<std::span<const std::byte>> offers;
};

class ThreadWorld final : public World {
 public:
  ThreadWorld(MeetingPlace& place, int rank) : place_(place), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(place_.offers.size()); }

  void Broadcast(std::vector<std::byte>& message) override {
    Meet(message, [&] {
      if (rank_ != 0) message.assign(place_.offers[0].begin(), place_.offers[0].end());
    });
  }

  void AllGather(std::span<const std::byte> own, std::byte* all) override {
    Meet(own, [&] {
      for (const auto offer : place_.offers) all = std::ranges::copy(offer, all).out;
    });
  }

 private:
  void Meet(std::span<const std::byte> offer, const std::function<void()>& read) {
    place_.offers[rank_] = offer;
    place_.barrier.arrive_and_wait();
    read();
    place_.barrier.arrive_and_wait();
  }

  MeetingPlace& place_;
  int rank_;
};

}  // namespace

void RunRanks(int num_ranks, const std::function<void(World&)>& body) {
  MeetingPlace place(num_ranks);
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < num_ranks; ++rank) {
    threads.emplace_back([&, rank] {
      ThreadWorld world(place, rank);
      body(world);
    });
  }
}

}  // namespace lockstep
