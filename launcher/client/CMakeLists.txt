lockstep_library(client
  SOURCES bench/bench.cc bench/completion_stream.cc bench/grpc_target.cc bench/http_target.cc
          bench/report.cc bench/workload.cc client.cc commands.cc conversation.cc endpoint_file.cc
          ledger_json.cc server_access.cc status_report.cc
  PUBLIC lockstep::plan lockstep::proto
  PRIVATE CLI11::CLI11 lockstep::grpc_logs lockstep::transfers)
# Flags are parsed once, and CLI11 is slow to optimize.
set_source_files_properties(commands.cc PROPERTIES COMPILE_OPTIONS -O0)
