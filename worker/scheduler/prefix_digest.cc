#include "worker/scheduler/prefix_digest.h"

#include <algorithm>
#include <array>

#include <glog/logging.h>
#include <openssl/evp.h>

#include "kernels/kv_block.h"

namespace lockstep {

void ExtendDigests(std::span<const TokenId> tokens, std::vector<PrefixDigest>& digests) {
  // Looking the algorithm up costs more than hashing a block.
  static const EVP_MD* const kSha256 = CHECK_NOTNULL(EVP_MD_fetch(nullptr, "SHA256", nullptr));
  while (digests.size() < tokens.size() / kBlockTokens) {
    struct {
      PrefixDigest before;
      std::array<TokenId, kBlockTokens> tokens;
    } block = {digests.empty() ? PrefixDigest{} : digests.back()};
    std::copy_n(&tokens[digests.size() * kBlockTokens], kBlockTokens, block.tokens.begin());

    std::array<PrefixDigest, 2> halves;
    CHECK(EVP_Digest(&block, sizeof(block), reinterpret_cast<unsigned char*>(&halves), nullptr,
                     kSha256, nullptr));
    digests.push_back(halves[0]);
  }
}

}  // namespace lockstep
