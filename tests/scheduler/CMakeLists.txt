lockstep_test(scheduler SOURCES request_test.cc scheduler_test.cc LIBRARIES lockstep::scheduler)
