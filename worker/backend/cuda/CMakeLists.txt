# It names no NVIDIA library, so that the tests can link the same objects to stand-ins.
lockstep_library(cuda_probes
  SOURCES
    probe_attention.cc
    probe_matmul.cc

    probe_sampler.cc
  PUBLIC lockstep::base lockstep::cuda_headers)
