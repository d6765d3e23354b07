lockstep_test(api
  SOURCES budgets_test.cc grpc_test.cc request_path_test.cc
  LIBRARIES lockstep::api lockstep::client)

lockstep_test(transport
  SOURCES access_test.cc http_transport_test.cc
  LIBRARIES lockstep::transport OpenSSL::SSL PkgConfig::grpc)
