#include "launcher/client/endpoint_file.h"

#include <gtest/gtest.h>

#include "tests/support/files.h"

namespace lockstep {
namespace {

TEST(EndpointFile, IsWithdrawnOnlyByItsOwnJob) {
  const auto survives = [](const std::string& address, const std::optional<std::string>& host) {
    const TempFolder folder;
    const std::filesystem::path file =
        folder.Write("a.json", R"({"grpc": "127.0.0.1:1", "ranks": [{"host": "a"}]})");
    WithdrawEndpointFile(file, address, host);
    return exists(file);
  };
  EXPECT_TRUE(survives("127.0.0.1:2", "a"));
  EXPECT_TRUE(survives("127.0.0.1:1", "b"));
  EXPECT_FALSE(survives("127.0.0.1:1", "a"));
  EXPECT_FALSE(survives("127.0.0.1:1", std::nullopt));
}

}  // namespace
}  // namespace lockstep
