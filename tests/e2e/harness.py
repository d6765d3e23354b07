"""Starts lockstep's programs as a user would, and watches their processes."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import grpc
import pytest
from checkout import BUILD, EMULATED, FIXTURES, LOCKSTEP, ROOT, WORKER  # noqa: F401
from process_tree import descendants, is_alive

MODELS = FIXTURES / "models"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe")

# Only there to turn a hang into a failure; no test measures time.
TIMEOUT = 120

needs_emulator = pytest.mark.skipif(not EMULATED.exists(), reason="built without the CUDA toolkit")


def lockstep(*arguments, **options):
    """Runs `lockstep` to its end."""
    command = [LOCKSTEP, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)


def as_json(*arguments, **options):
    """What `lockstep` prints with --json. It must succeed."""
    result = lockstep(*arguments, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_refused(result, exit_code, text):
    """The launch stopped with one line, which contains `text`."""
    assert (result.returncode, result.stdout) == (exit_code, ""), result.stderr
    (line,) = result.stderr.splitlines()
    assert text in line


def copy_config(model, folder, **changes):
    """Writes the model's config.json into `folder`. A change to None removes the key."""
    config = json.loads((model / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value is not None or key not in changes}
    (folder / "config.json").write_text(json.dumps(kept))


def copy_model(model, folder, **changes):
    """A copy in a new `folder`, with these changes to its config."""
    shutil.copytree(model, folder)
    copy_config(model, folder, **changes)
    return folder


def wait_until(condition, what):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


def wait_or_kill(process):
    """Its exit code. A hang still raises, but only once nothing of it is left running."""
    try:
        return process.wait(TIMEOUT)
    except subprocess.TimeoutExpired:
        kill_all([process.pid, *descendants(process.pid)])
        process.wait()
        raise


def kill_all(pids):
    for pid in filter(is_alive, pids):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def popen_here(*command, env=None, **options):
    """`env` adds to this process's variables."""
    env = os.environ | (env or {})
    return subprocess.Popen([*map(str, command)], stdin=subprocess.DEVNULL, env=env, **options)


class Job:
    """A server, with its log and its endpoint file in `folder`."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.endpoint_file = folder / "endpoint.json"
        self.log_file = folder / "log"
        self.log_file.touch()
        self.process = None

    def start(self, popen, *command, **options):
        with self.log_file.open("w") as log:
            flags = ("--endpoint-file", self.endpoint_file)
            self.process = popen(*command, *flags, stderr=log, **options)

    @property
    def log(self):
        return self.log_file.read_text()

    def wait_for(self, text, times=1):
        wait_until(lambda: self.log.count(text) >= times or self.process.poll() is not None, text)
        assert self.process.poll() is None, self.log

    def wait_until_ready(self, times=1):
        """`times` counts restarts too."""
        self.wait_for("ready:", times)
        return self.read_endpoint()

    def read_endpoint(self):
        self.endpoint = json.loads(self.endpoint_file.read_text())
        self.pids = [rank["pid"] for rank in self.endpoint["ranks"]]
        self.hosts = [rank["host"] for rank in self.endpoint["ranks"]]
        return self

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        return wait_or_kill(self.process)


class Server(Job):
    """A job with a gRPC client. `command` is all of its command line but the port and the file."""

    def __init__(self, command, folder, stubs, env=None):
        super().__init__(folder)
        self._stubs = stubs
        self.channel = None
        self.start(popen_here, *command, "--grpc-port", 0, env=env)

    def read_endpoint(self):
        super().read_endpoint()
        self.address = self.endpoint["grpc"]
        self.channel = grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)])
        self.stub = self._stubs.GenerateServiceStub(self.channel)
        return self

    def stop(self):
        if self.channel:
            self.channel.close()
        return super().stop()
