lockstep_library(test_job SOURCES recorded_logits.cc test_job.cc PUBLIC lockstep::engine lockstep::test_support)
lockstep_test(reference SOURCES reference_test.cc LIBRARIES lockstep::test_job)
lockstep_test(coordinator SOURCES coordinator_test.cc LIBRARIES lockstep::test_job)
