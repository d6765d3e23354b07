lockstep_library(plan
  SOURCES balance.cc cpu_workspace.cc cuda_workspace.cc draft.cc gpu_cards.cc job_checks.cc
          job_plan.cc kv_layout.cc ledger_table.cc machine.cc matrix_cut.cc overhead.cc planner.cc
          quantization_choice.cc shard.cc split.cc step_plan.cc suggestions.cc
  PUBLIC lockstep::base lockstep::checkpoint lockstep::kernels)

string(REGEX REPLACE "^1\\.([0-9]+).*" "\\1" grpc_minor_version ${grpc_VERSION})
set_source_files_properties(overhead.cc PROPERTIES
  COMPILE_DEFINITIONS GRPC_MINOR_VERSION=${grpc_minor_version})
