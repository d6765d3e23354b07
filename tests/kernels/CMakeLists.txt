lockstep_test(kernels
  SOURCES attention_test.cc kernels_to_test.cc matmul_test.cc rows_test.cc types_test.cc
  LIBRARIES lockstep::cpu_backend)
set_source_files_properties(kernels_to_test.cc PROPERTIES COMPILE_OPTIONS "-O1;-ffp-contract=off")
