#include "tests/support/files.h"

#include <cstdlib>
#include <string>

#include <glog/logging.h>

#include "worker/base/file.h"

namespace lockstep {

namespace fs = std::filesystem;

fs::path Fixture(const fs::path& relative) { return FIXTURES / relative; }

TempFolder::TempFolder() {
  std::string name = fs::temp_directory_path() / "lockstep-test-XXXXXX";
  PCHECK(mkdtemp(name.data()) != nullptr);
  path_ = name;
}

TempFolder::~TempFolder() { fs::remove_all(path_); }

fs::path TempFolder::Write(const fs::path& name, absl::string_view contents) const {
  fs::path file = path_ / name;
  fs::create_directories(file.parent_path());
  CHECK_EQ(WriteFileAtomically(file, contents), absl::OkStatus());
  return file;
}

}  // namespace lockstep
