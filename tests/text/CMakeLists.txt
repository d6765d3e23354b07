lockstep_test(text
  SOURCES detokenizer_test.cc shortcuts_test.cc small_tokenizers.cc tokenizer_folder_test.cc
          tokenizer_test.cc
  LIBRARIES lockstep::text)

# Driven by test_tokenizer.py.
add_executable(tokenizer_tool tokenizer_tool.cc)
target_link_libraries(tokenizer_tool PRIVATE lockstep::text)

lockstep_test(chat
  SOURCES conversation_test.cc reply_parser_test.cc
  LIBRARIES lockstep::chat_template)
