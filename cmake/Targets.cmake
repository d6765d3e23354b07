# lockstep_library(NAME SOURCES ... [PUBLIC ...] [PRIVATE ...]) defines lockstep::NAME.
function(lockstep_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PUBLIC;PRIVATE")
  add_library(lockstep_${name} STATIC ${arg_SOURCES})
  add_library(lockstep::${name} ALIAS lockstep_${name})
  target_include_directories(lockstep_${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(lockstep_${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()

# lockstep_test(NAME SOURCES ... LIBRARIES ...) defines the GoogleTest program NAME_test.
function(lockstep_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name}_test ${arg_SOURCES})
  target_link_libraries(${name}_test PRIVATE ${arg_LIBRARIES} lockstep::test_support GTest::gmock_main)
  # Test code spends far longer in the optimizer than it runs.
  target_compile_options(${name}_test PRIVATE -O0)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endfunction()

# lockstep_fuzzer(NAME LIBRARIES ... [SEEDS ...] [OPTIONS ...]) defines NAME_fuzzer, which
# scripts/fuzz runs. SEEDS are patterns of files to start from, beside those in seeds/NAME/. OPTIONS
# go to libFuzzer, as does NAME.dict. An ordinary build compiles the source and links nothing.
function(lockstep_fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "LIBRARIES;SEEDS;OPTIONS")
  if(LOCKSTEP_FUZZ)
    add_executable(${name}_fuzzer ${name}_fuzzer.cc)
    target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)

    file(GLOB seeds LIST_DIRECTORIES false CONFIGURE_DEPENDS seeds/${name}/* ${arg_SEEDS})
    if(seeds)
      list(JOIN seeds "," seeds)
      list(APPEND arg_OPTIONS -seed_inputs=${seeds})
    endif()
    if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${name}.dict)
      list(APPEND arg_OPTIONS -dict=${CMAKE_CURRENT_SOURCE_DIR}/${name}.dict)
    endif()
    list(JOIN arg_OPTIONS "\n" lines)
    file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/${name}.options "${lines}")
  else()
    add_library(${name}_fuzzer OBJECT ${name}_fuzzer.cc)
    target_compile_options(${name}_fuzzer PRIVATE -O0)
  endif()
  target_link_libraries(${name}_fuzzer PRIVATE ${arg_LIBRARIES})
endfunction()
