lockstep_library(diagnosis
  SOURCES findings.cc report.cc
  PUBLIC lockstep::doctor_facts
  PRIVATE lockstep::device_choice)
target_compile_options(lockstep_diagnosis PRIVATE -O0)  # It runs once, and takes long to optimize.
