#include "worker/cluster/world.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "worker/base/status.h"
#include "worker/cluster/host.h"

namespace lockstep {
namespace {

class Solo final : public World {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  void Broadcast(std::vector<std::byte>& /*message*/) override {}
  void AllGather(std::span<const std::byte> own, std::byte* all) override {
    std::ranges::copy(own, all);
  }
};

}  // namespace

std::vector<std::string> World::AllGatherText(absl::string_view own) {
  const std::vector<size_t> lengths = AllGatherValue(own.size());
  const size_t longest = std::ranges::max(lengths);
  std::string padded(own);
  padded.resize(longest);
  std::string joined(longest * size(), '\0');
  AllGather(std::as_bytes(std::span(padded)), reinterpret_cast<std::byte*>(joined.data()));

  std::vector<std::string> all;
  for (int i = 0; i < size(); ++i) all.push_back(joined.substr(i * longest, lengths[i]));
  return all;
}

absl::Status World::Agree(const absl::Status& own) {
  const std::vector<absl::StatusCode> codes = AllGatherValue(own.code());
  const auto failed = std::ranges::find_if(
      codes, [](absl::StatusCode code) { return code != absl::StatusCode::kOk; });
  if (failed == codes.end()) return absl::OkStatus();
  const auto culprit = failed - codes.begin();
  const absl::Status first(*failed, AllGatherText(own.message())[culprit]);
  const std::vector<std::string> hosts = AllGatherText(HostName());
  if (std::ranges::count(hosts, hosts[0]) < size()) {
    return WithContext(absl::StrCat("rank ", culprit, " on ", hosts[culprit]), first);
  }
  return culprit == 0 ? first : WithContext(absl::StrCat("rank ", culprit), first);
}

void World::Abandon(const absl::Status& failure) const {
  if (Lifeline* others = lifeline()) others->Abandon(failure);
  std::cerr << absl::StrCat("lockstep-worker: rank ", rank(), ": ", failure.message(), "\n");
  std::_Exit(1);
}

std::unique_ptr<World> SoloWorld() { return std::make_unique<Solo>(); }

}  // namespace lockstep
