lockstep_library(cuda_kernels
  SOURCES
    attention.cu
    matmul.cu

    rows.cu
    sampler.cu

    step.cu
  PUBLIC lockstep::cuda_headers)
# With -Werror, a kernel that spills registers or needs a stack fails the build.
target_compile_options(lockstep_cuda_kernels PRIVATE
  --expt-relaxed-constexpr --ptxas-options=--warn-on-spills,--warn-on-local-memory-usage)
# Without denormals, each exponential of the softmax is one instruction instead of four.
set_source_files_properties(attention.cu PROPERTIES COMPILE_OPTIONS --ftz=true)
