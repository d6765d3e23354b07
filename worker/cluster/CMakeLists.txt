lockstep_library(cluster
  SOURCES cgroup.cc host.cc host_memory.cc host_topology.cc launcher_channel.cc task_environment.cc
          watchdog.cc world.cc
  PUBLIC lockstep::plan)

# Apart, so that everything else links and runs without MPI.
lockstep_library(mpi_world SOURCES mpi_world.cc PUBLIC lockstep::cluster PRIVATE MPI::MPI_C)

lockstep_library(watcher
  SOURCES death.cc jury.cc link.cc mpirun.cc rendezvous.cc watcher.cc
  PUBLIC lockstep::cluster
  PRIVATE OpenSSL::Crypto)
