lockstep_test(base SOURCES base_test.cc LIBRARIES lockstep::base)
