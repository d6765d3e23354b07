lockstep_test(api
  SOURCES budgets_test.cc grpc_test.cc request_path_test.cc
  LIBRARIES lockstep::api lockstep::client)
