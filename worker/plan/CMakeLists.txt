lockstep_library(plan
  SOURCES job_plan.cc kv_layout.cc shard.cc step_plan.cc workspace.cc
  PUBLIC lockstep::base lockstep::checkpoint lockstep::kernels)
