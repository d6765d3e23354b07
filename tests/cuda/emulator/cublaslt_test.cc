#include <cublasLt.h>

#include <cmath>
#include <limits>
#include <random>
#include <set>
#include <vector>

#include <gtest/gtest.h>

#include "kernels/types.h"
#include "worker/backend/cuda/device_array.h"

namespace lockstep::emulator {
namespace {

using cuda::DeviceArray;

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

struct Matrix {
  cudaDataType type;
  int rows, cols, ld;
  void* data;
};

// One search and one multiplication, with every argument open to change.
struct Call {
  Matrix a, b, d;
  cublasOperation_t op_a = CUBLAS_OP_T;
  cublasOperation_t op_b = CUBLAS_OP_N;
  float alpha = 1;
  float beta = 0;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
  uint64_t promised_workspace_bytes = 0;
  uint32_t promised_alignment_of_b = 256;
  int extra_cols_in_search = 0;
  cudaStream_t stream = nullptr;

  cublasStatus_t Run() const {
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t op;
    cublasLtMatmulPreference_t preference;
    cublasLtCreate(&handle);
    cublasLtMatmulDescCreate(&op, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    cublasLtMatmulDescSetAttribute(op, CUBLASLT_MATMUL_DESC_TRANSA, &op_a, sizeof(op_a));
    cublasLtMatmulDescSetAttribute(op, CUBLASLT_MATMUL_DESC_TRANSB, &op_b, sizeof(op_b));
    cublasLtMatmulPreferenceCreate(&preference);
    cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                         &promised_workspace_bytes, sizeof(uint64_t));
    cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                                         &promised_alignment_of_b, sizeof(uint32_t));
    std::vector<cublasLtMatrixLayout_t> layouts;
    const auto layout = [&](const Matrix& m, int extra_cols = 0) {
      cublasLtMatrixLayoutCreate(&layouts.emplace_back(), m.type, m.rows, m.cols + extra_cols,
                                 m.ld);
      return layouts.back();
    };

    cublasLtMatmulHeuristicResult_t found;
    int num_found = 0;
    const int extra = extra_cols_in_search;
    cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle, op, layout(a), layout(b, extra), layout(d, extra),
                                       layout(d, extra), preference, 1, &found, &num_found);
    if (num_found == 1) {
      status = cublasLtMatmul(handle, op, &alpha, a.data, layout(a), b.data, layout(b), &beta,
                              d.data, layout(d), d.data, layout(d), &found.algo, workspace,
                              workspace_bytes, stream);
    }
    for (cublasLtMatrixLayout_t made : layouts) cublasLtMatrixLayoutDestroy(made);
    cublasLtMatmulPreferenceDestroy(preference);
    cublasLtMatmulDescDestroy(op);
    cublasLtDestroy(handle);
    return status;
  }
};

std::vector<float> RandomFloats(int count) {
  std::mt19937 random(count);
  std::vector<float> values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
  return values;
}

TEST(CublasLt, MatchesDoublesUnderEveryTranspose) {
  constexpr int kM = 37, kN = 5, kK = 29, kLd = 41;
  const std::vector<float> a = RandomFloats(kLd * kM);
  const std::vector<float> b = RandomFloats(kLd * kK);
  const std::vector<float> c = RandomFloats(kLd * kN);
  for (const bool ta : {false, true}) {
    for (const bool tb : {false, true}) {
      const DeviceArray device_a(a), device_b(b), device_d(c);
      const Call call = {.a = {CUDA_R_32F, ta ? kK : kM, ta ? kM : kK, kLd, device_a.data()},
                         .b = {CUDA_R_32F, tb ? kN : kK, tb ? kK : kN, kLd, device_b.data()},
                         .d = {CUDA_R_32F, kM, kN, kLd, device_d.data()},
                         .op_a = ta ? CUBLAS_OP_T : CUBLAS_OP_N,
                         .op_b = tb ? CUBLAS_OP_T : CUBLAS_OP_N,
                         .alpha = 0.5,
                         .beta = 2};
      ASSERT_EQ(call.Run(), CUBLAS_STATUS_SUCCESS);
      const std::vector<float> d = device_d.Read();
      for (int j = 0; j < kN; ++j) {
        for (int i = 0; i < kM; ++i) {
          double expected = 2.0 * c[j * kLd + i];
          double magnitude = std::abs(expected);
          for (int k = 0; k < kK; ++k) {
            const double term =
                0.5 * a[ta ? i * kLd + k : k * kLd + i] * b[tb ? k * kLd + j : j * kLd + k];
            expected += term;
            magnitude += std::abs(term);
          }
          ASSERT_NEAR(d[j * kLd + i], expected, (kK + 2) * 0x1p-24 * magnitude);
        }
        for (int i = kM; i < kLd; ++i) ASSERT_EQ(d[j * kLd + i], c[j * kLd + i]);
      }
    }
  }
}

