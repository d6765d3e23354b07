lockstep_test(launcher
  SOURCES bench_test.cc cluster_test.cc endpoint_file_test.cc
  LIBRARIES lockstep::client lockstep::launch)
target_compile_definitions(launcher_test PRIVATE HOSTFILES="${PROJECT_SOURCE_DIR}/hostfiles")
