"""Starts lockstep's programs as a user would, and watches their processes."""

import json
import os
import signal
import subprocess
import time

import grpc
from checkout import BUILD, EMULATED, FIXTURES, LOCKSTEP, ROOT, WORKER  # noqa: F401
from process_tree import descendants, is_alive  # noqa: F401

MODELS = FIXTURES / "models"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Only there to turn a hang into a failure; no test measures time.
TIMEOUT = 120


def lockstep(*arguments, **options):
    """Runs `lockstep` to its end."""
    command = [LOCKSTEP, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)


def assert_refused(result, exit_code, text):
    """The launch stopped with one line, which contains `text`."""
    assert (result.returncode, result.stdout) == (exit_code, ""), result.stderr
    (line,) = result.stderr.splitlines()
    assert text in line


def wait_until(condition, what):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


class Server:
    """A job on a free port. `command` is all of its command line but the port and the file."""

    def __init__(self, command, folder, stubs, env=None):
        self.endpoint_file = folder / "endpoint.json"
        self._log_file = folder / "log"
        self._stubs = stubs
        self.channel = None
        with self._log_file.open("w") as log:
            self.process = subprocess.Popen(
                [*map(str, command), "--grpc-port", "0", "--endpoint-file", self.endpoint_file],
                stdin=subprocess.DEVNULL,
                stderr=log,
                env=os.environ | (env or {}),
            )

    def wait_until_ready(self):
        wait_until(lambda: "ready:" in self.log or self.process.poll() is not None, "the server")
        assert self.process.poll() is None, self.log
        self.endpoint = json.loads(self.endpoint_file.read_text())
        self.address = self.endpoint["grpc"]
        self.channel = grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)])
        self.stub = self._stubs.GenerateServiceStub(self.channel)
        return self

    @property
    def log(self):
        return self._log_file.read_text()

    def stop(self):
        if self.channel:
            self.channel.close()
        self.process.send_signal(signal.SIGINT)
        return self.process.wait(TIMEOUT)
