find_library(GRPC_REFLECTION grpc++_reflection REQUIRED)

# What needs no socket, so that it can be fuzzed alone.
lockstep_library(http_requests
  SOURCES api_keys.cc http/request_reader.cc http/router.cc http/wire.cc queue_budget.cc
  PUBLIC absl::cord lockstep::base
  PRIVATE Boost::headers OpenSSL::Crypto)
if(LOCKSTEP_FUZZ)
  # Later versions of Clang name the templates of absl::Cord differently from the packaged library.
  target_compile_options(lockstep_http_requests PRIVATE -fclang-abi-compat=17)
endif()

lockstep_library(transport
  SOURCES grpc/call.cc grpc/transport.cc grpc/upload_gate.cc http/calls.cc http/connection.cc
          http/socket.cc http/transport.cc listen_address.cc outbox.cc task_queue.cc tls.cc
  PUBLIC lockstep::http_requests
  PRIVATE OpenSSL::SSL lockstep::grpc_logs lockstep::proto ${GRPC_REFLECTION})

lockstep_library(api
  SOURCES generation.cc grpc/generate.cc grpc/health.cc grpc/reply.cc grpc/request.cc
          grpc/serialization.cc grpc/status.cc metrics.cc prompt.cc routes/body.cc routes/chat.cc
          routes/completions.cc routes/json_writer.cc routes/logprobs.cc routes/openai.cc
          routes/openai_reply.cc routes/routes.cc routes/tgi.cc served_model.cc server.cc service.cc
          transcriber.cc work_pool.cc
  PUBLIC lockstep::chat_template lockstep::checkpoint lockstep::scheduler lockstep::text
         lockstep::transport
  PRIVATE absl::random_random lockstep::proto lockstep::version PkgConfig::prometheus)
