# Apart, for the launcher.
lockstep_library(doctor_facts SOURCES facts.cc PUBLIC lockstep::base)
target_compile_options(lockstep_doctor_facts PRIVATE -O0)  # It runs once, and takes long to optimize.

lockstep_library(examine
  SOURCES all_reduce.cc examine.cc
  PUBLIC lockstep::doctor_facts lockstep::device_choice
  PRIVATE lockstep::checkpoint lockstep::cpu_backend lockstep::version MPI::MPI_C)
