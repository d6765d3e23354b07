lockstep_library(cpu_backend
  SOURCES cpu/cpu_backend.cc cpu/exchange.cc cpu/kernel_choice.cc cpu/matmul.cc cpu/output_head.cc
          cpu/paged_attention.cc cpu/sampler.cc
  PUBLIC lockstep::cluster lockstep::plan)

if(LOCKSTEP_HAS_CUDA)
  add_subdirectory(cuda)
endif()
