#include "worker/api/api_keys.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>

namespace lockstep {

ApiKeys::ApiKeys(const std::vector<std::string>& keys) {
  for (const std::string& key : keys) digests_.push_back(Hash(key));
}

ApiKeys::Digest ApiKeys::Hash(absl::string_view key) {
  Digest digest;
  SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(), digest.data());
  return digest;
}

absl::Status ApiKeys::Check(absl::string_view authorization) const {
  if (digests_.empty()) return absl::OkStatus();
  constexpr absl::string_view kScheme = "Bearer ";
  const absl::string_view key =
      absl::StartsWithIgnoreCase(authorization, kScheme)
          ? absl::StripAsciiWhitespace(authorization.substr(kScheme.size()))
          : "";
  if (key.empty()) {
    return absl::UnauthenticatedError(
        "the server needs an API key; send it in the header \"Authorization: Bearer KEY\"");
  }
  const Digest offered = Hash(key);
  bool matches = false;
  for (const Digest& digest : digests_) {
    matches |= CRYPTO_memcmp(digest.data(), offered.data(), offered.size()) == 0;
  }
  if (matches) return absl::OkStatus();
  return absl::UnauthenticatedError("the API key is wrong; send one of the server's --api-key");
}

}  // namespace lockstep
