// The fixtures come from scripts/record_pytorch.py.
#include <numeric>
#include <random>
#include <utility>

#include <absl/strings/str_replace.h>

#include "tests/checkpoint/support.h"
#include "tests/support/files.h"
#include "worker/checkpoint/pytorch/pytorch_file.h"
#include "worker/checkpoint/safetensors.h"
#include "worker/checkpoint/weight_files.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using std::string_literals::operator""s;

constexpr char kWeights[] = "pytorch_model.bin";

fs::path Recorded(const fs::path& name) { return Fixture("pytorch") / name; }

std::string RecordedBytes(const fs::path& form) {
  return ReadTextFile(Recorded(form) / kWeights).value();
}

class RecordedFormTest : public testing::TestWithParam<const char*> {};

TEST_P(RecordedFormTest, ReadsAsTheSameTensorsDoFromSafetensors) {
  ASSERT_OK_AND_ASSIGN(const auto files, WeightFiles::Open(Recorded(GetParam())));
  ASSERT_OK_AND_ASSIGN(const auto reference,
                       SafetensorsFile::Open(Recorded("safetensors/model.safetensors")));
  ASSERT_GT(reference.tensors().size(), 30);
  for (const auto& [name, tensor] : reference.tensors()) {
    SCOPED_TRACE(name);
    const WeightFiles::Entry expected = {&reference, &tensor};
    const WeightFiles::Entry* entry = files.Find(name);
    ASSERT_NE(entry, nullptr);
    EXPECT_EQ(entry->tensor->dtype, tensor.dtype);
    ASSERT_EQ(entry->tensor->shape, tensor.shape);
    EXPECT_EQ(entry->ReadAll<char>().value(), expected.ReadAll<char>().value());
    if (tensor.num_bytes < 2) continue;
    EXPECT_EQ(entry->ReadRun<char>(1, tensor.num_bytes - 2).value(),
              expected.ReadRun<char>(1, tensor.num_bytes - 2).value());

    const int width = tensor.num_columns();
    const int height = tensor.num_bytes / tensor.element_bytes() / width;
    std::string slice(tensor.num_bytes, '-');
    std::string expected_slice = slice;
    ASSERT_OK(entry->ReadSlice({1, height}, {width / 2, width}, slice.data()));
    ASSERT_OK(expected.ReadSlice({1, height}, {width / 2, width}, expected_slice.data()));
    EXPECT_EQ(slice, expected_slice);
  }
  EXPECT_EQ(files.Find("extra_state"), nullptr);
}

INSTANTIATE_TEST_SUITE_P(Pytorch, RecordedFormTest,
                         testing::Values("zip", "zip64", "legacy", "protocol4", "shards"));

class PytorchTest : public testing::Test {
 protected:
  absl::StatusOr<PytorchFile> Open(absl::string_view bytes) {
    // Replacing a file makes ext4 flush it, which would be most of these tests' time.
    fs::remove(folder_.path() / kWeights);
    return PytorchFile::Open(folder_.Write(kWeights, bytes));
  }

  // A legacy file with these opcodes for its state dict, and one storage, "0", of four floats.
  absl::StatusOr<PytorchFile> OpenPickle(const std::string& opcodes) {
    return Open("\x80\2\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.M\xe9\3.}." + opcodes +
                ".]" + Text("0") + "a.\4\0\0\0\0\0\0\0"s + std::string(16, 'x'));
  }

  static std::string Text(const std::string& text) {
    return "\x8c"s + static_cast<char>(text.size()) + text;
  }

  static std::string Integer(int64_t value) {
    return "\x8a\x08" + std::string(reinterpret_cast<const char*>(&value), sizeof(value));
  }

  static std::string Tuple(const std::vector<int64_t>& values) {
    std::string opcodes = "(";
    for (const int64_t value : values) opcodes += Integer(value);
    return opcodes + "t";
  }

  // A key and its value.
  static std::string View(int64_t offset, const std::vector<int64_t>& shape,
                          const std::vector<int64_t>& strides, int64_t storage_elements = 4) {
    return Text("w") + "ctorch._utils\n_rebuild_tensor_v2\n((" + Text("storage") +
           "ctorch\nFloatStorage\n" + Text("0") + Text("cpu") + Integer(storage_elements) + "NtQ" +
           Integer(offset) + Tuple(shape) + Tuple(strides) + "\x89}tR";
  }

  TempFolder folder_;
};

TEST_F(PytorchTest, SafetensorsWin) {
  fs::copy(Recorded("safetensors"), folder_.path());
  folder_.Write(kWeights, "never opened");
  EXPECT_OK(WeightFiles::Open(folder_.path()));
}

