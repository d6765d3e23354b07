"""Jobs under the real Slurm. They mostly wait for its scheduler, so all are submitted at once."""

import json
import os
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.clusters.harness import ASK, HI, MODEL, HttpJob, environment_of
from tests.e2e.harness import LOCKSTEP, ROOT, WORKER, copy_model, is_alive, lockstep, wait_until

SCRIPTS = ROOT / "scripts" / "slurm"
RUN = (LOCKSTEP, "run", MODEL, *ASK)
LISTEN = "--host 0.0.0.0 --port 0 --endpoint-file lockstep-$SLURM_JOB_ID.json"
SOME_GPUS = "CUDA_VISIBLE_DEVICES=GPU-b,GPU-c"
WRAP = ("--output=lockstep-%j.log", "--wrap")
REQUEST = {"method": "POST", "url": "/v1/completions", "body": HI}


class BatchJob(HttpJob):
    """Slurm starts it, so it has no `process`."""

    def __init__(self, slurm, folder, *arguments):
        super().__init__(folder, slurm)
        env = {"LOCKSTEP": str(LOCKSTEP)}
        result = slurm.run("sbatch", "--parsable", "-c1", *arguments, env=env, cwd=folder)
        assert result.returncode == 0, result.stderr
        self.id = result.stdout.strip()
        self.endpoint_file = folder / f"lockstep-{self.id}.json"
        self.log_file = folder / f"lockstep-{self.id}.log"

    def has_ended(self):
        return not self.cluster.run("squeue", "--noheader", "--job", self.id).stdout

    def wait_until_ready(self, times=1):
        wait_until(lambda: self.endpoint_file.exists() or self.has_ended(), "a server")
        assert self.endpoint_file.exists(), self.log
        return self.read_endpoint()

    def wait(self):
        """Slurm's description of the job, once it has ended."""
        wait_until(self.has_ended, "the job's end")
        return self.cluster.run("scontrol", "show", "job", self.id).stdout


