lockstep_test(doctor SOURCES doctor_test.cc LIBRARIES lockstep::diagnosis lockstep::examine)
