lockstep_library(base
  SOURCES arena.cc file.cc heap.cc huge_pages.cc json.cc logging.cc sizes.cc thread_pool.cc
  PUBLIC absl::flat_hash_map absl::flat_hash_set absl::status absl::statusor absl::str_format
         absl::strings absl::synchronization absl::time nlohmann_json::nlohmann_json
         PkgConfig::glog Threads::Threads)
