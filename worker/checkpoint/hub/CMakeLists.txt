lockstep_library(hub
  SOURCES cache.cc download.cc environment.cc http.cc hub.cc listing.cc names.cc partial_blob.cc
          progress.cc protocol.cc selection.cc
  PUBLIC lockstep::base
  PRIVATE absl::function_ref CURL::libcurl lockstep::weight_files OpenSSL::Crypto
          simdjson::simdjson)
