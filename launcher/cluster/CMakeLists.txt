lockstep_library(launch
  SOURCES banners.cc host_check.cc hostfile.cc layout.cc process.cc slurm.cc start_command.cc
  PUBLIC lockstep::cluster lockstep::flags)
target_compile_options(lockstep_launch PRIVATE -O0)  # It runs once, and takes long to optimize.

# The system's own is left to the PATH, where a site's module may replace it.
cmake_path(REPLACE_FILENAME MPIEXEC_EXECUTABLE mpirun OUTPUT_VARIABLE mpirun)
if(mpirun MATCHES "^(/usr)?/bin/")
  set(mpirun "")
endif()
set_source_files_properties(start_command.cc PROPERTIES
  COMPILE_DEFINITIONS MPIRUN_OF_BUILD="${mpirun}")
