"""Runs programs and servers, and leaves none behind."""

import contextlib
import http.client
import json
import os
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from checkout import TEST_PROGRAMS

MACHINE_LIMITS = TEST_PROGRAMS / "machine_limits"
# Every program inherits these cores, and gets a thread for each.
THREADS = len(os.sched_getaffinity(0))
LOOPBACK = "127.0.0.1"
START_SECONDS = 300


class Failure(Exception):
    """A program did not do its part."""


@dataclass
class Child:
    process: subprocess.Popen[str]
    log: IO[str]

    def failure(self, what: str) -> Failure:
        self.log.seek(0)
        last_lines = "".join(self.log.readlines()[-10:]).rstrip()
        assert isinstance(self.process.args, list)
        return Failure(f"`{shlex.join(self.process.args)}` {what}:\n{last_lines}")


@contextlib.contextmanager
def running(*command: object, piped: bool = False) -> Iterator[Child]:
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
            stdout=subprocess.PIPE if piped else log,
            stderr=log,
            text=True,
        )
        try:
            yield Child(process, log)
        finally:
            process.terminate()
            try:
                process.wait(timeout=10)
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                process.kill()
                raise


def output(*command: object) -> str:
    with running(*command, piped=True) as child:
        text = child.process.communicate()[0]
        if child.process.returncode != 0:
            raise child.failure(f"exited with {child.process.returncode}")
        return text


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def post(port: int, route: str, request: dict[str, Any]) -> Any:
    with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port, START_SECONDS)) as server:
        server.request("POST", route, json.dumps(request), {"Content-Type": "application/json"})
        response = server.getresponse()
        if response.status != 200:
            raise Failure(f"{route} answered {response.status}: {response.read().decode()}")
        return json.load(response)


@dataclass
class Server:
    port: int
    first_token_ms: float  # From its launch.
    grpc: str = ""

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"


@contextlib.contextmanager
def serving(port: int, *command: object) -> Iterator[Server]:
    """Starts an OpenAI-style server, and asks it for a token until it gives one."""
    request = {"prompt": "The capital of France is", "max_tokens": 1, "temperature": 0}
    start = time.monotonic()
    with running(*command, "--host", LOOPBACK, "--port", port) as child:
        while True:
            try:
                post(port, "/v1/completions", request)
                break
            except (ConnectionError, Failure) as error:
                if child.process.poll() is not None or time.monotonic() - start > START_SECONDS:
                    raise child.failure(f"gave no token ({error})") from None
                time.sleep(0.005)
        yield Server(port, 1e3 * (time.monotonic() - start))
