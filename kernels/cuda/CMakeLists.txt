lockstep_library(cuda_kernels
  SOURCES
    attention.cu
    attention_decode.cu
    attention_prefill.cu
    columns.cu
    fp8.cu
    matmul.cu
    quantized.cu
    rows.cu
    sampler.cu
    skinny.cu
    step.cu
  PUBLIC lockstep::cuda_headers lockstep::cuda_layout)
# With -Werror, a kernel that spills registers or needs a stack fails the build.
target_compile_options(lockstep_cuda_kernels PRIVATE
  --expt-relaxed-constexpr --ptxas-options=--warn-on-spills,--warn-on-local-memory-usage)
# Without denormals, each exponential of the softmax is one instruction instead of four.
set_source_files_properties(attention.cu attention_decode.cu attention_prefill.cu
  PROPERTIES COMPILE_OPTIONS --ftz=true)

# The host's side of the layout, apart from the kernels, which the tests compile a second time.
lockstep_library(cuda_layout SOURCES quantized_layout.cc)
target_compile_options(lockstep_cuda_layout PRIVATE -O3)
