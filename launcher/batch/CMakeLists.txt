lockstep_library(batch
  SOURCES dispatcher.cc line_reader.cc poster.cc progress.cc request_file.cc result_file.cc
  PUBLIC absl::function_ref lockstep::base
  PRIVATE lockstep::transfers)
