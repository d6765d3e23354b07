lockstep_library(base
  SOURCES address.cc arena.cc console.cc file.cc heap.cc huge_pages.cc json.cc logging.cc random.cc
          sizes.cc table.cc thread_pool.cc
  PUBLIC absl::flat_hash_map absl::flat_hash_set absl::status absl::statusor absl::str_format
         absl::strings absl::synchronization absl::time nlohmann_json::nlohmann_json
         glog::glog Threads::Threads)

lockstep_library(grpc_logs SOURCES grpc_logs.cc PRIVATE PkgConfig::grpc PkgConfig::protobuf)

# Apart, so that a new commit relinks only the programs that name it.
set(version_source ${PROJECT_BINARY_DIR}/generated/version.cc)
add_custom_target(write_version
  COMMAND ${CMAKE_COMMAND} -DRELEASE=${PROJECT_VERSION} -DOUTPUT=${version_source}
          -P ${PROJECT_SOURCE_DIR}/cmake/WriteVersion.cmake
  BYPRODUCTS ${version_source}
  COMMENT "Reading the commit")
lockstep_library(version SOURCES ${version_source})
