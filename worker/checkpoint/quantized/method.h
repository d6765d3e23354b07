// A method is what a checkpoint's `quant_method` names: a config, and a layout of tensors.
//
// The config predicts each matrix's format, which is enough to plan. Once the files are there, the
// tensors decide which matrices are quantized, and each is checked against its scheme.
#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "worker/checkpoint/config_reader.h"
#include "worker/checkpoint/quantized/module_names.h"
#include "worker/checkpoint/quantized/quantized_matrix.h"

namespace lockstep {

// What a config says of one matrix.
struct Scheme {
  bool applies = true;  // If not, the rest is how to read it should the files differ.
  Quantization quantization;
  bool act_order = false;
  int block_rows = 1;        // That share a scale.
  bool flat_blocks = false;  // A group runs on from the end of a row into the next.
};

// For one thread. Faults of the config go to the status of the ConfigReader that it was made from.
class Method {
 public:
  virtual ~Method() = default;

  virtual Scheme SchemeOf(const Module& module) const = 0;

  // Completes a matrix that has its module, and the quantization of `scheme`.
  virtual absl::Status Open(const Scheme& scheme, QuantizedMatrix& matrix) const = 0;
};

std::unique_ptr<Method> ReadAwq(const ConfigReader& config, DType model_dtype);
std::unique_ptr<Method> ReadBitsAndBytes(const ConfigReader& config, DType model_dtype);
std::unique_ptr<Method> ReadCompressedTensors(const ConfigReader& config, DType model_dtype);
std::unique_ptr<Method> ReadFp8(const ConfigReader& config, DType model_dtype);
std::unique_ptr<Method> ReadGptq(const ConfigReader& config, DType model_dtype);

// For the methods. Each refuses a value by name, with those that work.

// In lower case. An absent key means the first choice.
std::string ReadChoice(const ConfigReader& config, absl::string_view key,
                       std::initializer_list<absl::string_view> choices);

// kInt4 or kInt8.
Codes ReadBits(const ConfigReader& config, absl::string_view key,
               std::initializer_list<int> widths);

// As Quantization counts it: -1 becomes 0.
std::optional<int> ReadGroupSize(const ConfigReader& config, absl::string_view key);

// [rows, columns], into `block_rows` and the group size.
void ReadBlockShape(const ConfigReader& config, absl::string_view key, Scheme& scheme);

}  // namespace lockstep