TEST_F(PytorchTest, ReadsInPlace) {
  ASSERT_OK_AND_ASSIGN(const PytorchFile file, Open(RecordedBytes("zip")));
  EXPECT_EQ(file.Find("head.weight")->file_offset, file.Find("embedding.weight")->file_offset);
  EXPECT_THAT(file.Find("rows")->strides, testing::IsEmpty());
  EXPECT_THAT(file.Find("transposed")->strides, testing::ElementsAre(1, 4));
}

TEST_F(PytorchTest, RefusesWhatIsNotAPlainStateDict) {
  const std::pair<const char*, const char*> cases[] = {
      {"fraction.bin", R"(names "fractions.Fraction", which a state dict does not need)"},
      {"fraction_legacy.bin", R"(names "fractions.Fraction")"},
      {"module.bin", R"(names "torch.nn.modules.linear.Linear")"},
      {"nested.bin", "its tensors are nested"},
      {"negated.bin", R"(tensor "weight" is a negated or conjugated view)"},
      {"tensor.bin", "what it holds is not a dict"},
      {"compressed.bin", "compressed or encrypted"},
  };
  for (const auto& [name, message] : cases) {
    const auto file = PytorchFile::Open(Recorded("refused") / name);
    EXPECT_THAT(file, IsRefusedWith(absl::StrCat(name, " is not a plain state dict")));
    EXPECT_THAT(file, IsRefusedWith(message));
  }
}

TEST_F(PytorchTest, RefusesOtherFiles) {
  EXPECT_THAT(Open("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 250540281\n"),
              IsRefusedWith("is a Git LFS pointer"));
  EXPECT_THAT(Open("<!DOCTYPE html>"), IsRefusedWith("neither a zip nor a pickle"));
  EXPECT_THAT(Open("\x80\2}."), IsRefusedWith("a pickle that torch.save did not write"));
  const auto edited = [&](absl::string_view from, absl::string_view to) {
    return Open(absl::StrReplaceAll(RecordedBytes("zip"), {{from, to}}));
  };
  EXPECT_THAT(edited("little", "middle"), IsRefusedWith(R"(its byte order is "middle")"));
  EXPECT_THAT(edited("data.pkl", "data.txt"), IsRefusedWith(R"(its zip lacks "data.pkl")"));
  EXPECT_THAT(edited("data/0", "data/1"), IsRefusedWith(R"(its zip holds "data/1" twice)"));
  EXPECT_THAT(edited("PK\1\2", "PK\1\3"), IsRefusedWith("its zip directory is damaged"));
  EXPECT_THAT(edited("HalfStorage", "LongStorage"), IsRefusedWith("or of another size"));
}

TEST_F(PytorchTest, RefusesBadPickles) {
  constexpr int64_t kHuge = int64_t{1} << 62;
  const auto dict = [](const std::string& entries) { return "}(" + entries + "u"; };
  const std::string good = View(1, {3}, {1});
  ASSERT_OK(OpenPickle(dict(good)));
  ASSERT_OK(OpenPickle(dict(View(3, {1, 1}, {kHuge, kHuge}))));
  const std::pair<std::string, const char*> cases[] = {
      {"cmath\nsqrt\n", R"(names "math.sqrt")"},
      {Text("two\nlines") + Text("f") + "\x93", R"(names "two\nlines.f")"},
      {"(imath\nsqrt\n", "uses the opcode INST"},
      {"\x82\1", "uses the opcode EXT1"},
      {"\xff", "unknown opcode 0xff"},
      {"N(\x85", "lacks an operand"},
      {"t", "lacks a mark"},
      {"NN", "stops without a single result"},
      {"h\7", "recalls what it never stored"},
      {"}(Nu", "adds items to what cannot take them"},
      {"N)R", "makes a call without a function"},
      {"NNb", "builds what is no dict"},
      {"NQ", "a storage lacks a valid type, key or size"},
      {"}", R"(storage "0" is unused)"},
      {dict(good + good), R"("w" is listed twice)"},
      {dict(good + Text("v") + "ctorch\nIntStorage\n)R"), "is not built as a tensor is"},
      {dict(View(2, {3}, {1})), "reaches past the end of its storage"},
      {dict(View(4, {}, {})), "reaches past the end of its storage"},
      {dict(View(0, {5}, {kHuge})), "reaches past the end of its storage"},
      {dict(View(0, {kHuge, 4}, {0, 1})), "more than the file holds"},
      {dict(View(3, {2}, {-1})), "lacks a valid dtype, offset, shape or strides"},
      {dict(View(0, {2, 2}, {1})), "lacks a valid dtype, offset, shape or strides"},
      {dict(View(0, {2}, {1}, 2)), "has 4 elements, but the pickle says 2"},
      {dict(View(0, {2}, {1}, kHuge)), "a storage lacks a valid type, key or size"},
  };
  for (const auto& [opcodes, message] : cases) {
    EXPECT_THAT(OpenPickle(opcodes), IsRefusedWith(message));
  }
}

