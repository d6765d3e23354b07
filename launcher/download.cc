
#include "launcher/subcommands.h"
#include "worker/base/console.h"
#include "worker/base/status.h"

namespace lockstep {

absl::Status Download(const ModelSource& source) {
  ASSIGN_OR_RETURN(const std::filesystem::path folder, DownloadModel(source));
  return Print(folder.string() + "\n");
}

}  // namespace lockstep