@pytest.fixture(scope="module")
def jobs(slurm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    lines = [json.dumps(REQUEST | {"custom_id": str(i)}) + "\n" for i in range(5)]
    (folder / "in.jsonl").write_text("".join(lines))
    endless = copy_model(MODEL, folder / "endless", max_position_embeddings=9000)
    submissions = {
        "one node": ["--gpus-per-node=2", SCRIPTS / "serve-one-node.sbatch", endless],
        "two nodes": ["--gpus-per-node=2", SCRIPTS / "serve-nodes.sbatch", endless],
        "batch": ["-n2", SCRIPTS / "batch.sbatch", MODEL, "-i", "in.jsonl", "-o", "out.jsonl"],
        "some GPUs": ["--gres=gpu:3", *WRAP, f"{SOME_GPUS} {LOCKSTEP} serve {MODEL} {LISTEN}"],
        "srun": ["-N2", *WRAP, f"srun --mpi=pmix {WORKER} {MODEL} {LISTEN}"],
        "mpirun": ["-N2", "-n2", *WRAP, f"mpirun --allow-run-as-root {WORKER} {MODEL} {LISTEN}"],
    }
    jobs = {name: BatchJob(slurm, folder, *words) for name, words in submissions.items()}
    yield jobs
    slurm.run("scancel", *(job.id for job in jobs.values()))
    for job in jobs.values():
        job.wait()


@pytest.fixture(scope="module")
def answer():
    return json.loads(lockstep(*RUN[1:], "--dtype", "float32").stdout)["token_ids"]


@pytest.mark.parametrize("starter", ["srun", "mpirun"])
def test_workers_serve_without_the_launcher(jobs, starter):
    job = jobs[starter].wait_until_ready()
    assert job.hosts == ["node1", "node2"]
    assert job.post("/v1/completions", HI).status == 200
    job.cluster.run("scancel", job.id)


def test_ranks_stay_on_the_gpus_that_a_script_has_picked(jobs):
    job = jobs["some GPUs"].wait_until_ready()
    lists = [environment_of(pid)["CUDA_VISIBLE_DEVICES"] for pid in job.pids]
    assert lists == ["GPU-b,GPU-c"] * 2
    job.cluster.run("scancel", job.id)


def test_an_allocation_gives_the_answer_of_one_rank_or_an_explanation(
    slurm, jobs, answer, tmp_path
):
    srun = tmp_path / "srun"
    real = shutil.which("srun")
    srun.write_text(f'#!/bin/sh\n[ "$1" = --mpi=list ] && echo pmi2 || exec {real} "$@"')
    srun.chmod(0o755)
    no_pmix = ("env", f"PATH={tmp_path}:{os.environ['PATH']}")
    cases = {
        ("salloc", "-N2", "--ntasks-per-node=1", "--gpus-per-task=2"): 2 * ["node1"]
        + 2 * ["node2"],
        ("salloc", "-N2", "--gres=gpu:1", *no_pmix): ["node1", "node2"],
        ("srun", "-n1", "-w", "node2", "--gpus-per-task=2"): ["node2", "node2"],
        ("env", "SLURM_JOB_ID=999", "SLURM_JOB_NODELIST=login"): ["login"],  # Of a job long over.
    }
    refusals = {
        ("srun", "-n2"): "srun has started lockstep 2 times",
        ("salloc", "-N2", "--gpus=3"): "ask for --gpus-per-node",
    }
    with ThreadPoolExecutor(len(cases) + len(refusals)) as pool:
        refused = pool.map(lambda words: slurm.run(*words, *RUN), refusals)
        results = pool.map(lambda words: slurm.run(*words, *RUN, "--dtype", "float32"), cases)
    for result, text in zip(refused, refusals.values(), strict=True):
        assert result.returncode == 2 and text in result.stderr
    for result, hosts in zip(results, cases.values(), strict=True):
        assert result.returncode == 0, result.stderr
        assert json.loads(result.stdout)["token_ids"] == answer
        assert re.findall(r"rank \d on (\w+) \(", result.stderr) == hosts


@pytest.mark.parametrize(
    ("name", "num_ranks", "num_hosts", "how"),
    [("one node", 2, 1, []), ("two nodes", 4, 2, ["--batch", "--signal=TERM"])],
)
def test_the_scripts_serve_the_login_node_and_drain(slurm, jobs, name, num_ranks, num_hosts, how):
    job = jobs[name].wait_until_ready()
    assert (len(job.hosts), len(set(job.hosts))) == (num_ranks, num_hosts)
    assert job.endpoint["http"].startswith(f"{job.hosts[0]}:")
    assert slurm.run(LOCKSTEP, "status", "--endpoint-file", job.endpoint_file).returncode == 0
    assert job.post("/v1/completions", HI, with_key=False).status == 401
    assert job.endpoint["api_key"] not in job.log
    for pid, host in zip(job.pids, job.hosts, strict=True):
        devices = environment_of(pid)["CUDA_VISIBLE_DEVICES"].split(",")
        assert len(devices) == job.hosts.count(host)

    body = HI | {"max_tokens": 300, "ignore_eos": True, "stream": True}
    stream = job.post("/v1/completions", body)
    stream.readline()
    slurm.run("scancel", *how, job.id)
    assert b'"finish_reason":"length"' in stream.read(), job.log
    assert "ExitCode=0:0" in job.wait()
    assert not job.endpoint_file.exists()
    assert not any(map(is_alive, job.pids))


def test_the_batch_script(jobs):
    job = jobs["batch"]
    assert "JobState=COMPLETED" in job.wait(), job.log
    results = map(json.loads, job.log_file.with_name("out.jsonl").read_text().splitlines())
    assert sorted((r["custom_id"], r["response"]["status_code"]) for r in results) == [
        (str(i), 200) for i in range(5)
    ]


def test_ranks_under_srun_end_with_the_launcher(slurm, tmp_path):
    # The shell keeps the allocation, whose end would kill them anyway.
    script = 'echo $BASHPID >"$0"; exec "$@"'
    program = ("salloc", "-N2", "bash", "-c", f"({script}); read", tmp_path / "pid", LOCKSTEP)
    job = slurm.serve(tmp_path, "serve", MODEL, program=program, stdin=subprocess.PIPE)
    os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, job.pids)), "the orphans to exit")
    assert job.process.poll() is None
    job.process.stdin.close()
