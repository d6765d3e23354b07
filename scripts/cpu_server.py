"""CPU servers for the benchmarks."""

import contextlib
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from checkout import LOCKSTEP, ROOT

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

sys.path.append(str(ROOT / "proto"))
pb, stubs = grpc.protos_and_services("lockstep/v1/generate.proto")


@dataclass
class Server:
    address: str
    url: str
    stub: Any
    pids: list[int]


@contextlib.contextmanager
def serve(*arguments: object) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        file, log = Path(folder, "endpoint.json"), Path(folder, "log")
        command = [LOCKSTEP, "serve", *arguments, "--grpc-port=0", f"--endpoint-file={file}"]
        with log.open("w") as stderr:
            process = subprocess.Popen([*map(str, command), "--device=cpu"], stderr=stderr)
        try:
            while not file.exists():
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.02)
            endpoint = json.loads(file.read_text())
            options = [("grpc.enable_http_proxy", 0)]
            with grpc.insecure_channel(endpoint["grpc"], options) as channel:
                pids = [rank["pid"] for rank in endpoint["ranks"]]
                url = f"http://{endpoint['http']}"
                yield Server(endpoint["grpc"], url, stubs.GenerateServiceStub(channel), pids)
        finally:
            process.send_signal(signal.SIGINT)
            process.wait()


def plan(*arguments: object) -> Any:
    command = [LOCKSTEP, "plan", *arguments, "--device=cpu", "--json"]
    return json.loads(subprocess.check_output([*map(str, command)]))["ranks"]
