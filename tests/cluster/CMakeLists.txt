lockstep_test(cluster SOURCES cluster_test.cc LIBRARIES lockstep::cluster)
