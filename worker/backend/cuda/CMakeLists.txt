lockstep_library(cuda_probes
  SOURCES probe_attention.cc probe_matmul.cc probe_sampler.cc
  PUBLIC lockstep::base lockstep::cuda_headers lockstep::cuda_layout)

# It names no NVIDIA library, so that the tests can link the same objects to stand-ins.
add_library(lockstep_cuda_backend OBJECT
  blas.cc blas_checks.cc cuda_backend.cc event_stopwatch.cc fp8_matmul.cc kernel_choice.cc
  kv_memory.cc module.cc multiplier.cc nccl_comm.cc nccl_reducer.cc nvml.cc operations.cc
  page_copies.cc process_meter.cc runtime.cc step_inputs.cc tile_timing.cc weight_store.cc)
target_link_libraries(lockstep_cuda_backend
  PUBLIC lockstep::cluster lockstep::cuda_probes ${CMAKE_DL_LIBS})

# lockstep_cuda_module(TARGET FOLDER LIBRARY...) links the back end into FOLDER/liblockstep_cuda.so.
function(lockstep_cuda_module target folder)
  add_library(${target} MODULE)
  target_link_libraries(${target}
    PRIVATE lockstep_cuda_backend lockstep::cuda_probes ${ARGN})
  target_link_options(${target} PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME lockstep_cuda LIBRARY_OUTPUT_DIRECTORY ${folder})
endfunction()

lockstep_cuda_module(cuda_module ${PROJECT_BINARY_DIR}/lib
  lockstep::cuda_kernels CUDA::cudart_static CUDA::cublasLt NCCL::nccl)
