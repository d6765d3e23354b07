"""However a job fails, it says why in one line, tells its clients, and leaves nothing behind.

Most of these wait for a deadline, so the `scenario` tests all start together, on threads.
"""

import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from tests.clusters.harness import FAR, NEAR, Cluster, HttpJob
from tests.e2e.harness import (
    EMULATED,
    LOCKSTEP,
    MODELS,
    MPIRUN,
    TIMEOUT,
    WORKER,
    copy_model,
    descendants,
    is_alive,
    kill_all,
    popen_here,
    wait_or_kill,
    wait_until,
)

HOST = socket.gethostname()
MODEL = MODELS / "smollm2"
BARE_MPIRUN = (*MPIRUN, "--bind-to", "none", "--mca", "pml", "ob1")
DEADLINE = 2
SMALL = ("--load-format", "dummy", "--threads", 1, "--max-num-seqs", 2)
ENDLESS = {"prompt": "Hi", "max_tokens": 100_000, "ignore_eos": True, "stream": True}


def roomy_model(folder):
    return copy_model(MODEL, folder / "model", max_position_embeddings=200_000)


class WatchedJob(HttpJob):
    """Lasts for a `with` block. `command` is all of the command line but the port and the file."""

    def __init__(self, folder, *command, cluster=None, env=None):
        super().__init__(folder, cluster)
        self._temporary = folder / "tmp"
        self._temporary.mkdir()
        self._processes = []
        env = {"OMPI_MCA_orte_tmpdir_base": str(self._temporary)} | (env or {})
        self.start(cluster.popen if cluster else popen_here, *command, "--port=0", env=env)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        kill_all(self._processes)
        wait_or_kill(self.process)

    def wait_for(self, text, times=1):
        super().wait_for(text, times)
        self._processes = descendants(self.process.pid)
        if self.endpoint_file.exists():
            self._processes += self.read_endpoint().pids

    def pid(self, rank):
        mark = f"OMPI_COMM_WORLD_RANK={rank}".encode()
        for pid in self._processes:
            if mark in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                return pid
        raise AssertionError(f"rank {rank} is missing")

    def segments(self):
        """Open MPI's files of shared memory."""
        lines = Path(f"/proc/{self.pid(0)}/maps").read_text().splitlines()
        return {Path(line.split()[5]) for line in lines if "/dev/shm/" in line}

    def complete(self, body):
        return closing(self.post("/v1/completions", body))

    def end(self):
        """The exit code, once every process is gone."""
        exit_code = self.process.wait(TIMEOUT)
        wait_until(lambda: not any(map(is_alive, self._processes)), "the processes to exit")
        assert not list(self._temporary.glob("*/*"))
        return exit_code

    def assert_fails_with(self, verdict):
        assert self.end() not in (0, None)
        prefixes = ("lockstep: ", "lockstep-worker: ")
        (line,) = [line for line in self.log.splitlines() if line.startswith(prefixes)]
        assert verdict in line, self.log
        return line


def serve(folder, model, *flags, **options):
    return WatchedJob(folder, LOCKSTEP, "serve", model, *SMALL, *flags, **options)


def serve_bare(folder, model, *flags, mpirun=("-np", 3), **options):
    """This mpirun ends no rank for another's sake, so each must exit by itself."""
    lenient = ("--mca", "orte_abort_on_non_zero_status", 0, "--enable-recovery")
    return WatchedJob(
        folder, *BARE_MPIRUN, *lenient, *mpirun, WORKER, model, *SMALL, *flags, **options
    )


def last_event(stream):
    events = [line for line in stream.read().decode().splitlines() if line.startswith("data: {")]
    return json.loads(events[-1].removeprefix("data: "))


def assert_told(stream, verdict):
    error = last_event(stream)["error"]
    assert error["code"] == 503
    assert verdict in error["message"]


def kill(folder, victim, state, how=signal.SIGKILL, cause="was killed (SIGKILL"):
    if state == "loading":
        sizes = {"hidden_size": 1152, "intermediate_size": 4096, "num_hidden_layers": 16}
        model, flags = copy_model(MODEL, folder / "model", **sizes), ("--quantization", "nf4")
    else:
        model, flags = roomy_model(folder), ()
    if how == signal.SIGSTOP:
        flags += ("--step-timeout-seconds", DEADLINE)
    with serve(folder, model, "-np", 2, *flags) as job:
        job.wait_for("rank 1 on" if state == "loading" else "ready:")
        segments = job.segments()
        strike = partial(os.kill, job.process.pid if victim == "launcher" else job.pid(victim), how)
        verdict = f"rank {victim} on {HOST} {cause}"
        if state == "decoding":
            with job.complete(ENDLESS) as stream:
                stream.readline()
                strike()
                if victim == 1:
                    assert_told(stream, verdict)
        else:
            strike()

        if victim == "launcher":
            job.end()
        else:
            job.assert_fails_with(verdict)
            assert job.process.returncode == 1
            assert not job.endpoint_file.exists()
        assert ("ready:" in job.log) == (state != "loading")
        assert segments
        assert not any(map(Path.exists, segments))


