lockstep_library(chat_template
  SOURCES chat_template.cc conversation.cc messages.cc reply_call_scanner.cc reply_parser.cc
          template_traits.cc
  PUBLIC lockstep::base
  PRIVATE lockstep::jinja)
