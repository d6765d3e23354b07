// Cleaning up after mpirun, for a rank that ends its job in a hurry.
#pragma once

namespace lockstep {

// Open MPI's temporary folder for this job, which mpirun leaves behind if it is hurried.
void RemoveSessionFolder();

// Ends this rank's parent, if that is mpirun or its daemon. Across a broken link they would wait
// for each other until TCP gives up.
void DismissMpirun();

}  // namespace lockstep
