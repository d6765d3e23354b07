lockstep_library(launch
  SOURCES banners.cc host_check.cc hostfile.cc layout.cc process.cc slurm.cc start_command.cc
  PUBLIC lockstep::cluster lockstep::flags)
target_compile_options(lockstep_launch PRIVATE -O0)  # It runs once, and takes long to optimize.
