lockstep_test(plan SOURCES plan_test.cc quantization_test.cc LIBRARIES lockstep::plan)
