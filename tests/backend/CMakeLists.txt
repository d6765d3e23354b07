lockstep_test(backend SOURCES concurrency_test.cc memory_test.cc sampler_test.cc
  LIBRARIES lockstep::cpu_backend)
