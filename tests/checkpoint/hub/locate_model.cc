// hub.h as a program, for the tests beside this file. Prints the folder, or one line of error.
#include <cstdio>
#include <map>
#include <string>

#include "worker/base/status.h"
#include "worker/checkpoint/hub/hub.h"

int main(int argc, char** argv) {
  using lockstep::ModelFiles;
  const std::map<std::string, ModelFiles> selections = {{"config", ModelFiles::kConfig},
                                                        {"text", ModelFiles::kAllButWeights},
                                                        {"all", ModelFiles::kAll}};
  const std::string action = argc == 4 ? argv[1] : "";
  if (action != "download" && !selections.contains(action)) {
    std::fputs("usage: locate_model config|text|all|download MODEL REVISION\n", stderr);
    return 2;
  }
  const lockstep::ModelSource source{.model = argv[2], .revision = argv[3]};
  const auto folder = action == "download" ? lockstep::DownloadModel(source)
                                           : lockstep::LocateModel(source, selections.at(action));
  if (folder.ok()) {
    std::puts(folder->c_str());
  } else {
    std::fprintf(stderr, "error: %s\n", std::string(folder.status().message()).c_str());
  }
  return lockstep::ExitCode(folder.status());
}
