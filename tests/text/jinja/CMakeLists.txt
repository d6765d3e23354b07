lockstep_test(jinja SOURCES template_test.cc LIBRARIES lockstep::chat_template lockstep::jinja)

# Driven by test_against_transformers.py.
add_executable(render_chat_template render_main.cc)
target_link_libraries(render_chat_template PRIVATE lockstep::chat_template lockstep::jinja)
target_compile_options(render_chat_template PRIVATE -O0)
