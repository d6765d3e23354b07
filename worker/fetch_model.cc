#include "worker/fetch_model.h"

#include "worker/base/status.h"
#include "worker/checkpoint/hub/hub.h"
#include "worker/checkpoint/model_config.h"
#include "worker/plan/job_plan.h"

namespace lockstep {

absl::StatusOr<std::filesystem::path> FetchModel(const JobOptions& options, int num_ranks) {
  ASSIGN_OR_RETURN(const auto folder, LocateModel(options.source, ModelFiles::kConfig));
  ASSIGN_OR_RETURN(const ModelConfig config, ReadModelConfig(folder));
  RETURN_IF_ERROR(CheckJob(config, options.engine, num_ranks));
  const bool dummy = options.engine.load_format == LoadFormat::kDummy;
  return LocateModel(options.source, dummy ? ModelFiles::kAllButWeights : ModelFiles::kAll);
}

}  // namespace lockstep
