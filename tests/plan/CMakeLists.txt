lockstep_test(plan
  SOURCES gpu_cards_test.cc job_plan_test.cc ledger_table_test.cc quantization_test.cc shard_test.cc
          step_plan_test.cc suggestions_test.cc unlike_gpus_test.cc
  LIBRARIES lockstep::plan)
