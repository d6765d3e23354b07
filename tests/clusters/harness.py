"""Private clusters on this machine, and jobs on them."""

import ctypes
import functools
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.e2e.harness import LOCKSTEP, MODELS, TIMEOUT, Job, wait_or_kill

NEAR, FAR = "10.77.0.1", "10.77.0.2"  # The hosts of with-two-hosts. Commands run on the first.
PROGRAMS = {"with-two-hosts": ["ip"], "with-slurm": ["ip", "munged", "slurmctld", "slurmd", "srun"]}
# Keeps a cluster up until its stdin ends.
HOLD = (
    "import json, os; print(json.dumps([os.getpid(), {**os.environ}]), flush=True); os.read(0, 1)"
)
CLONE_NEWNET = 0x40000000

# A job for tests of where ranks run, and a question for `run` and one for `serve`.
MODEL = MODELS / "smollm2"
ASK = ("--prompt", "Hello", "--max-tokens", 12, "--temperature", 0, "--ignore-eos", "--json")
HI = {"prompt": "Hi", "max_tokens": 2}


def environment_of(pid):
    entries = Path(f"/proc/{pid}/environ").read_text().split("\0")
    return dict(entry.partition("=")[::2] for entry in entries)


@functools.cache
def may_make_namespaces():
    command = ["unshare", "--net", "--mount", "--uts", "true"]
    return os.geteuid() == 0 and subprocess.run(command, capture_output=True).returncode == 0


def remote_shell(program):
    """The variables that put `program` in ssh's place, for Open MPI 4 and 5."""
    return dict.fromkeys(["OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"], str(program))


class Cluster:
    """What one of the scripts in this folder sets up, until the end of a `with` block."""

    def __init__(self, script):
        if not may_make_namespaces():
            pytest.skip(f"{script} needs root, with the right to make namespaces")
        if missing := [name for name in PROGRAMS[script] if not shutil.which(name)]:
            pytest.skip(f"{script} needs {', '.join(missing)}: run scripts/install-packages test")
        self._holder = subprocess.Popen(
            [Path(__file__).with_name(script), sys.executable, "-Sc", HOLD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={k: v for k, v in os.environ.items() if not k.startswith("SLURM_")},
        )
        self._pid, self.env = json.loads(self._holder.stdout.readline())
        self._stops = ExitStack()  # It goes on past one that fails.
        self._stops.callback(self._release)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stops.close()

    def _release(self):
        self._holder.stdin.close()
        with self._holder.stdout:
            wait_or_kill(self._holder)

    def popen(self, *command, env=None, cwd=None, **options):
        """The process is the command itself, so it can be signalled."""
        enter = ["nsenter", f"--target={self._pid}", "--net", "--mount", "--uts", "--root"]
        words = [*enter, f"--wdns={cwd or Path.cwd()}", *map(str, command)]
        options.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.Popen(words, env=self.env | (env or {}), text=True, **options)

    def run(self, *command, **options):
        """Runs a command to its end."""
        with self.popen(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as p:
            try:
                stdout, stderr = p.communicate(timeout=TIMEOUT)
            finally:
                p.kill()
        return subprocess.CompletedProcess(command, p.returncode, stdout, stderr)

    def serve(self, folder, *arguments, program=(LOCKSTEP, "serve"), wait=True, **options):
        """Starts a server on free ports, with its log and its endpoint file in `folder`."""
        job = HttpJob(folder, self)
        job.start(self.popen, *program, *arguments, "--port", 0, **options)
        self._stops.callback(job.stop)
        return job.wait_until_ready() if wait else job

    def connect(self, address):
        """A socket to HOST:PORT, from where commands run."""
        host, _, port = address.rpartition(":")
        for line in Path(f"/proc/{self._pid}/root/etc/hosts").read_text().splitlines():
            if host in line.split()[1:]:
                host = line.split()[0]
        socket.inet_aton(host)  # Any other name is unknown in there.

        def from_inside():
            with open(f"/proc/{self._pid}/ns/net") as network:
                assert ctypes.CDLL(None).setns(network.fileno(), CLONE_NEWNET) == 0
            return socket.create_connection((host, int(port)), TIMEOUT)

        with ThreadPoolExecutor(1) as thread:  # Only that thread changes its network.
            return thread.submit(from_inside).result()


class HttpJob(Job):
    """A server in a cluster, or else on this host."""

    def __init__(self, folder, cluster=None):
        super().__init__(folder)
        self.cluster = cluster

    def post(self, path, body, with_key=True):
        """The response, as soon as its headers have come."""
        connection = http.client.HTTPConnection(self.endpoint["http"], timeout=TIMEOUT)
        if self.cluster:
            connection.sock = self.cluster.connect(self.endpoint["http"])
        headers = {"Content-Type": "application/json", "Connection": "close"}
        if with_key and "api_key" in self.endpoint:
            headers["Authorization"] = f"Bearer {self.endpoint['api_key']}"
        connection.request("POST", path, json.dumps(body), headers)
        return connection.getresponse()
