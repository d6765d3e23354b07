lockstep_library(plan
  SOURCES balance.cc cpu_workspace.cc cuda_workspace.cc draft.cc gpu_cards.cc job_checks.cc
          job_plan.cc kv_layout.cc ledger_table.cc machine.cc matrix_cut.cc overhead.cc planner.cc
          quantization_choice.cc shard.cc split.cc step_plan.cc suggestions.cc
  PUBLIC lockstep::base lockstep::checkpoint lockstep::kernels)
