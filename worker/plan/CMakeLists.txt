lockstep_library(plan
  SOURCES cpu_workspace.cc cuda_workspace.cc job_plan.cc kv_layout.cc ledger_table.cc
          overhead.cc shard.cc step_plan.cc
  PUBLIC lockstep::base lockstep::checkpoint lockstep::kernels)
