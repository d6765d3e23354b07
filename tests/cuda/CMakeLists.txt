set(sanitizer_flags -fsanitize=address,alignment -fno-sanitize-recover=all)

# lockstep_emulate(TARGET [SANITIZED]) makes a library's sources, which are kernels, compile as C++
# for the emulator. A program that links a sanitized one runs under ASan.
function(lockstep_emulate target)
  cmake_parse_arguments(PARSE_ARGV 1 arg SANITIZED "" "")
  get_target_property(sources ${target} SOURCES)
  set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
  target_include_directories(${target} BEFORE PRIVATE
    ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/emulator/include)
  target_compile_options(${target} PRIVATE
    -O2 -fno-strict-aliasing -fno-math-errno -Wno-unknown-pragmas -Wno-sign-compare)
  target_link_libraries(${target} PUBLIC lockstep::emulator)
  if(arg_SANITIZED)
    target_compile_options(${target} PRIVATE -O1 -g1 ${sanitizer_flags})
    target_link_options(${target} PUBLIC ${sanitizer_flags})
  endif()
endfunction()

add_subdirectory(emulator)

# The product's own kernels.
get_target_property(kernel_sources lockstep_cuda_kernels SOURCES)
list(TRANSFORM kernel_sources PREPEND ${PROJECT_SOURCE_DIR}/kernels/cuda/)
lockstep_library(emulated_kernels SOURCES ${kernel_sources} PUBLIC lockstep::cuda_layout)
lockstep_emulate(lockstep_emulated_kernels)
lockstep_library(sanitized_kernels SOURCES ${kernel_sources} PUBLIC lockstep::cuda_layout)
lockstep_emulate(lockstep_sanitized_kernels SANITIZED)
# Or clang-tidy would check each kernel twice.
set_target_properties(lockstep_sanitized_kernels PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

add_subdirectory(kernels)
add_subdirectory(backend)
add_subdirectory(hardware)
