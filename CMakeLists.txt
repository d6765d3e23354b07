cmake_minimum_required(VERSION 3.25)
project(lockstep VERSION 0.1.0 LANGUAGES C CXX)

option(LOCKSTEP_BUILD_TESTS "Build the tests and the benchmarks" ON)
option(LOCKSTEP_WERROR "Treat warnings as errors" OFF)

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

# From the bottom up: a folder may include only those before it.
set(LOCKSTEP_FOLDERS
    proto
    kernels
    worker/base
    worker/checkpoint
    worker/checkpoint/hub
    worker/text
    worker/text/jinja
    worker/plan
    worker/cluster
    worker/scheduler
    worker/backend
    worker/model
    worker/engine
    worker/api
    worker
    launcher/client
    launcher)
foreach(folder IN LISTS LOCKSTEP_FOLDERS)
  if(EXISTS ${PROJECT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()

if(LOCKSTEP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
