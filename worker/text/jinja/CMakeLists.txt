lockstep_library(jinja
  SOURCES budget.cc evaluator.cc expression_parser.cc filters.cc format.cc globals.cc lexer.cc
          loop.cc methods.cc operators.cc parser.cc predicates.cc print.cc template.cc to_json.cc
          unicode.cc value.cc
  PUBLIC lockstep::base
  PRIVATE PkgConfig::utf8proc)
