#include "worker/backend/cuda/kv_memory.h"

#include <glog/logging.h>

#include "worker/backend/cuda/shared_library.h"
#include "worker/base/sizes.h"
#include "worker/base/status.h"

// Calls the driver, which has had each of these functions since CUDA 10.2, in one version. Unlike
// the runtime's, their errors are not kept for cudaGetLastError.
#define DRIVER(name)                                                                           \
  [] {                                                                                         \
    static auto* const function = CHECK_NOTNULL(FindFunction<decltype(name)>(kDriver, #name)); \
    return function;                                                                           \
  }()

namespace lockstep::cuda {
namespace {

constexpr char kDriver[] = "libcuda.so.1";
constexpr size_t kUnitBytes = 2 << 20;  // JobPlan::KvBytes gives multiples of it.
constexpr char kAdvice[] = "; --kv-cache-policy fixed does without";

absl::Status Check(CUresult result, absl::string_view action) {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* reason = nullptr;
  DRIVER(cuGetErrorString)(result, &reason);
  return {result == CUDA_ERROR_OUT_OF_MEMORY ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          absl::StrCat("CUDA failed to ", action, ": ", reason ? reason : "unknown error")};
}

}  // namespace

absl::StatusOr<std::unique_ptr<KvMemory>> KvMemory::Create(const Ledger& ledger) {
  std::unique_ptr<KvMemory> memory(new KvMemory(ledger.kv_ceiling_bytes));
  const int64_t floor = ledger.kv_floor_bytes;
  if (floor == ledger.kv_ceiling_bytes) {
    ASSIGN_OR_RETURN(memory->fixed_, AllocateOnDevice(floor, "KV cache"));
    memory->sizes_.push_back(floor);
    return memory;
  }
  absl::Status status = memory->Reserve();
  if (status.ok()) {
    status = memory->Grow(floor);
    if (absl::IsResourceExhausted(status)) {
      return DoesNotFit(absl::StrCat(FormatBytes(floor), " of KV cache"));
    }
  }
  if (status.ok()) return memory;
  return absl::FailedPreconditionError(absl::StrCat(status.message(), kAdvice));
}

KvMemory::~KvMemory() {
  if (address_ == 0) return;
  cudaDeviceSynchronize();  // Unlike cudaFree, unmapping does not always wait.
  Shrink(0);
  DRIVER(cuMemAddressFree)(address_, ceiling_bytes_);
}

absl::Status KvMemory::Reserve() {
  constexpr char kAction[] = "reserve virtual memory for the KV cache";
  int ordinal = 0;
  RETURN_IF_ERROR(ToStatus(cudaGetDevice(&ordinal), kAction));
  RETURN_IF_ERROR(Check(DRIVER(cuCtxGetCurrent)(&context_), kAction));
  properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties_.location.id = ordinal;

  CUdevice device = 0;
  int is_supported = 0;
  constexpr auto kSupport = CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
  RETURN_IF_ERROR(Check(DRIVER(cuDeviceGet)(&device, ordinal), kAction));
  RETURN_IF_ERROR(Check(DRIVER(cuDeviceGetAttribute)(&is_supported, kSupport, device), kAction));
  if (!is_supported) {
    return absl::FailedPreconditionError(
        "an elastic KV cache needs virtual memory management, which this GPU lacks");
  }

  size_t granularity = 0;
  constexpr auto kLeast = CU_MEM_ALLOC_GRANULARITY_MINIMUM;
  RETURN_IF_ERROR(
      Check(DRIVER(cuMemGetAllocationGranularity)(&granularity, &properties_, kLeast), kAction));
  if (kUnitBytes % granularity != 0) {
    return absl::FailedPreconditionError(absl::StrCat(
        "an elastic KV cache needs virtual memory in units of ", FormatBytes(kUnitBytes),
        ", but this GPU's are ", FormatBytes(static_cast<int64_t>(granularity))));
  }
  return Check(DRIVER(cuMemAddressReserve)(&address_, ceiling_bytes_, kUnitBytes, 0, 0), kAction);
}

absl::Status KvMemory::Grow(int64_t bytes) {
  CHECK_LE(bytes, ceiling_bytes_);
  const int64_t committed = committed_bytes();
  if (bytes <= committed) return absl::OkStatus();
  CUresult result = DRIVER(cuCtxSetCurrent)(context_);
  if (result == CUDA_SUCCESS) result = Map(address_ + committed, bytes - committed);
  RETURN_IF_ERROR(Check(result, absl::StrCat("grow the KV cache to ", FormatBytes(bytes))));
  sizes_.push_back(bytes);
  return absl::OkStatus();
}

CUresult KvMemory::Map(CUdeviceptr begin, size_t bytes) const {
  CUmemGenericAllocationHandle allocation = 0;
  CUresult result = DRIVER(cuMemCreate)(&allocation, bytes, &properties_, 0);
  if (result != CUDA_SUCCESS) return result;
  result = DRIVER(cuMemMap)(begin, bytes, 0, allocation, 0);
  DRIVER(cuMemRelease)(allocation);  // From here the mapping alone keeps the memory.
  if (result != CUDA_SUCCESS) return result;

  const CUmemAccessDesc access = {properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  result = DRIVER(cuMemSetAccess)(begin, bytes, &access, 1);
  if (result != CUDA_SUCCESS) DRIVER(cuMemUnmap)(begin, bytes);
  return result;
}

void KvMemory::Shrink(int64_t bytes) {
  while (committed_bytes() > bytes) {
    const int64_t begin = sizes_.end()[-2];
    CHECK(!fixed_ && begin >= bytes) << "the KV cache has never had " << bytes << " bytes";
    CUresult result = DRIVER(cuCtxSetCurrent)(context_);
    if (result == CUDA_SUCCESS) {
      result = DRIVER(cuMemUnmap)(address_ + begin, committed_bytes() - begin);
    }
    // Keeping the memory does no harm, and if the GPU is broken the next step will say how.
    if (const absl::Status status = Check(result, "shrink the KV cache"); !status.ok()) {
      LOG(WARNING) << status.message();
      return;
    }
    sizes_.pop_back();
  }
}

}  // namespace lockstep::cuda
