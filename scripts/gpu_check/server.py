"""A job on the GPU, and a gRPC client for it."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
from checkout import LOCKSTEP, WORKER
from google.protobuf import descriptor_pb2, message_factory

from gpu_check.host import DESCRIPTORS, Command, Host

# Descriptors, unlike generated code, suit whichever version of protobuf the host has.
MESSAGES = message_factory.GetMessages(
    list(descriptor_pb2.FileDescriptorSet.FromString(DESCRIPTORS.read_bytes()).file)
)

# Small enough for several to share a GPU.
SMALL_BATCH = ["--max-num-seqs=24", "--kv-cache-memory-bytes=256MiB"]
SMALL_JOB = ["--max-model-len=512", *SMALL_BATCH]
MAX_JOBS_AT_ONCE = 4

# NCCL refuses two ranks on one GPU unless they claim different hosts, and then needs sockets.
AS_SEVERAL_HOSTS = [
    "NCCL_SOCKET_IFNAME=lo",
    "NCCL_NET=Socket",
    "NCCL_IB_DISABLE=1",
    "NCCL_P2P_DISABLE=1",
    "NCCL_SHM_DISABLE=1",
    "NCCL_NVLS_ENABLE=0",
    "NCCL_RAS_ENABLE=0",
]


class NoFp8(Exception):
    """The job asked for FP8 tensor cores, and the GPU has none."""


class Client:
    """Keyword arguments are the request's fields."""

    def __init__(self, channel: Any, address: str) -> None:
        self._channel = channel
        self.address = address

    def _method(self, kind: Any, name: str, messages: str) -> Any:
        request, response = (
            MESSAGES[f"lockstep.v1.{messages}{s}"] for s in ("Request", "Response")
        )
        path = f"/lockstep.v1.GenerateService/{name}"
        return kind(path, request.SerializeToString, response.FromString), request

    def start(self, name: str, **fields: Any) -> Any:
        method, request = self._method(self._channel.unary_unary, name, name)
        return method.future(request(**fields))

    def call(self, name: str, **fields: Any) -> Any:
        return self.start(name, **fields).result()

    def stream(self, **fields: Any) -> Any:
        method, request = self._method(self._channel.unary_stream, "GenerateStream", "Generate")
        return method(request(**fields))


def job_pool() -> ThreadPoolExecutor:
    """For small jobs that run side by side."""
    return ThreadPoolExecutor(min(MAX_JOBS_AT_ONCE, len(os.sched_getaffinity(0))))


def _on_one_gpu(num_ranks: int, arguments: Command) -> Command:
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    devices = ",".join([gpu] * num_ranks)

    def rank(index: int) -> Command:
        variables = [
            f"CUDA_VISIBLE_DEVICES={devices}",
            f"NCCL_HOSTID=rank{index}",
            *AS_SEVERAL_HOSTS,
        ]
        return [":", "-np", "1", "env", *variables, WORKER, *arguments]

    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "pml", "ob1"]
    ranks = [word for index in range(num_ranks) for word in rank(index)]
    return ["mpirun", *options, *ranks[1:]]


@contextlib.contextmanager
def serve(
    host: Host, arguments: Command, *, num_ranks: int = 1, device: str = "cuda"
) -> Iterator[Client]:
    """Raises if the job does not start, falls back to slower kernels, or does not end cleanly."""
    share_gpu = host.shares_one_gpu(num_ranks)
    folder = Path(tempfile.mkdtemp(dir="."))
    endpoint_file = (folder / "endpoint.json").resolve()
    arguments = [*arguments, f"--device={device}", "--grpc-port=0"]
    arguments += [f"--tensor-parallel-size={num_ranks}", f"--endpoint-file={endpoint_file}"]
    command: Command = [LOCKSTEP, "serve", *arguments]
    if share_gpu:
        command = _on_one_gpu(num_ranks, arguments)
    # Jobs run side by side: each gets a tag in the log, and its own folder for mpirun to clean.
    print(f"[{folder.name}] $ {shlex.join(map(str, command))}\n", end="")
    environment = {"NCCL_DEBUG": "WARN"} | host.environment() | {"TMPDIR": str(folder.resolve())}
    process = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        text=True,
        errors="replace",
    )
    lines: list[str] = []

    def copy_log() -> None:
        for line in process.stdout or ():
            print(f"[{folder.name}] {line}", end="")
            lines.append(line.strip())

    copier = threading.Thread(target=copy_log)
    copier.start()
    while not endpoint_file.exists():
        if not copier.is_alive():
            ours = [line for line in lines if line.startswith(("lockstep", "F"))]
            raise RuntimeError(f"the job did not start: {' '.join(ours[:1] or lines[-1:])}")
        time.sleep(0.02)
    endpoint = json.loads(endpoint_file.read_text())
    try:
        with grpc.insecure_channel(endpoint["grpc"], [("grpc.enable_http_proxy", 0)]) as channel:
            yield Client(channel, endpoint["grpc"])
    finally:
        # mpirun cannot end a job in good order; rank 0 can.
        with contextlib.suppress(ProcessLookupError):
            os.kill(endpoint["ranks"][0]["pid"] if share_gpu else process.pid, signal.SIGINT)
        copier.join()
        code = process.wait()
    if any("FP8 tensor cores begin with" in line for line in lines):
        raise NoFp8("this GPU has no FP8 tensor cores")
    if fallbacks := [line for line in lines if "plain twin" in line or "runs as fp8" in line]:
        raise RuntimeError(fallbacks[0])
    if code != 0:
        raise RuntimeError(f"the job exited with {code}")
