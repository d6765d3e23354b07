add_executable(locate_model locate_model.cc)
target_link_libraries(locate_model PRIVATE lockstep::hub)
set_target_properties(locate_model PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
