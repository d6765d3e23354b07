# Sets LOCKSTEP_HAS_CUDA, and if so defines NCCL::nccl beside CMake's CUDA:: targets.

option(LOCKSTEP_CUDA "Build the CUDA back end, if nvcc and NCCL are found" ON)

set(LOCKSTEP_HAS_CUDA OFF)
if(NOT LOCKSTEP_CUDA)
  message(NOTICE "LOCKSTEP_CUDA is off: building for the CPU alone")
  return()
endif()

# Distributions ship an nvcc that is too old, and it must not hide a newer one or stop the build.
function(lockstep_nvcc_is_recent result nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9.]+)" OR CMAKE_MATCH_1 VERSION_LESS 12.4)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

find_program(CMAKE_CUDA_COMPILER nvcc
  HINTS $ENV{CUDA_HOME}/bin PATHS /usr/local/cuda/bin VALIDATOR lockstep_nvcc_is_recent)
if(NOT CMAKE_CUDA_COMPILER)
  message(NOTICE "No nvcc of version 12.4 or newer was found: building for the CPU alone. For GPUs, "
                 "set CUDA_HOME, or run LOCKSTEP_TOOLCHAIN=conda scripts/build")
  return()
endif()

# A100; A40; L4 and L40S; H100, whose PTX also serves newer cards.
set(CMAKE_CUDA_ARCHITECTURES "80-real;86-real;89-real;90" CACHE STRING "The GPUs to compile for")
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # Each program names the runtime that it wants.
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
enable_language(CUDA)
# CMake knows this flag only from 3.25.2, and Debian 12 has 3.25.1.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
find_package(CUDAToolkit 12.4 REQUIRED)

find_path(NCCL_INCLUDE_DIR nccl.h HINTS $ENV{NCCL_ROOT}/include ${CUDAToolkit_INCLUDE_DIRS})
find_library(NCCL_LIBRARY nccl HINTS $ENV{NCCL_ROOT}/lib ${CUDAToolkit_LIBRARY_DIR})
if(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  message(NOTICE "NCCL was not found (set NCCL_ROOT to its folder): building for the CPU alone")
  return()
endif()
add_library(NCCL::nccl UNKNOWN IMPORTED)
set_target_properties(NCCL::nccl PROPERTIES IMPORTED_LOCATION ${NCCL_LIBRARY})

# NVIDIA's declarations without their libraries, for code that tests link to stand-ins.
add_library(lockstep_cuda_headers INTERFACE)
add_library(lockstep::cuda_headers ALIAS lockstep_cuda_headers)
target_include_directories(lockstep_cuda_headers SYSTEM
  INTERFACE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})

set(LOCKSTEP_HAS_CUDA ON)
