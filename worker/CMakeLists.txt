# From the bottom up: a folder may include only those before it.
foreach(folder base checkpoint checkpoint/hub text/jinja text text/chat plan cluster scheduler
               backend model profile engine doctor api flags)
  add_subdirectory(${folder})
endforeach()

# What the launcher shares with the workers.
lockstep_library(job_options SOURCES fetch_model.cc PUBLIC lockstep::flags PRIVATE lockstep::text)

add_executable(lockstep-worker leader.cc main.cc same_job.cc)
target_link_libraries(lockstep-worker
  PRIVATE lockstep::api lockstep::engine lockstep::examine lockstep::job_options
          lockstep::mpi_world lockstep::version lockstep::watcher)
