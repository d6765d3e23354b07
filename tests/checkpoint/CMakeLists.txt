lockstep_test(checkpoint
  SOURCES checkpoint_test.cc config_test.cc quantized_test.cc quantizer_test.cc
  LIBRARIES lockstep::checkpoint OpenSSL::Crypto)

lockstep_test(weight_files
  SOURCES pytorch_test.cc safetensors_test.cc
  LIBRARIES lockstep::weight_files)
