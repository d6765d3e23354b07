# docs/install.md says how to run the image, with Docker or Apptainer.

# Only files are taken from NVIDIA's image, since its Ubuntu lacks packages that lockstep needs.
FROM nvidia/cuda:12.4.1-devel-ubuntu22.04 AS cuda

FROM debian:12-slim AS build
COPY --from=cuda /usr/local/cuda-12.4 /usr/local/cuda
COPY --from=cuda /usr/include/nccl.h /usr/include/
COPY --from=cuda /usr/lib/x86_64-linux-gnu/libnccl.so* /usr/lib/x86_64-linux-gnu/
WORKDIR /lockstep
COPY . .
ARG CUDA_ARCHITECTURES="80-real;86-real;89-real;90"
RUN scripts/package -DCMAKE_CUDA_ARCHITECTURES="$CUDA_ARCHITECTURES"

FROM debian:12-slim
COPY --from=cuda /usr/local/cuda-12.4/lib64/libcublasLt.so.12 /usr/lib/x86_64-linux-gnu/libnccl.so.2 \
     /usr/lib/x86_64-linux-gnu/
RUN --mount=from=build,source=/lockstep/build/packages,target=/packages \
    apt-get update && apt-get install --yes --no-install-recommends /packages/*.deb tini && \
    rm -r /var/lib/apt/lists/* && mkdir /data && \
    lockstep --version | grep '^back ends: cpu, cuda$'

# NVIDIA's container runtime reads the first two; Kubernetes may mount the driver at the third.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# In a container, one process may not read another's memory.
ENV OMPI_MCA_btl_vader_single_copy_mechanism=none
ENV HF_HOME=/data PORT=80
EXPOSE 80 50051
# As process 1, lockstep would ignore signals while it downloads.
ENTRYPOINT ["tini", "-s", "--", "lockstep", "serve", "--host", "0.0.0.0", "--grpc-port", "50051"]
