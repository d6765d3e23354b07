# Everything that building, testing and running lockstep needs, for a host without root.
# scripts/build makes this environment in .conda/ where the system's packages cannot serve.
name: lockstep
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Tools. The programs run on glibc 2.28, which is RHEL 8's, and later.
  - gxx_linux-64=12
  - sysroot_linux-64=2.28
  - ccache
  - cmake
  - ninja
  - pkg-config

  # Libraries. Those whose interfaces move are held at the versions that were tested.
  - cli11=2
  - glog=0.7
  - libabseil
  - libboost-devel=1.91
  - libcurl
  - libgrpc=1.83
  - libprotobuf
  - libutf8proc
  - nlohmann_json
  - openmpi=5.0
  - openssl
  - pcre2
  - prometheus-cpp
  - simdjson=4
  - yaml-cpp

  # The CUDA back end. 12.4 is the newest that driver 550 runs.
  - cuda-version=12.4
  - cuda-cudart-dev
  - cuda-cudart-static
  - cuda-nvcc
  - cuda-nvml-dev
  - cuda-nvtx-dev
  - libcublas-dev
  - nccl

  # Tests
  - benchmark
  - curl
  - gmock
  - gtest
  - python=3.11