TEST(CublasLt, SumsBFloat16InFloatAndIgnoresTheOldOutput) {
  // 259 has no bf16 form and rounds to 260. A sum kept in bf16 would stay at 256.
  const uint16_t one = FloatToBFloat16(1);
  const DeviceArray<uint16_t> a({FloatToBFloat16(256), one, one, one});
  const DeviceArray<uint16_t> b({one, one, one, one});
  const DeviceArray wide(std::vector{kNaN});
  const DeviceArray narrow(std::vector{FloatToBFloat16(kNaN)});
  Call call = {.a = {CUDA_R_16BF, 4, 1, 4, a.data()},
               .b = {CUDA_R_16BF, 4, 1, 4, b.data()},
               .d = {CUDA_R_32F, 1, 1, 1, wide.data()}};
  ASSERT_EQ(call.Run(), CUBLAS_STATUS_SUCCESS);
  call.d = {CUDA_R_16BF, 1, 1, 1, narrow.data()};
  ASSERT_EQ(call.Run(), CUBLAS_STATUS_SUCCESS);
  EXPECT_EQ(wide.Read()[0], 259);
  EXPECT_EQ(BFloat16ToFloat(narrow.Read()[0]), 260);
}

class CublasLtCall : public testing::Test {
 protected:
  static constexpr int kM = 16, kN = 8, kK = 64;

  // The first column of D.
  std::vector<float> Multiply() {
    EXPECT_EQ(call_.Run(), CUBLAS_STATUS_SUCCESS);
    std::vector<float> d = d_.Read();
    d.resize(kM);
    return d;
  }

  cublasStatus_t RunChanged(void (*change)(Call&)) const {
    Call call = call_;
    change(call);
    return call.Run();
  }

  const DeviceArray<float> a_{RandomFloats(kK * kM)};
  const DeviceArray<float> b_{RandomFloats(kK * (kN + 1))};
  const DeviceArray<float> d_{std::vector<float>(kM * kN)};
  const DeviceArray<float> workspace_{std::vector<float>(512)};
  Call call_ = {.a = {CUDA_R_32F, kK, kM, kK, a_.data()},
                .b = {CUDA_R_32F, kK, kN, kK, b_.data()},
                .d = {CUDA_R_32F, kM, kN, kM, d_.data()},
                .workspace = workspace_.data(),
                .workspace_bytes = 1024,
                .promised_workspace_bytes = 1024};
};

TEST_F(CublasLtCall, AColumnsBitsDependOnTheShapeAndNothingElse) {
  std::set<std::vector<float>> results;
  for (const int cols : {1, 2, 4, 1, 2, 4}) {
    call_.b.cols = call_.d.cols = cols;
    results.insert(Multiply());
  }
  EXPECT_EQ(results.size(), 3);
}

TEST_F(CublasLtCall, ClobbersTheWorkspaceAndNoMore) {
  Multiply();
  const std::vector<float> workspace = workspace_.Read();
  EXPECT_TRUE(std::isnan(workspace[0]));
  EXPECT_TRUE(std::isnan(workspace[255]));
  EXPECT_EQ(workspace[256], 0);
}

