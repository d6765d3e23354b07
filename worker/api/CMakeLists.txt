find_library(GRPC_REFLECTION grpc++_reflection REQUIRED)

lockstep_library(transport
  SOURCES api_keys.cc grpc/call.cc grpc/transport.cc http/calls.cc http/connection.cc
          http/router.cc http/socket.cc http/transport.cc http/wire.cc listen_address.cc outbox.cc
          queue_budget.cc task_queue.cc tls.cc upload_gate.cc
  PUBLIC absl::cord lockstep::base
  PRIVATE Boost::headers OpenSSL::SSL lockstep::proto ${GRPC_REFLECTION})

lockstep_library(api
  SOURCES generation.cc grpc/messages.cc grpc_server.cc prompt.cc served_model.cc transcriber.cc
          work_pool.cc
  PUBLIC lockstep::chat_template lockstep::checkpoint lockstep::scheduler lockstep::text
         lockstep::transport
  PRIVATE absl::random_random lockstep::proto)
