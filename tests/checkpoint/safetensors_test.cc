#include "worker/checkpoint/safetensors.h"

#include <random>
#include <utility>

#include "tests/checkpoint/support.h"
#include "tests/support/files.h"
#include "tests/support/tensors.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

// Keys out of data order, metadata, a scalar, an empty tensor, and data that is not aligned.
constexpr absl::string_view kHeader = R"({
  "floats": {"dtype": "F32", "shape": [1, 2], "data_offsets": [5, 13]},
  "__metadata__": {"format": "pt"},
  "scalar": {"dtype": "I32", "shape": [], "data_offsets": [1, 5]},
  "empty": {"dtype": "F32", "shape": [3, 0], "data_offsets": [1, 1]},
  "nibbles": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}   )";
constexpr absl::string_view kData("\x21\xfe\xff\xff\xff\0\0\x80\x3f\0\0\x20\xc0", 13);

class SafetensorsTest : public testing::Test {
 protected:
  absl::StatusOr<SafetensorsFile> Open(absl::string_view bytes) {
    // Replacing a file makes ext4 flush it, which would be most of these tests' time.
    std::filesystem::remove(folder_.path() / "weights.safetensors");
    return SafetensorsFile::Open(folder_.Write("weights.safetensors", bytes));
  }

  TempFolder folder_;
};

TEST_F(SafetensorsTest, ReadsWhatTheFormatAllows) {
  ASSERT_OK_AND_ASSIGN(const SafetensorsFile file, Open(SafetensorsBytes(kHeader, kData)));
  EXPECT_EQ(file.tensors().size(), 4);
  EXPECT_THAT(file.Find("floats")->shape, ElementsAre(1, 2));
  EXPECT_THAT(ReadTensor<float>(file, "floats").value(), ElementsAre(1, -2.5));
  EXPECT_THAT(ReadTensor<int32_t>(file, "scalar").value(), ElementsAre(-2));
  EXPECT_THAT(ReadTensor<float>(file, "empty").value(), IsEmpty());
}

TEST_F(SafetensorsTest, RefusesBadHeaders) {
  const auto entry = [](absl::string_view name, absl::string_view dtype, absl::string_view shape,
                        absl::string_view offsets) {
    return absl::StrCat("\"", name, R"(": {"dtype": ")", dtype, R"(", "shape": )", shape,
                        R"(, "data_offsets": )", offsets, "}");
  };
  const std::string first = entry("a", "F32", "[1]", "[0, 4]") + ", ";
  const std::pair<std::string, const char*> cases[] = {
      {"oops", "header is not a JSON object"},
      {R"("a": )" + std::string(100'000, '['), "header is not a JSON object"},
      {R"("a": 3)", "\"a\" lacks a valid dtype, shape or data_offsets"},
      {entry("a", "F32", "[-2]", "[0, 8]"), "\"a\" lacks a valid"},
      {entry("a", "F32", "[2.5]", "[0, 8]"), "\"a\" lacks a valid"},
      {entry("a", "F32", "[2]", "[8]"), "\"a\" lacks a valid"},
      {entry("two\\nlines", "F31", "[2]", "[0, 8]"), R"("two\nlines" has the unknown dtype "F31")"},
      {entry("a", "F32", "[3]", "[0, 8]"), "F32 [3], which does not fit its data_offsets [0, 8]"},
      {entry("a", "F32", "[2]", "[8, 0]"), "does not fit"},
      {entry("a", "F4", "[17]", "[0, 8]"), "does not fit"},
      {entry("a", "F32", "[576460752303423490]", "[0, 8]"), "does not fit"},  // 2^64 + 64 bits.
      {entry("a", "U8", "[8]", "[9223372036854775799, 9223372036854775807]"), "does not fit"},
      {first + entry("a", "F32", "[1]", "[4, 8]"), "\"a\" is listed twice"},
      {first + entry("b", "U8", "[5]", "[3, 8]"), "\"b\" overlaps another"},
      {first + entry("b", "U8", "[3]", "[5, 8]"), "\"b\" follows a gap"},
      {first + entry("b", "U8", "[3]", "[4, 7]"), "1 bytes follow the last tensor"},
      {first + entry("b", "U8", "[5]", "[4, 9]"), "bytes, and tensor \"b\" ends at"},
  };
  for (const auto& [entries, message] : cases) {
    const auto file = Open(SafetensorsBytes("{" + entries + "}", "12345678"));
    EXPECT_THAT(file, IsRefusedWith(message));
    EXPECT_THAT(file, IsRefusedWith("weights.safetensors"));
  }
}

TEST_F(SafetensorsTest, RefusesOtherFiles) {
  EXPECT_THAT(Open("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"),
              IsRefusedWith("is a Git LFS pointer"));
  EXPECT_THAT(Open("<!DOCTYPE html><title>Sign in</title>"), IsRefusedWith("over the limit"));
  EXPECT_THAT(SafetensorsFile::Open(folder_.path() / "absent"), IsRefusedWith("cannot read"));
}

TEST_F(SafetensorsTest, NoticesEveryTruncation) {
  const std::string bytes = SafetensorsBytes(kHeader, kData);
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THAT(Open(bytes.substr(0, size)), IsRefusedWith(absl::StrCat("truncated at ", size)));
  }
}

TEST_F(SafetensorsTest, ReportsAFileThatShrinksWhileOpen) {
  ASSERT_OK_AND_ASSIGN(const SafetensorsFile file, Open(SafetensorsBytes(kHeader, kData)));
  std::filesystem::resize_file(file.path(), file.Find("floats")->file_offset + 4);
  EXPECT_THAT(ReadTensor<float>(file, "floats"),
              FailsWith(absl::StatusCode::kDataLoss, "truncated"));
}

std::string Mutate(std::string text, std::mt19937& random) {
  constexpr absl::string_view kPieces[] = {
      "0", "1", "4", "-", ",", " ", "\"", "[", "}", "\\n", "\xff", "1e9", "9223372036854775807"};
  for (int edits = 1 + random() % 3; edits > 0; --edits) {
    const size_t at = random() % text.size();
    const size_t removed = random() % 3;
    text.replace(at, removed, std::string(kPieces[random() % std::size(kPieces)]));
  }
  return text;
}

TEST_F(SafetensorsTest, AMutatedHeaderIsRefusedOrCoversTheData) {
  int num_accepted = 0;
  for (int seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::string bytes = SafetensorsBytes(Mutate(std::string(kHeader), random), kData);
    if (seed % 10 == 0) bytes[random() % 8] ^= 1 << seed / 10 % 8;
    const auto file = Open(bytes);
    if (!file.ok()) {
      ASSERT_THAT(file, IsRefusedWith("weights.safetensors"));
      continue;
    }
    ++num_accepted;
    size_t total_bytes = 0;
    for (const auto& [name, tensor] : file->tensors()) {
      total_bytes += tensor.num_bytes;
      ASSERT_LE(total_bytes, kData.size());
      std::vector<std::byte> contents(tensor.num_bytes);
      ASSERT_OK(file->Read(tensor, 0, contents));
    }
    ASSERT_EQ(total_bytes, kData.size());
  }
  EXPECT_GT(num_accepted, 20);
}

}  // namespace
}  // namespace lockstep
