#pragma once

#include <filesystem>

#include <absl/strings/string_view.h>

namespace lockstep {

// A path under tests/fixtures.
std::filesystem::path Fixture(const std::filesystem::path& relative);

// An empty folder, removed with this object.
class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  const std::filesystem::path& path() const { return path_; }

  // Creates or replaces a file, and returns its path.
  std::filesystem::path Write(const std::filesystem::path& name, absl::string_view contents) const;

 private:
  std::filesystem::path path_;
};

}  // namespace lockstep
