# The real back end's objects over the stand-ins, in a folder that tests put on the library path.
set(emulated ${PROJECT_BINARY_DIR}/tests/emulated)
lockstep_cuda_module(emulated_cuda_module ${emulated}
  lockstep::emulated_kernels lockstep::emulated_libraries)

add_library(emulated_driver MODULE ../emulator/driver_library.cc)
target_link_libraries(emulated_driver PRIVATE lockstep::emulator)
target_link_options(emulated_driver PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
set_target_properties(emulated_driver PROPERTIES
  OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${emulated})
add_dependencies(emulated_cuda_module emulated_driver)

lockstep_test(cuda_backend SOURCES backend_test.cc LIBRARIES lockstep::test_job)
add_dependencies(cuda_backend_test emulated_cuda_module)
set_target_properties(cuda_backend_test PROPERTIES BUILD_RPATH ${emulated})
set_tests_properties(cuda_backend PROPERTIES
  ENVIRONMENT_MODIFICATION "LD_LIBRARY_PATH=unset:;CUDA_VISIBLE_DEVICES=unset:")
