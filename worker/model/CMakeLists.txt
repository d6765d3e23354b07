lockstep_library(model SOURCES decoder.cc weights.cc PUBLIC lockstep::plan)
