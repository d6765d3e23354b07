add_subdirectory(batch)
add_subdirectory(client)
add_subdirectory(cluster)
add_subdirectory(doctor)
add_subdirectory(http)

add_executable(lockstep
  batch.cc doctor.cc download.cc host_gpus.cc job.cc main.cc placement.cc plan.cc plan_target.cc
  run.cc supervisor.cc)
target_link_libraries(lockstep
  PRIVATE CLI11::CLI11 lockstep::batch lockstep::client lockstep::diagnosis lockstep::job_options
          lockstep::launch lockstep::plan lockstep::transfers ${CMAKE_DL_LIBS})
# CLI11 runs once, and takes long to optimize.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)
add_dependencies(lockstep lockstep-worker)
