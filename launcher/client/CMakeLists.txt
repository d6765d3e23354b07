lockstep_library(client
  SOURCES bench.cc client.cc commands.cc conversation.cc formats.cc
  PUBLIC lockstep::plan lockstep::proto
  PRIVATE absl::random_random CLI11::CLI11 PkgConfig::utf8proc)
# Flags are parsed once, and CLI11 is slow to optimize.
set_source_files_properties(commands.cc PROPERTIES COMPILE_OPTIONS -O0)
