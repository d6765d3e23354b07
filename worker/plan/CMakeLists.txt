lockstep_library(plan
  SOURCES cpu_workspace.cc cuda_workspace.cc draft.cc gpu_cards.cc job_plan.cc kv_layout.cc
          ledger_table.cc machine.cc overhead.cc shard.cc step_plan.cc suggestions.cc
  PUBLIC lockstep::base lockstep::checkpoint lockstep::kernels)
