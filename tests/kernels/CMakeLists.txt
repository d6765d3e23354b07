lockstep_test(kernels SOURCES attention_test.cc emulated_dot.cc kernels_test.cc
  LIBRARIES lockstep::cpu_backend)
set_source_files_properties(emulated_dot.cc PROPERTIES COMPILE_OPTIONS -O1)
