lockstep_test(cluster SOURCES cluster_test.cc LIBRARIES lockstep::cluster)
lockstep_test(devices SOURCES devices_test.cc LIBRARIES lockstep::device_choice)
lockstep_test(liveness SOURCES liveness_test.cc LIBRARIES lockstep::watcher)
