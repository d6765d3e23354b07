find_library(GRPC_REFLECTION grpc++_reflection REQUIRED)

lockstep_library(api
  SOURCES generation.cc grpc_messages.cc grpc_server.cc outbox.cc prompt.cc queue_budget.cc
          rpc_transport.cc served_model.cc transcriber.cc upload_gate.cc work_pool.cc
  PUBLIC absl::cord lockstep::base lockstep::chat_template lockstep::checkpoint lockstep::scheduler
         lockstep::text
  PRIVATE absl::random_random lockstep::proto ${GRPC_REFLECTION})
