lockstep_library(checkpoint
  SOURCES checkpoint.cc config_reader.cc dummy_checkpoint.cc family.cc generation_config.cc
          model_config.cc rope.cc safetensors.cc weight_files.cc
  PUBLIC lockstep::base
  PRIVATE simdjson::simdjson)
