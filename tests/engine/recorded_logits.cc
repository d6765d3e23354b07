#include "tests/engine/recorded_logits.h"

#include <algorithm>
#include <cmath>

#include <glog/logging.h>

#include "kernels/packed_matrix.h"
#include "tests/support/tensors.h"
#include "worker/checkpoint/safetensors.h"

namespace lockstep {

namespace {

std::vector<std::vector<double>> ReadLogprobs(const SafetensorsFile& file, absl::string_view name,
                                              DType dtype) {
  const StoredTensor& tensor = *CHECK_NOTNULL(file.Find(name));
  std::vector<std::byte> logits(tensor.num_bytes);
  CHECK_EQ(file.Read(tensor, 0, logits), absl::OkStatus());
  std::vector rows(tensor.shape[0], std::vector<double>(tensor.shape[1]));
  int64_t index = 0;
  for (std::vector<double>& row : rows) {
    double total = 0;
    for (double& logit : row) {
      logit = ElementToFloat(logits.data(), dtype, index++);
      total += std::exp(logit);
    }
    for (double& logit : row) logit -= std::log(total);
  }
  return rows;
}

}  // namespace

void Errors::Add(double difference) {
  const double error = std::isnan(difference) ? INFINITY : std::abs(difference);
  largest_ = std::max(largest_, error);
  total_ += error;
  ++count_;
}

double Errors::largest() const {
  CHECK_GT(count_, 0);
  return largest_;
}

RecordedLogits::RecordedLogits(const std::filesystem::path& folder) {
  const SafetensorsFile file = SafetensorsFile::Open(folder / "reference.safetensors").value();
  tokens_ = ReadTensor<TokenId>(file, "token_ids").value();
  exact_ = ReadLogprobs(file, "logits", DType::kFloat32);
  in_bfloat16_ = ReadLogprobs(file, "bfloat16_logits", DType::kBFloat16);
}

void RecordedLogits::Compare(int position, const Readout& readout, const ReadoutResult& result) {
  const auto compare = [&](TokenId token, float logprob) {
    const double exact = exact_.at(position).at(token);
    ours_.Add(result.finite ? logprob - exact : NAN);
    theirs_.Add(in_bfloat16_[position][token] - exact);
  };
  compare(readout.target, result.chosen.logprob);
  for (int i = 0; i < readout.num_top; ++i) compare(result.top[i].token, result.top[i].logprob);
}

}  // namespace lockstep
