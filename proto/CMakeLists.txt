find_program(PROTOC protoc REQUIRED)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)

# Outside any folder named like one of ours, so that lint passes over the generated code.
set(out ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${out})

set(protos lockstep/v1/generate.proto grpc/health/v1/health.proto)
set(messages ${out}/lockstep/v1/generate.pb.cc ${out}/grpc/health/v1/health.pb.cc)
set(stubs ${out}/lockstep/v1/generate.grpc.pb.cc)
list(TRANSFORM messages REPLACE "cc$" h OUTPUT_VARIABLE message_headers)
list(TRANSFORM stubs REPLACE "cc$" h OUTPUT_VARIABLE stub_headers)

add_custom_command(
  OUTPUT ${messages} ${message_headers} ${stubs} ${stub_headers}
  COMMAND ${PROTOC} --cpp_out=${out} ${protos}
  COMMAND ${PROTOC} --grpc_out=${out} --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN}
          lockstep/v1/generate.proto
  DEPENDS ${protos}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  COMMENT "Generating C++ from the protos"
  VERBATIM)

lockstep_library(proto SOURCES ${messages} ${stubs} PUBLIC PkgConfig::grpc PkgConfig::protobuf)
target_include_directories(lockstep_proto SYSTEM PUBLIC ${out})
# The stubs only forward to the library, and most are never called.
set_source_files_properties(${stubs} PROPERTIES COMPILE_OPTIONS -O0)
