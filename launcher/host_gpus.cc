#include "launcher/host_gpus.h"

#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>

#include <glog/logging.h>

#include "worker/backend/gpu.h"
#include "worker/base/file.h"
#include "worker/cluster/host.h"

namespace lockstep {
namespace {

// Small enough to go through a pipe in one piece.
struct Record {
  std::array<char, 256> name;
  size_t total_bytes;
};

// A function of the driver API, whose header a build for the CPU lacks. 0 is CUDA_SUCCESS.
template <typename... Arguments>
bool Call(void* driver, const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name));
  return function != nullptr && function(arguments...) == 0;
}

void WriteRecords(void* driver, int fd) {
  int count = 0;
  if (!Call(driver, "cuInit", 0U) || !Call(driver, "cuDeviceGetCount", &count) ||
      dlopen(kCudaModule, RTLD_NOW) == nullptr) {
    return;
  }
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    Record record = {};
    int device = 0;
    if (!Call(driver, "cuDeviceGet", &device, ordinal) ||
        !Call(driver, "cuDeviceGetName", record.name.data(),
              static_cast<int>(record.name.size()) - 1, device) ||
        !Call(driver, "cuDeviceTotalMem_v2", &record.total_bytes, device) ||
        !WriteAll(fd, {reinterpret_cast<const char*>(&record), sizeof(record)})) {
      return;
    }
  }
}

}  // namespace

// A child asks, because cuInit leaves threads and open devices behind for good, and this process
// goes on to fork mpirun and to live as long as the job.
std::vector<HostGpu> FindHostGpus() {
  if (const char* visible = std::getenv(kVisibleDevices); visible && *visible == '\0') return {};
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver == nullptr) return {};

  Pipe pipe;
  const pid_t child = fork();
  PCHECK(child >= 0);
  if (child == 0) {
    WriteRecords(driver, pipe.write_end.get());
    _exit(0);
  }
  pipe.write_end = UniqueFd();
  std::vector<HostGpu> gpus;
  Record record;
  while (TEMP_FAILURE_RETRY(read(pipe.read_end.get(), &record, sizeof(record))) == sizeof(record)) {
    gpus.push_back({record.name.data(), static_cast<int64_t>(record.total_bytes)});
  }
  TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
  return gpus;
}

}  // namespace lockstep
