lockstep_library(cpu_backend
  SOURCES cpu/cpu_backend.cc cpu/exchange.cc cpu/kernel_choice.cc cpu/kv_memory.cc cpu/matmul.cc
          cpu/output_head.cc cpu/paged_attention.cc cpu/sampler.cc cpu/weight_store.cc
  PUBLIC lockstep::cluster lockstep::plan)

lockstep_library(device_choice
  SOURCES device_choice.cc seating.cc
  PUBLIC lockstep::cluster
  PRIVATE ${CMAKE_DL_LIBS})

if(LOCKSTEP_HAS_CUDA)
  add_subdirectory(cuda)
endif()
