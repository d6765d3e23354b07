add_executable(locate_model locate_model.cc)
target_link_libraries(locate_model PRIVATE lockstep::hub)
