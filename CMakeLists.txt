cmake_minimum_required(VERSION 3.25)
project(lockstep VERSION 0.1.0 LANGUAGES C CXX
  DESCRIPTION "Tensor-parallel server for large language models")

option(LOCKSTEP_BUILD_TESTS "Build the tests and the benchmarks" OFF)
option(LOCKSTEP_FUZZ "Instrument everything for libFuzzer, as scripts/fuzz does" OFF)
option(LOCKSTEP_WERROR "Treat warnings as errors" OFF)

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)
include(cmake/Targets.cmake)

# From the bottom up: a folder may include only those before it.
add_subdirectory(proto)
add_subdirectory(kernels)
add_subdirectory(worker)
add_subdirectory(launcher)

add_custom_target(product)
add_dependencies(product lockstep)
if(LOCKSTEP_HAS_CUDA)
  add_dependencies(product cuda_module)
endif()
include(cmake/Install.cmake)

if(LOCKSTEP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
