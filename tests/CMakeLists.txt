find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

lockstep_library(test_support
  SOURCES support/files.cc support/thread_world.cc
  PUBLIC lockstep::cluster GTest::gmock)
target_compile_definitions(lockstep_test_support PRIVATE FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

file(GLOB_RECURSE test_lists CONFIGURE_DEPENDS */CMakeLists.txt)
list(REMOVE_ITEM test_lists ${CMAKE_CURRENT_LIST_FILE})
foreach(test_list IN LISTS test_lists)
  cmake_path(GET test_list PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
