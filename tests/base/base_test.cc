#include <nlohmann/json.hpp>

#include "tests/support/files.h"
#include "tests/support/status.h"
#include "worker/base/address.h"
#include "worker/base/file.h"
#include "worker/base/json.h"
#include "worker/base/sizes.h"

namespace lockstep {
namespace {

using enum absl::StatusCode;
namespace fs = std::filesystem;

TEST(File, AtomicWriteReplacesTheFileAndLeavesNoDraft) {
  const TempFolder folder;
  const fs::path path = folder.Write("a", "old");
  ASSERT_OK(WriteFileAtomically(path, "new", 0600));
  EXPECT_EQ(*ReadTextFile(path), "new");
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST(File, ErrorsNameThePath) {
  const TempFolder folder;
  EXPECT_THAT(ReadTextFile(folder.path() / "absent"), FailsWith(kNotFound, "absent"));
  EXPECT_THAT(WriteFileAtomically(folder.path() / "no/file", ""), FailsWith(kNotFound, "no/file"));
}

TEST(Json, ReadsAFileSavedOnWindows) {
  const TempFolder folder;
  ASSERT_OK_AND_ASSIGN(const Json value,
                       ReadJsonObject(folder.Write("a", "\xEF\xBB\xBF{\r\n\"b\": 1\r\n}\r\n\r\n")));
  EXPECT_EQ(ToJsonLine(value), R"({"b":1})");
}

TEST(Json, ErrorsNameTheLine) {
  const TempFolder folder;
  EXPECT_THAT(ReadJsonObject(folder.Write("a", "{\n,")), FailsWith(kInvalidArgument, "line 2"));
  EXPECT_THAT(ReadJsonObject(folder.Write("a", "[]")), FailsWith(kInvalidArgument, "JSON object"));
}

TEST(ClientJson, GivesWhatTheLibrarysOwnParserGives) {
  for (const char* text :
       {"1", "[]", "{}", R"("\u00e9")", "\xEF\xBB\xBF[-1, 2.5, null, true]\r\n",
        R"({"z": {"b": [[], {}], "a": 18446744073709551615}, "y": 1, "z": [2]})"}) {
    EXPECT_EQ(ToJsonLine(ParseClientJson(text, "it").value()), Json::parse(text).dump());
  }
  for (const char* text : {"", "{", "[1] 2", "\"\xff\"", "1e999"}) {
    EXPECT_THAT(ParseClientJson(text, "it"), FailsWith(kInvalidArgument, "it is not valid JSON"));
  }
}

TEST(ClientJson, BoundsDepthAndMemory) {
  const auto nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_OK(ParseClientJson(nested(64), "it"));
  EXPECT_THAT(ParseClientJson(nested(65), "it"), FailsWith(kInvalidArgument, "more than 64 deep"));

  const auto check = [](size_t bytes) {
    return bytes < 1000 ? absl::OkStatus() : absl::ResourceExhaustedError("too much");
  };
  EXPECT_OK(ParseClientJson(nested(2), "it", check));
  EXPECT_THAT(ParseClientJson(nested(20), "it", check), FailsWith(kResourceExhausted, "too much"));
}

TEST(Sizes, TakeUnits) {
  EXPECT_EQ(ParseSize("512MiB"), 512 << 20);
  EXPECT_EQ(ParseSize(" 1.5 gib "), 3 << 29);
  EXPECT_EQ(ParseSize("40GB"), 40'000'000'000);
  EXPECT_EQ(ParseSize("1k"), 1000);
  EXPECT_EQ(ParseSize("1K"), 1024);
  EXPECT_EQ(ParseSize("77"), 77);
  for (const char* text :
       {"", "GB", "-1", "1e3", "1.5", "1.2.3", "4 gigs", "1,5GB", "9999999TiB"}) {
    EXPECT_EQ(ParseSize(text), std::nullopt) << text;
  }
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(3 << 29), "1.5 GiB");
}

TEST(Address, MayBeInBrackets) {
  for (const char* host : {"0.0.0.0", "::", "[::]"}) EXPECT_TRUE(IsWildcard(host)) << host;
  EXPECT_FALSE(IsWildcard("[::1]"));
  for (const char* host : {"localhost", "127.1.2.3", "[::1]"})
    EXPECT_TRUE(IsLoopback(host)) << host;
  EXPECT_FALSE(IsLoopback("127.example.com"));
  EXPECT_EQ(JoinHostPort("::1", 80), "[::1]:80");
  EXPECT_EQ(JoinHostPort("[::1]", 80), "[::1]:80");
  EXPECT_EQ(JoinHostPort("localhost", 80), "localhost:80");
}

}  // namespace
}  // namespace lockstep
