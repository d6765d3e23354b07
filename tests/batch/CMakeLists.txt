lockstep_test(batch SOURCES batch_test.cc LIBRARIES lockstep::batch)
