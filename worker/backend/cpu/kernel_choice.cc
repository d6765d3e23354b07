#include "worker/backend/cpu/kernel_choice.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <string>
#include <vector>

#include <absl/strings/str_join.h>
#include <glog/logging.h>

#include "kernels/cpu/probe.h"
#include "worker/base/status.h"

namespace lockstep {

bool AgreesWithPortable(const CpuKernels& kernels) {
  // Far above the effect of another order of summation, far below that of a wrong element.
  constexpr float kTolerance = 1e-4F;
  return std::ranges::equal(ProbeKernels(kernels), ProbeKernels(*SupportedCpuKernels().back()),
                            [](float fast, float portable) {
                              return std::abs(fast - portable) <=
                                     kTolerance * (1 + std::abs(portable));
                            });
}

absl::StatusOr<const CpuKernels*> ChooseCpuKernels(Precision precision) {
  const char* variable = std::getenv("LOCKSTEP_CPU_KERNELS");
  const absl::string_view wanted = absl::NullSafeStringView(variable);
  std::vector<std::string> others;
  for (const CpuKernels* kernels : SupportedCpuKernels()) {
    if (kernels->rounds_inputs && precision == Precision::kFloat32) continue;
    if (!wanted.empty() && wanted != kernels->name) {
      others.emplace_back(kernels->name);
      continue;
    }
    if (AgreesWithPortable(*kernels)) return kernels;
    LOG(ERROR) << "the " << kernels->name << " kernels give wrong results on this CPU, so slower "
               << "ones are used; please report this";
  }
  return InvalidArgument("LOCKSTEP_CPU_KERNELS is ", wanted, ", but this CPU and --dtype allow ",
                         absl::StrJoin(others, ", "));
}

absl::Status CheckSameKernels(const CpuKernels& kernels, World& world) {
  const std::vector<std::string> names = world.AllGatherText(kernels.name);
  const auto other =
      std::ranges::find_if(names, [&](const auto& name) { return name != names[0]; });
  if (other == names.end()) return absl::OkStatus();
  return InvalidArgument("--deterministic needs the same kernels on every rank, but rank 0 has ",
                         names[0], " and rank ", other - names.begin(), " has ", *other,
                         "; set LOCKSTEP_CPU_KERNELS to those of the oldest CPU");
}

}  // namespace lockstep