TEST_F(CublasLtCall, ACapturedCallRunsWithItsGraph) {
  cudaGraph_t graph;
  cudaGraphExec_t exec;
  cudaStreamCreateWithFlags(&call_.stream, cudaStreamNonBlocking);
  cudaStreamBeginCapture(call_.stream, cudaStreamCaptureModeThreadLocal);
  ASSERT_EQ(call_.Run(), CUBLAS_STATUS_SUCCESS);
  ASSERT_EQ(cudaStreamEndCapture(call_.stream, &graph), cudaSuccess);
  EXPECT_EQ(d_.Read()[0], 0);
  cudaGraphInstantiateWithFlags(&exec, graph, 0);
  cudaGraphLaunch(exec, call_.stream);
  const float replayed = d_.Read()[0];
  EXPECT_EQ(replayed, Multiply()[0]);
  cudaGraphExecDestroy(exec);
  cudaGraphDestroy(graph);
  cudaStreamDestroy(call_.stream);
}

TEST_F(CublasLtCall, RefusesWhatTheRealLibraryRefuses) {
  constexpr auto kUnsupported = CUBLAS_STATUS_NOT_SUPPORTED;
  constexpr auto kInvalid = CUBLAS_STATUS_INVALID_VALUE;
  EXPECT_EQ(RunChanged([](Call& c) { c.a.type = CUDA_R_16BF; }), kUnsupported);
  EXPECT_EQ(RunChanged([](Call& c) { c.d.type = CUDA_R_16BF; }), kUnsupported);
  EXPECT_EQ(RunChanged([](Call& c) { c.op_a = CUBLAS_OP_N; }), kInvalid);
  EXPECT_EQ(RunChanged([](Call& c) { c.op_b = CUBLAS_OP_T; }), kInvalid);
  EXPECT_EQ(RunChanged([](Call& c) { --c.b.rows; }), kInvalid);
  EXPECT_EQ(RunChanged([](Call& c) { --c.a.ld; }), kInvalid);
  EXPECT_EQ(RunChanged([](Call& c) { --c.workspace_bytes; }), kInvalid);
  EXPECT_EQ(RunChanged([](Call& c) { c.workspace = static_cast<char*>(c.workspace) + 128; }),
            kInvalid);

  cublasLtMatmulPreference_t preference;
  cublasLtMatmulPreferenceCreate(&preference);
  const int too_narrow = 0;
  EXPECT_EQ(
      cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                           &too_narrow, sizeof(too_narrow)),
      kInvalid);
  cublasLtMatmulPreferenceDestroy(preference);
}

TEST_F(CublasLtCall, HoldsAMatrixToThePromisedAlignment) {
  call_.b.data = b_.data() + 4;
  EXPECT_DEATH(call_.Run(), "B is not aligned to the 256 bytes");
  call_.promised_alignment_of_b = 16;
  EXPECT_EQ(call_.Run(), CUBLAS_STATUS_SUCCESS);
}

TEST_F(CublasLtCall, FaultsOnWhatWouldBeUndefined) {
  alignas(256) static float on_host[kK * kN];
  EXPECT_DEATH(RunChanged([](Call& c) { c.b.data = on_host; }), "B are not within device memory");
  EXPECT_DEATH(RunChanged([](Call& c) { ++c.d.ld; }), "D are not within device memory");
  EXPECT_DEATH(RunChanged([](Call& c) { c.d.data = c.a.data; }), "D overlaps A");
  EXPECT_DEATH(RunChanged([](Call& c) { c.workspace = c.b.data; }), "workspace overlaps B");
  EXPECT_DEATH(RunChanged([](Call& c) { c.extra_cols_in_search = 1; }),
               "B 64x9.*another problem.*B 64x8");
}

}  // namespace
}  // namespace lockstep::emulator
