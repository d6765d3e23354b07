lockstep_test(flags SOURCES flags_test.cc LIBRARIES lockstep::flags)
target_compile_definitions(flags_test PRIVATE DOCS="${PROJECT_SOURCE_DIR}/docs")
