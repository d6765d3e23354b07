find_library(GRPC_REFLECTION grpc++_reflection REQUIRED)

lockstep_library(api
  SOURCES generation.cc grpc_messages.cc grpc_server.cc prompt.cc rpc_transport.cc served_model.cc
          transcriber.cc work_pool.cc
  PUBLIC lockstep::base lockstep::chat_template lockstep::checkpoint lockstep::text
  PRIVATE absl::random_random lockstep::proto ${GRPC_REFLECTION})
