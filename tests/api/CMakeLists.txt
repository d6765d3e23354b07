lockstep_test(api
  SOURCES grpc_test.cc request_path_test.cc
  LIBRARIES lockstep::api lockstep::client)
