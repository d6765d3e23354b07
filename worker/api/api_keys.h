#pragma once

#include <array>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/strings/string_view.h>

namespace lockstep {

// Decides who may call, on any protocol. Any thread may call it.
class ApiKeys {
 public:
  // With no keys, everybody may.
  explicit ApiKeys(const std::vector<std::string>& keys);

  // kUnauthenticated unless the header's value is "Bearer" and one of the keys. The time that it
  // takes says nothing of them, not even their lengths.
  absl::Status Check(absl::string_view authorization) const;

 private:
  using Digest = std::array<unsigned char, 32>;

  static Digest Hash(absl::string_view key);

  std::vector<Digest> digests_;
};

}  // namespace lockstep
