lockstep_library(checkpoint
  SOURCES checkpoint.cc config_reader.cc dummy_checkpoint.cc family.cc generation_config.cc
          model_config.cc quantizer.cc rope.cc safetensors.cc weight_files.cc
  PUBLIC lockstep::base lockstep::kernels
  PRIVATE simdjson::simdjson)
set_source_files_properties(quantizer.cc PROPERTIES
  COMPILE_OPTIONS "-O3;-fopenmp-simd;-ffp-contract=off;-fno-trapping-math")
