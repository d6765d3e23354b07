# What scripts/gpu-check runs besides the tests. Each program is built for the GPU and for the
# emulator; CTest runs the second kind, so that they keep working.

add_executable(ptx_wrappers_gpu ptx_wrappers.cu)
target_include_directories(ptx_wrappers_gpu PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(ptx_wrappers_gpu PRIVATE --expt-relaxed-constexpr)
target_link_libraries(ptx_wrappers_gpu PRIVATE CUDA::cudart_static)
# A copy, since a file has one language within a folder.
configure_file(ptx_wrappers.cu ptx_wrappers.cc COPYONLY)
add_executable(ptx_wrappers ${CMAKE_CURRENT_BINARY_DIR}/ptx_wrappers.cc)
lockstep_emulate(ptx_wrappers)
add_test(NAME ptx_wrappers COMMAND ptx_wrappers)

add_library(cuda_benchmark_main OBJECT benchmark.cc)
target_link_libraries(cuda_benchmark_main PUBLIC lockstep::base lockstep::cuda_headers absl::str_format)
add_executable(cuda_gpu_benchmark)
target_link_libraries(cuda_gpu_benchmark PRIVATE cuda_benchmark_main lockstep_cuda_backend
  lockstep::cuda_kernels CUDA::cudart_static CUDA::cublasLt NCCL::nccl)
add_executable(cuda_benchmark)
target_link_libraries(cuda_benchmark PRIVATE cuda_benchmark_main lockstep_cuda_backend
  lockstep::emulated_kernels lockstep::emulated_libraries)
add_test(NAME cuda_benchmark COMMAND cuda_benchmark --toy)
set_tests_properties(cuda_benchmark PROPERTIES
  ENVIRONMENT LOCKSTEP_EMULATED_ARCH=89 FAIL_REGULAR_EXPRESSION "\twrong\t")

set(descriptors ${PROJECT_BINARY_DIR}/tests/generate.binpb)
set(api ${PROJECT_SOURCE_DIR}/proto/lockstep/v1/generate.proto)
add_custom_command(OUTPUT ${descriptors} DEPENDS ${api}
  COMMAND ${PROTOC} -I${PROJECT_SOURCE_DIR}/proto --descriptor_set_out=${descriptors} ${api})
add_custom_target(api_descriptors ALL DEPENDS ${descriptors})
