lockstep_library(flags
  SOURCES command_line.cc config_file.cc enforced.cc flag.cc foreign.cc launch.cc read_launch.cc
          setters.cc speculation.cc version_report.cc words.cc
  PUBLIC lockstep::hub lockstep::plan
  PRIVATE CLI11::CLI11 lockstep::device_choice lockstep::version MPI::MPI_C
          yaml-cpp::yaml-cpp)
target_compile_options(lockstep_flags PRIVATE -O0)  # It runs once, and takes long to optimize.
