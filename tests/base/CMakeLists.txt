lockstep_test(base SOURCES file_test.cc LIBRARIES lockstep::base)