TEST_F(PytorchTest, BoundsItsWork) {
  const std::string start = "}" + View(0, {4}, {1}) + "s";
  // Neither depth nor a list that contains itself is followed.
  EXPECT_OK(OpenPickle(start + "NN" + std::string(200'000, '\x85') + "s"));
  EXPECT_OK(OpenPickle(start + "N]q\1h\1as"));
  EXPECT_THAT(OpenPickle(std::string(2'000'000, '(')), IsRefusedWith("limit of 2000000 opcodes"));
  EXPECT_THAT(OpenPickle(start + "(" + std::string(100'000, 'N') + "u"),
              IsRefusedWith("limit of 50000 entries"));
  EXPECT_THAT(OpenPickle("X\1\4\0\0"s + std::string(1025, 'a')),
              IsRefusedWith("limit of 1024 bytes"));
  EXPECT_THAT(OpenPickle("c" + std::string(16 << 20, 'a')),
              IsRefusedWith("limit of 16777216 bytes"));
}

TEST_F(PytorchTest, NoticesTruncation) {
  for (const char* form : {"zip", "legacy"}) {
    const std::string bytes = RecordedBytes(form);
    const fs::path path = folder_.Write(form, bytes);
    for (int size = bytes.size() - 1; size >= 0; size -= size < 30 ? 1 : 7) {
      fs::resize_file(path, size);
      ASSERT_THAT(PytorchFile::Open(path), IsRefusedWith(absl::StrCat("truncated at ", size)));
    }
  }
}

TEST_F(PytorchTest, AMutatedFileIsRefusedOrCanBeRead) {
  const std::string forms[] = {RecordedBytes("zip"), RecordedBytes("zip64"),
                               RecordedBytes("legacy"), RecordedBytes("protocol4")};
  constexpr int kNumSeeds = 2000;
  int num_accepted = 0;
  for (int seed = 0; seed < kNumSeeds; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::string bytes = forms[seed % std::size(forms)];
    for (int edits = 1 + random() % 3; edits > 0; --edits) {
      const char choices[] = {'\0', '\xff', bytes[random() % bytes.size()],
                              static_cast<char>(random())};
      const char byte = choices[random() % std::size(choices)];
      bytes[random() % bytes.size()] = byte;
    }
    const auto file = Open(bytes);
    if (!file.ok()) {
      ASSERT_THAT(file, IsRefusedWith(kWeights));
      continue;
    }
    ++num_accepted;
    for (const auto& [name, tensor] : file->tensors()) {
      ASSERT_LE(tensor.num_bytes, bytes.size());
      std::vector<std::byte> contents(tensor.num_bytes);
      ASSERT_OK(file->Read(tensor, 0, contents));
    }
  }
  EXPECT_GT(num_accepted, kNumSeeds / 10);
  EXPECT_LT(num_accepted, kNumSeeds * 9 / 10);
}

// In a file whose elements count up, each is its own index. These views outgrow one read.
TEST_F(PytorchTest, ASliceOfAnyViewFollowsItsStrides) {
  std::vector<int32_t> counting(1 << 19);
  std::iota(counting.begin(), counting.end(), 0);
  const fs::path path = folder_.Write(
      "counting", {reinterpret_cast<const char*>(counting.data()), counting.size() * 4});
  const TensorFile file(BinaryFile::Open(path).value(), {});
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](int64_t limit) -> int64_t { return random() % limit; };
    const auto stride = [&] { return below(below(2) ? 3 : 1500); };
    const std::vector<int64_t> shape = {1 + below(3), 1 + below(170), 1 + below(170)};
    const std::vector<int64_t> strides = {stride(), stride(), stride()};
    const int64_t first = below(100);
    const int64_t height = shape[0] * shape[1];
    const StoredTensor tensor = {"I32", shape, strides, first * 4, height * shape[2] * 4};
    const Interval rows = {below(height) / 2, height - below(height) / 2};
    const Interval columns = {below(shape[2]) / 2, shape[2] - below(shape[2]) / 2};

    std::vector<int32_t> expected;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t start = first + row / shape[1] * strides[0] + row % shape[1] * strides[1];
      for (int64_t i = columns.begin; i < columns.end; ++i)
        expected.push_back(start + i * strides[2]);
    }
    std::vector<int32_t> slice(expected.size());
    ASSERT_OK(file.ReadSlice(tensor, rows, columns, reinterpret_cast<std::byte*>(slice.data())));
    ASSERT_TRUE(slice == expected);
  }
}

}  // namespace
}  // namespace lockstep
