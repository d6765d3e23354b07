#include "worker/backend/cuda/nvml.h"

#include <array>

#include <absl/strings/escaping.h>

#include "worker/backend/cuda/shared_library.h"

namespace lockstep::cuda {
namespace {

template <typename... Arguments>
bool Call(const char* name, Arguments... arguments) {
  auto* start = FindFunction<int()>(kNvml, "nvmlInit_v2");
  auto* function = FindFunction<int(Arguments...)>(kNvml, name);
  return start && function && start() == kNvmlSuccess && function(arguments...) == kNvmlSuccess;
}

}  // namespace

std::string UuidDigits(const cudaUUID_t& uuid) {
  std::string text = absl::BytesToHexString({uuid.bytes, sizeof(uuid.bytes)});
  for (const int dash : {8, 13, 18, 23}) text.insert(dash, 1, '-');
  return text;
}

void* FindNvmlDevice(const std::string& uuid) {
  void* device = nullptr;
  return Call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &device) ? device : nullptr;
}

std::string DriverRelease() {
  std::array<char, 80> text = {};
  return Call("nvmlSystemGetDriverVersion", text.data(), unsigned{text.size()}) ? text.data() : "";
}

PeerPath FindPeerPath(const std::string& from_uuid, const std::string& to_uuid) {
  // Of nvmlGpuP2PCapsIndex_t and nvmlGpuP2PStatus_t.
  constexpr int kRead = 0;
  constexpr int kNvLink = 2;
  constexpr int kOk = 0;
  void* from = FindNvmlDevice(from_uuid);
  void* to = FindNvmlDevice(to_uuid);
  int status = kOk;
  const auto ask = [&](int what) {
    return Call("nvmlDeviceGetP2PStatus", from, to, what, &status);
  };
  if (!from || !to || !ask(kRead)) return PeerPath::kUnknown;
  if (status != kOk) return PeerPath::kNone;
  return ask(kNvLink) && status == kOk ? PeerPath::kNvLink : PeerPath::kPcie;
}

}  // namespace lockstep::cuda
