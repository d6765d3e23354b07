"""Times the ends of failed jobs, with the default deadlines, and measures idle ranks."""

import argparse
import contextlib
import http.client
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from checkout import FIXTURES, LOCKSTEP
from process_tree import descendants, is_alive

MODEL = FIXTURES / "models/smollm2"
ONE_HOST = ("-np", "2")
TWO_HOSTS = ("--hosts", "10.77.0.1:1,10.77.0.2:1")  # Those of tests/clusters/with-two-hosts.
LARGER = {"hidden_size": 1152, "intermediate_size": 4096, "num_hidden_layers": 16}
GIVE_UP_SECONDS = 60


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


class Job:
    def __init__(self, process: subprocess.Popen[bytes], endpoint_file: Path) -> None:
        self.process = process
        self.pids = [process.pid, *descendants(process.pid)]
        self._endpoint_file = endpoint_file

    def pid(self, rank: int) -> int:
        mark = f"OMPI_COMM_WORLD_RANK={rank}\0".encode()
        return next(pid for pid in self.pids if mark in Path(f"/proc/{pid}/environ").read_bytes())

    def stream(self, tokens: int) -> http.client.HTTPResponse:
        """Returns after the first token."""
        address = json.loads(self._endpoint_file.read_text())["http"]
        connection = http.client.HTTPConnection(address, timeout=GIVE_UP_SECONDS)
        body = {"prompt": "Hi", "max_tokens": tokens, "ignore_eos": True, "stream": True}
        connection.request("POST", "/v1/completions", json.dumps(body), {"Connection": "close"})
        response = connection.getresponse()
        response.readline()
        return response


@contextlib.contextmanager
def serve(*flags: str, larger: bool = False, until: str = "ready:") -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder:
        model, file, log = (Path(folder, name) for name in ("model", "endpoint.json", "log"))
        shutil.copytree(MODEL, model)
        config = json.loads((model / "config.json").read_text())
        config |= {"max_position_embeddings": 200_000} | (LARGER if larger else {})
        (model / "config.json").write_text(json.dumps(config))
        command = [str(LOCKSTEP), "serve", str(model), "--load-format=dummy", "--device=cpu"]
        with log.open("w") as stderr:
            process = subprocess.Popen(
                [*command, "--port=0", f"--endpoint-file={file}", *flags], stderr=stderr
            )
        while until not in log.read_text():
            if process.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.01)
        job = Job(process, file)
        try:
            yield job
        finally:
            process.send_signal(signal.SIGINT)
            process.wait()
            for pid in filter(is_alive, job.pids):
                os.kill(pid, signal.SIGKILL)


def seconds_to_end(job: Job, harm: Callable[[], object], with_stream: bool) -> float:
    """Until the client has its error and no process is left."""
    stream = job.stream(100_000) if with_stream else None
    start = time.monotonic()
    harm()
    if stream:
        with contextlib.suppress(OSError, http.client.HTTPException):
            stream.read()
    while any(map(is_alive, job.pids)) and time.monotonic() - start < GIVE_UP_SECONDS:
        time.sleep(0.01)
    return time.monotonic() - start


def send(how: int, rank: int | None, state: str, hosts: tuple[str, ...] = ONE_HOST) -> float:
    """`rank` is None for the launcher."""
    loading = state == "loading"
    flags = ("--quantization=nf4",) if loading else ()
    with serve(*hosts, *flags, larger=loading, until="rank 1 on" if loading else "ready:") as job:
        victim = job.process.pid if rank is None else job.pid(rank)
        return seconds_to_end(job, lambda: os.kill(victim, how), state == "decoding")


def cut_the_link() -> float:
    with serve(*TWO_HOSTS) as job:
        command = ["ip", "link", "set", "near", "down"]
        return seconds_to_end(job, lambda: subprocess.check_call(command), with_stream=True)


def drain() -> tuple[float, bool]:
    """How long a stream went on after SIGTERM, and whether it and the job ended well."""
    with serve(*ONE_HOST, larger=True) as job:
        with job.stream(50) as stream:
            start = time.monotonic()
            stream.read()
        tokens = int(50 * 14 / (time.monotonic() - start))
        with job.stream(tokens) as stream:
            start = time.monotonic()
            job.process.terminate()
            finished = b'"finish_reason":"length"' in stream.read()
        return time.monotonic() - start, finished and job.process.wait() == 0


def idle(hosts: tuple[str, ...]) -> tuple[float, float]:
    """The busiest rank's percent of a core, and the milliseconds that a rest adds to a request."""
    with serve(*hosts) as job:

        def first_token_ms(rest_seconds: float) -> float:
            time.sleep(rest_seconds)
            start = time.monotonic()
            with job.stream(1):
                return (time.monotonic() - start) * 1e3

        warm = statistics.median(first_token_ms(0) for _ in range(30))
        ranks = [job.pid(0), job.pid(1)]
        before = [cpu_seconds(pid) for pid in ranks]
        time.sleep(9)
        most = max(cpu_seconds(pid) - then for pid, then in zip(ranks, before, strict=True))
        rested = statistics.median(first_token_ms(rest) for rest in (0, 0.4, 0.4, 0.4, 2.5))
        return most / 9 * 100, rested - warm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--two-hosts", action="store_true", help="this runs under with-two-hosts")
    two_hosts = parser.parse_args().two_hosts
    verdicts = []

    def row(what: str, measured: str, target: str, met: bool) -> None:
        verdicts.append(met)
        print(f"| {what} | {measured} | {target} | {'met' if met else 'MISSED'} |", flush=True)

    def at_most(what: str, value: float, limit: int, unit: str) -> None:
        row(what, f"{value:.2f} {unit}", f"{limit} {unit} or less", value <= limit)

    print("| What | Measured | Target | Verdict |\n|---|---|---|---|")
    for name, rank in ("rank 0", 0), ("rank 1", 1), ("the launcher", None):
        for state in "loading", "idle", "decoding":
            at_most(f"SIGKILL to {name}, {state}", send(signal.SIGKILL, rank, state), 5, "s")
        if two_hosts:
            seconds = send(signal.SIGKILL, rank, "decoding", TWO_HOSTS)
            at_most(f"SIGKILL to {name}, decoding on two hosts", seconds, 5, "s")

    seconds, ended_well = drain()
    target = "10 s or more, whole, exit code 0"
    row("A stream after SIGTERM", f"{seconds:.2f} s", target, ended_well and seconds >= 10)

    for name, hosts in [("one host", ONE_HOST), ("two hosts", TWO_HOSTS)][: 1 + two_hosts]:
        percent, delay = idle(hosts)
        at_most(f"An idle rank's share of a core, {name}", percent, 1, "%")
        at_most(f"The next request's delay, {name}", delay, 5, "ms")

    with ThreadPoolExecutor(3) as pool:  # These only wait.
        waits = {
            f"SIGSTOP to rank {rank}, decoding": pool.submit(send, signal.SIGSTOP, rank, "decoding")
            for rank in (0, 1)
        }
        if two_hosts:
            waits["The link is cut, decoding"] = pool.submit(cut_the_link)
        for what, outcome in waits.items():
            at_most(what, outcome.result(), 30, "s")
    if not two_hosts:
        print("Two hosts were left out: making them needs root.", file=sys.stderr)
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