def the_only_rank_freezes(folder):
    with serve(folder, MODEL, "--step-timeout-seconds", DEADLINE) as job:
        job.wait_for("ready:")
        time.sleep(DEADLINE)  # To be idle is not to be silent.
        assert job.process.poll() is None
        os.kill(*descendants(job.process.pid), signal.SIGSTOP)
        job.assert_fails_with(f"rank 0 on {HOST} has been silent")
        assert not job.endpoint_file.exists()


def ranks_need_no_help_from_mpirun(folder, victim):
    with serve_bare(folder, MODEL, "--step-timeout-seconds", DEADLINE) as job:
        job.wait_for("ready:")
        os.kill(job.pid(victim), signal.SIGSTOP)
        job.end()
        assert job.log.count("lockstep-worker: ") == 1
        assert f"rank {victim} on {HOST} has been silent" in job.log
        assert not job.endpoint_file.exists()


def across_hosts(folder, harm, verdict):
    flags = ("--hosts", f"{NEAR}:1,{FAR}:2", "--step-timeout-seconds", DEADLINE + 1)
    with (
        Cluster("with-two-hosts") as cluster,
        serve(folder, roomy_model(folder), *flags, cluster=cluster) as job,
    ):
        job.wait_for("ready:")
        with job.complete(ENDLESS) as stream:
            stream.readline()
            harm(cluster, job)
            assert_told(stream, verdict)
        job.assert_fails_with(verdict)
        assert "Segmentation fault" not in job.log


def the_launcher_is_cut_off(folder):
    flags = ("--hosts", f"{FAR}:2", "--step-timeout-seconds", DEADLINE)
    env = {"OMPI_MCA_orte_tmpdir_base": str(folder)}  # A cut-off daemon leaves its folder.
    with (
        Cluster("with-two-hosts") as cluster,
        serve(folder, MODEL, *flags, cluster=cluster, env=env) as job,
    ):
        job.wait_for("ready:")
        cluster.run("ip", "link", "set", "near", "down")
        job.assert_fails_with(FAR)


def a_slow_step_finishes(folder):
    flags = ("-np", 2, "--max-num-batched-tokens", 200_000, "--step-timeout-seconds", DEADLINE)
    with serve(folder, roomy_model(folder), *flags) as job:
        job.wait_for("ready:")
        seconds, length = 0, 2000
        while seconds < 1.25 * DEADLINE:  # Whatever the speed of this machine.
            start = time.monotonic()
            length = length * 3 // 2
            with job.complete({"prompt": [length % 200] * length, "max_tokens": 1}) as response:
                assert response.status == 200, response.read()
            seconds = time.monotonic() - start


def rest_and_suspension_are_no_failure(folder):
    with serve(folder, MODEL, "-np", 2, "--step-timeout-seconds", DEADLINE) as job:
        job.wait_for("ready:")
        for how in signal.SIGSTOP, signal.SIGCONT:
            for rank in 0, 1:
                os.kill(job.pid(rank), how)
            time.sleep(1.25 * DEADLINE)
        with job.complete({"prompt": "Hi"}) as response:
            assert response.status == 200
        job.process.terminate()
        assert job.end() == 0
        assert "lockstep: " not in job.log


def sigterm_drains(folder, ranks):
    model = roomy_model(folder)
    bare = (*BARE_MPIRUN, "-np", 2, WORKER, model, *SMALL)
    with WatchedJob(folder, *bare) if ranks else serve(folder, model, "-np", 2) as job:
        job.wait_for("ready:")
        with job.complete(ENDLESS | {"max_tokens": 300}) as stream:
            stream.readline()
            for pid in [*map(job.pid, ranks)] or [job.process.pid]:
                os.kill(pid, signal.SIGTERM)
            assert last_event(stream)["choices"][0]["finish_reason"] == "length"
        assert job.end() == 0
        assert not job.endpoint_file.exists()


def two_workers(folder, first, second, *flags):
    ranks = ("-np", 1, WORKER, *first, "--port=0", *flags, ":", "-np", 1, WORKER, *second, *flags)
    return WatchedJob(folder, *BARE_MPIRUN, *ranks)


def a_stuck_rank_is_named(folder):
    stuck = copy_model(MODEL, folder / "model")
    (stuck / "config.json").unlink()
    os.mkfifo(stuck / "config.json")  # As a file server that has stopped answering.
    flags = ("--step-timeout-seconds", DEADLINE, "--distributed-timeout-seconds", 2 * DEADLINE)
    with two_workers(folder, [MODEL], [stuck], *flags) as job:
        line = job.assert_fails_with(f"rank 1 on {HOST} made no progress")
        assert "while fetching the model" in line


