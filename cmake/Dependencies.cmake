find_package(Threads REQUIRED)
find_package(absl REQUIRED)
find_package(Boost 1.74 REQUIRED CONFIG)
find_package(CLI11 REQUIRED)
find_package(CURL REQUIRED)
find_package(glog REQUIRED)
find_package(MPI REQUIRED COMPONENTS C)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(simdjson REQUIRED)
find_package(yaml-cpp REQUIRED)

# Debian has no CMake package of protobuf, and CMake's own module leaves out the parts of Abseil
# that newer versions need.
find_package(PkgConfig REQUIRED)
pkg_check_modules(grpc REQUIRED IMPORTED_TARGET grpc++)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-core)
pkg_check_modules(protobuf REQUIRED IMPORTED_TARGET protobuf)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)

target_compile_definitions(MPI::MPI_C INTERFACE OMPI_SKIP_MPICXX)
if(absl_VERSION VERSION_GREATER_EQUAL 20250814)
  # It deprecates MutexLock(&mutex), which is the only form that Debian 12's has.
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-deprecated-declarations>)
endif()
if(NOT TARGET yaml-cpp::yaml-cpp)  # Its name since 0.8.
  add_library(yaml-cpp::yaml-cpp ALIAS yaml-cpp)
endif()
