# cmake -DRELEASE=0.1.0 -DOUTPUT=version.cc -P WriteVersion.cmake defines what worker/base/version.h
# declares. It runs in every build, and leaves the file alone if nothing has changed.

set(commit "$Format:%H$")  # git archive fills this in.
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)
if(EXISTS ${root}/.git)
  execute_process(COMMAND git describe --always --dirty --abbrev=40 --exclude=*
    WORKING_DIRECTORY ${root} OUTPUT_VARIABLE commit ERROR_QUIET)
endif()
if(commit MATCHES "^([0-9a-f]+)(-dirty)?")
  string(SUBSTRING ${CMAKE_MATCH_1} 0 12 commit)
  string(APPEND commit "${CMAKE_MATCH_2}")
else()
  set(commit unknown)
endif()

file(CONFIGURE OUTPUT ${OUTPUT} @ONLY CONTENT [[
#include "worker/base/version.h"

const char* lockstep::Release() { return "@RELEASE@"; }
const char* lockstep::Commit() { return "@commit@"; }
]])