def a_rank_that_never_joins(folder):
    flags = ("--step-timeout-seconds", 1, "--distributed-timeout-seconds", 1)
    absent = ("-np", 1, "sleep", TIMEOUT, ":")
    with WatchedJob(folder, *BARE_MPIRUN, *absent, "-np", 1, WORKER, MODEL, *flags) as job:
        job.assert_fails_with("has waited 1s for the others to join")


def gpus_hang(folder):
    if not EMULATED.exists():
        pytest.skip("built without the CUDA toolkit")
    env = {
        "LD_LIBRARY_PATH": str(EMULATED),
        "CUDA_VISIBLE_DEVICES": "0,1",
        "LOCKSTEP_EMULATED_FAULT": "nccl_stall:100",
    }
    flags = ("--max-model-len", 64, "--max-num-batched-tokens", 32)
    flags += ("-np", 2, "--step-timeout-seconds", DEADLINE)
    with serve(folder, MODELS / "qwen3", *flags, env=env) as job:
        job.wait_for("ready:")
        verdict = f"the GPUs of rank 0 on {HOST} and rank 1 on {HOST} made no progress"
        with job.complete(ENDLESS | {"max_tokens": 50}) as stream:
            assert_told(stream, verdict)
        job.assert_fails_with(verdict)


def options_differ(folder):
    first = (MODEL, "--max-model-len", "1k", "--threads", 1)
    second = (MODEL, "--max-model-len", 1000, "--threads", 2, "--max-num-seqs", 8)
    with two_workers(folder, first, second) as job:
        job.assert_fails_with(f'rank 1: --max-num-seqs is "8", but left out for rank 0 on {HOST}')
        assert job.process.returncode == 2


def splits_differ(folder):
    with two_workers(folder, [MODEL, "-ts", "3,1"], [MODEL, "-ts", "2,1"]) as job:
        job.assert_fails_with('rank 1: --tensor-split is "2,1", but "3,1" for rank 0')


def configs_differ(folder):
    other = copy_model(MODEL, folder / "model", rms_norm_eps=0.5, transformers_version="0")
    with two_workers(folder, [MODEL], [other]) as job:
        job.assert_fails_with('rank 1: "rms_norm_eps" in config.json is 0.5, but')


def weights_differ(folder):
    other = copy_model(MODEL, folder / "model")
    weights = other / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-20_000] + bytes(20_000))
    with two_workers(folder, [MODEL], [other]) as job:
        assert "with checksum" in job.assert_fails_with('rank 1: the tensor "model.')


SILENT = {"how": signal.SIGSTOP, "cause": "has been silent"}
# Those that wait the longest come first.
SCENARIOS = {
    "the only rank freezes": the_only_rank_freezes,
    "the link is cut": partial(
        across_hosts,
        harm=lambda cluster, _: cluster.run("ip", "link", "set", "near", "down"),
        verdict=f"rank 1 on {FAR} and rank 2 on {FAR} have been silent",
    ),
    "the launcher is cut off": the_launcher_is_cut_off,
    "a slow step finishes": a_slow_step_finishes,
    "rest and suspension are no failure": rest_and_suspension_are_no_failure,
    "a stuck rank is named": a_stuck_rank_is_named,
    "GPUs hang": gpus_hang,
    "rank 0 is stopped": partial(kill, victim=0, state="idle", **SILENT),
    "rank 1 is stopped": partial(kill, victim=1, state="decoding", **SILENT),
    "rank 0 is stopped, and mpirun does nothing": partial(ranks_need_no_help_from_mpirun, victim=0),
    "rank 2 is stopped, and mpirun does nothing": partial(ranks_need_no_help_from_mpirun, victim=2),
    "a rank never joins": a_rank_that_never_joins,
    "a rank on another host is killed": partial(
        across_hosts,
        harm=lambda _, job: os.kill(job.pid(2), signal.SIGKILL),
        verdict=f"rank 2 on {FAR} was killed",
    ),
    **{
        f"{name} is killed while {state}": partial(kill, victim=victim, state=state)
        for name, victim in [("the launcher", "launcher"), ("rank 0", 0), ("rank 1", 1)]
        for state in ("loading", "idle", "decoding")
    },
    "a rank crashes": partial(
        kill, victim=1, state="decoding", how=signal.SIGBUS, cause="crashed with SIGBUS"
    ),
    "SIGTERM to the launcher drains": partial(sigterm_drains, ranks=[]),
    "SIGTERM to a bare follower drains": partial(sigterm_drains, ranks=[1]),
    "options differ": options_differ,
    "splits differ": splits_differ,
    "configs differ": configs_differ,
    "weights differ": weights_differ,
}


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    names = [
        item.callspec.params["name"]
        for item in request.session.items
        if item.module is request.module
    ]
    with ThreadPoolExecutor(12) as pool:
        yield {name: pool.submit(SCENARIOS[name], tmp_path_factory.mktemp("job")) for name in names}


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(outcomes, name):
    outcomes[name].result()
