lockstep_library(weight_files
  SOURCES binary_file.cc safetensors.cc shard_index.cc tensor_file.cc weight_files.cc
          pytorch/pickle.cc pytorch/pytorch_file.cc pytorch/state_dict.cc pytorch/zip.cc
  PUBLIC lockstep::base
  PRIVATE simdjson::simdjson)

lockstep_library(checkpoint
  SOURCES checkpoint.cc config_reader.cc dummy_checkpoint.cc family.cc generation_config.cc
          model_config.cc model_tensors.cc quantizer.cc rope.cc weight_finder.cc quantized/awq.cc
          quantized/bitsandbytes.cc quantized/compressed_tensors.cc quantized/fp8.cc
          quantized/gptq.cc quantized/grids.cc quantized/method.cc quantized/module_names.cc
          quantized/quantization_config.cc quantized/quantized_matrix.cc
  PUBLIC lockstep::base lockstep::kernels lockstep::weight_files
  PRIVATE PkgConfig::pcre2)
# Their loops visit every weight, and -O2 vectorizes none of them.
set_source_files_properties(quantized/bitsandbytes.cc quantized/grids.cc
  quantized/quantized_matrix.cc weight_files.cc PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=off")
set_source_files_properties(quantizer.cc PROPERTIES
  COMPILE_OPTIONS "-O3;-ffp-contract=off;-fno-trapping-math")
