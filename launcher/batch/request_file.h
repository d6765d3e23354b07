#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/status/statusor.h>

#include "launcher/batch/line_reader.h"
#include "launcher/batch/request.h"
#include "worker/base/file.h"

namespace lockstep::batch {

// The input of a batch, and which of its lines have a result. Only the ids stay in memory: the
// lines are read again as they are needed. For one thread at a time.
class RequestFile {
 public:
  enum class State : uint8_t { kBlank, kToSend, kToRefuse, kDone };

  struct Options {
    std::vector<std::string> model_names;  // A line that asks for another gets a warning.
    // A request without a seed gets one made of this and its custom_id. The server would draw them
    // in order of arrival, and a resumed run would then repeat those of the first.
    std::optional<uint64_t> seed;
  };

  // Reads all of the file, and refuses one that repeats an id or is not JSON Lines at all.
  static absl::StatusOr<RequestFile> Open(const std::filesystem::path& path, Options options);

  // Starts a pass over the lines in that state.
  void Rewind(State wanted);
  absl::StatusOr<std::optional<Request>> Next();

  // False if no line has that key.
  bool MarkDone(const std::string& key, bool succeeded);

  const Tally& tally() const { return tally_; }

 private:
  RequestFile(UniqueFd file, const std::filesystem::path& path, Options options);

  absl::Status Index();

  UniqueFd file_;
  std::filesystem::path path_;
  Options options_;

  absl::flat_hash_map<std::string, int64_t> lines_by_key_;
  std::vector<State> states_;  // By line number.
  Tally tally_;

  LineReader reader_;
  State wanted_ = State::kToSend;
  int64_t num_ahead_ = 0;  // Lines that this pass has yet to give.
};

}  // namespace lockstep::batch
