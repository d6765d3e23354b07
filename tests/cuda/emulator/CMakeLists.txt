find_package(Boost 1.74 REQUIRED CONFIG COMPONENTS context)

lockstep_library(fragments SOURCES fragments.cc)
target_compile_options(lockstep_fragments PRIVATE -O3)

# In place of the CUDA runtime. It tells ASan of its memory and stacks if the program has ASan.
lockstep_library(emulator
  SOURCES
    gpu.cc machine.cc memory.cc multiprocessor.cc simt.cc
    runtime_device.cc runtime_memory.cc runtime_streams.cc
  PUBLIC lockstep::cuda_headers
  PRIVATE lockstep::fragments absl::strings Boost::context)
target_compile_options(lockstep_emulator PRIVATE -O2)

# In place of cuBLASLt and NCCL.
lockstep_library(emulated_libraries
  SOURCES cublaslt.cc cublaslt_gemm.cc nccl.cc nccl_fabric.cc
  PUBLIC lockstep::emulator
  PRIVATE absl::strings Threads::Threads)
lockstep_test(emulated_libraries
  SOURCES cublaslt_test.cc nccl_test.cc
  LIBRARIES lockstep::emulated_libraries)
