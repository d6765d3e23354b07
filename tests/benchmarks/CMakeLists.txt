find_package(benchmark REQUIRED)

add_executable(cpu_benchmark cpu_benchmark.cc)
target_link_libraries(cpu_benchmark
  PRIVATE benchmark::benchmark lockstep::cpu_backend lockstep::test_job)

# At toy size, so that it keeps working.
add_test(NAME cpu_benchmark
  COMMAND cpu_benchmark --benchmark_min_time=0 ${PROJECT_SOURCE_DIR}/tests/fixtures/models/smollm2)

add_executable(scheduler_benchmark scheduler_benchmark.cc)
target_link_libraries(scheduler_benchmark PRIVATE benchmark::benchmark lockstep::scheduler)
add_test(NAME scheduler_benchmark
  COMMAND scheduler_benchmark --benchmark_min_time=0 --benchmark_filter=full
          ${PROJECT_SOURCE_DIR}/tests/fixtures/configs)

add_executable(quality_benchmark quality_benchmark.cc)
target_link_libraries(quality_benchmark PRIVATE lockstep::cpu_backend lockstep::test_job lockstep::text)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_executable(machine_limits machine_limits.cc)
  target_link_libraries(machine_limits PRIVATE Threads::Threads)
endif()
