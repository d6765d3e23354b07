lockstep_library(cuda_kernels
  SOURCES
    matmul.cu

    rows.cu
    sampler.cu

    step.cu
  PUBLIC lockstep::cuda_headers)
# With -Werror, a kernel that spills registers or needs a stack fails the build.
target_compile_options(lockstep_cuda_kernels PRIVATE
  --expt-relaxed-constexpr --ptxas-options=--warn-on-spills,--warn-on-local-memory-usage)
