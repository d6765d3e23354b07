lockstep_test(launcher SOURCES cluster_test.cc LIBRARIES lockstep::launch)
target_compile_definitions(launcher_test PRIVATE HOSTFILES="${PROJECT_SOURCE_DIR}/hostfiles")
