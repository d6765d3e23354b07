# What `cmake --install` copies, and the .deb and the tarball that CPack makes of it.

# Libraries are found where the build found them, so that a rank on another host needs no
# environment. Otherwise CMake would also pad the search path with the working directory.
function(lockstep_install target)
  set_target_properties(${target} PROPERTIES
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS ${target} ${ARGN})
endfunction()

lockstep_install(lockstep DESTINATION bin)
lockstep_install(lockstep-worker DESTINATION bin)
if(LOCKSTEP_HAS_CUDA)
  lockstep_install(cuda_module DESTINATION lib OPTIONAL)  # scripts/build --cpu-only leaves it out.
endif()
install(DIRECTORY proto/lockstep DESTINATION share/lockstep/proto)
install(DIRECTORY hostfiles scripts/slurm DESTINATION share/lockstep USE_SOURCE_PERMISSIONS)
install(FILES launcher/completion.bash
  DESTINATION share/bash-completion/completions RENAME lockstep)
install(FILES LICENSE README.md DESTINATION share/doc/lockstep)
install(DIRECTORY docs DESTINATION share/doc/lockstep)

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/packages)
set(CPACK_PACKAGE_FILE_NAME lockstep-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The lockstep project")
set(CPACK_PACKAGE_DESCRIPTION
  "Splits a model over GPUs or CPUs, on one host or many, and serves it over HTTP and gRPC.")
set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
set(CPACK_STRIP_FILES ON)

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "ca-certificates, openmpi-bin")
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
include(CPack)
