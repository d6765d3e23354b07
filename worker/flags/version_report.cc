#include "worker/flags/version_report.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <mpi.h>

#include "worker/backend/device_choice.h"
#include "worker/base/version.h"

namespace lockstep {
namespace {

std::string DescribeBackends() {
  const absl::StatusOr<const CudaModule*> cuda = OpenCudaModule();
  if (!cuda.ok()) {
    return absl::StrCat("back ends: cpu\nCUDA: none (", cuda.status().message(), ")\nNCCL: none");
  }
  const CudaVersions versions = (*cuda)->versions();
  return absl::StrCat("back ends: cpu, cuda\nCUDA: ", versions.cuda, "\nNCCL: ", versions.nccl);
}

}  // namespace

// MPI's version is that of its header, since the launcher does not link the library.
std::string VersionReport() {
  return absl::StrFormat("lockstep %s\ncommit: %s\n%s\nMPI: Open MPI %d.%d.%d", Release(), Commit(),
                         DescribeBackends(), OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION,
                         OMPI_RELEASE_VERSION);
}

}  // namespace lockstep
