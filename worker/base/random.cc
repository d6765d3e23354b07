#include "worker/base/random.h"

#include <sys/random.h>
#include <unistd.h>

#include <absl/strings/escaping.h>
#include <glog/logging.h>

namespace lockstep {

std::string RandomHex(size_t num_bytes) {
  std::string bytes(num_bytes, '\0');
  PCHECK(getentropy(bytes.data(), bytes.size()) == 0);
  return absl::BytesToHexString(bytes);
}

}  // namespace lockstep
