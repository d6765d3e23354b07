"""Jobs on the hosts of a hostfile, under the real mpirun."""

import json
import os
import re
import shlex
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.clusters.harness import ASK, FAR, HI, MODEL, NEAR, Cluster, environment_of, remote_shell
from tests.e2e.harness import (
    LOCKSTEP,
    TIMEOUT,
    WORKER,
    assert_refused,
    descendants,
    is_alive,
    lockstep,
    wait_until,
)

SECRETS = {"HF_TOKEN": "secret-1", "NCCL_DEBUG_FILE": "secret 2", "ASKED_FOR": "secret-3"}


def test_four_ranks_on_two_hosts_give_the_answer_of_one(two_hosts, tmp_path):
    alone = json.loads(lockstep("run", MODEL, "--dtype", "float32", *ASK).stdout)
    hostfile = tmp_path / "hosts"
    hostfile.write_bytes(f"\ufeff# Both\r\nroot@{FAR} slots=2\r\n\r\n{NEAR}\r\n{NEAR}\r\n".encode())
    flags = ("--hostfile", hostfile, "--dtype", "float32")
    result = two_hosts.run(LOCKSTEP, "run", MODEL, *flags, *ASK)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == alone | {
        "logprobs": pytest.approx(alone["logprobs"], abs=2e-4)
    }
    near = os.uname().nodename  # The launcher's own host comes first.
    assert re.findall(r" \[rank0 \S+] rank \d on (\S+)", result.stderr) == [near, near, FAR, FAR]


def test_deterministic_ranks_on_two_hosts_give_the_bits_of_one(two_hosts):
    alone = lockstep("run", MODEL, "--deterministic", *ASK)
    flags = ("--deterministic", "--hosts", f"{NEAR}:1,{FAR}:2", "--tensor-split", "1,2,1")
    result = two_hosts.run(LOCKSTEP, "run", MODEL, *flags, *ASK)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == json.loads(alone.stdout)


def test_a_server_on_another_host(two_hosts, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    flags = ["--hosts", f"{FAR}:2", "--chat-template", "chat.jinja", "--max-restarts", 1]
    flags += ["-x", "ASKED_FOR", "-x", "GIVEN=a b", "--launcher-args", "--tag-output -x MORE=1"]
    env = SECRETS | {"NOT_ASKED_FOR": "1", "CUDA_VISIBLE_DEVICES": "7"}
    job = two_hosts.serve(tmp_path, os.path.relpath(MODEL, tmp_path), *flags, env=env, cwd=tmp_path)
    assert job.hosts == [FAR, FAR]
    assert f"HTTP on {FAR}:" in job.log
    assert job.post("/v1/completions", HI).status == 200
    assert job.post("/v1/completions", HI, with_key=False).status == 401

    far = environment_of(job.pids[1])
    assert far.items() >= (SECRETS | {"GIVEN": "a b", "MORE": "1"}).items()
    assert not far.keys() & {"NOT_ASKED_FOR", "CUDA_VISIBLE_DEVICES"}
    shown = [Path(f"/proc/{pid}/cmdline").read_text() for pid in descendants(job.process.pid)]
    assert any("orted" in line or "prted" in line for line in shown)
    for text in *shown, job.log:
        assert "secret" not in text and job.endpoint["api_key"] not in text

    first, first_pids = job.endpoint, job.pids
    os.kill(job.pids[1], signal.SIGKILL)
    job.wait_until_ready(times=2)
    assert "rank 1" in job.log.partition("ready:")[2].partition("(restart 1 of 1)")[0]
    assert job.endpoint | {"ranks": None} == first | {"ranks": None}
    assert not any(map(is_alive, first_pids))
    assert job.post("/v1/completions", HI).status == 200

    processes = descendants(job.process.pid)
    job.process.kill()
    wait_until(lambda: not any(map(is_alive, [*processes, *job.pids])), "the orphans to exit")


def test_restarts_run_out(two_hosts, tmp_path):
    job = two_hosts.serve(tmp_path, MODEL, "-np", 2, "--max-restarts", 1)
    for times in 1, 2:
        job.wait_until_ready(times)
        os.kill(descendants(job.process.pid)[0], signal.SIGKILL)  # mpirun.
    assert job.process.wait(TIMEOUT) == 1
    assert job.log.endswith("the job died while serving: mpirun was killed by signal 9\n")
    assert not job.endpoint_file.exists()


def test_eight_jobs_come_up_together_and_none_shares_a_port(two_hosts, tmp_path):
    flags = (MODEL, "-np", 2, "--max-restarts", 3)
    jobs = [two_hosts.serve(tmp_path / str(i), *flags, wait=False) for i in range(8)]
    for job in jobs:
        assert job.wait_until_ready().post("/v1/completions", HI).status == 200
    port = jobs[0].endpoint["http"].partition(":")[2]
    assert_refused(two_hosts.run(LOCKSTEP, "serve", *flags, "--port", port), 1, port)
    for job in jobs:
        job.process.terminate()
    for job in jobs:
        assert job.process.wait(TIMEOUT) == 0
        assert "restart" not in job.log


def test_a_host_that_cannot_take_part_is_named(two_hosts, tmp_path):
    near_only = Path(two_hosts.env["NEAR_ONLY"])
    model = shutil.copytree(MODEL, near_only / "model")
    program = shutil.copy(LOCKSTEP, near_only)
    (near_only / WORKER.name).symlink_to(WORKER)
    ssh = tmp_path / "refused"
    ssh.write_text("#!/bin/sh\necho 'Permission denied' >&2; exit 255")
    ssh.chmod(0o755)
    flags = ("--hosts", f"{NEAR},{FAR}", "--port", 0)

    def serve(program, model, *more, cluster=two_hosts, **env):
        return cluster.run(program, "serve", model, *flags, *more, env=env)

    with Cluster("with-two-hosts") as cut, ThreadPoolExecutor(5) as pool:
        assert cut.run("ip", "link", "set", "near", "down").returncode == 0
        no_model = pool.submit(serve, LOCKSTEP, model)
        no_program = pool.submit(serve, program, MODEL)
        no_login = pool.submit(serve, LOCKSTEP, MODEL, **remote_shell(ssh))
        silent = pool.submit(serve, LOCKSTEP, MODEL, "--launch-timeout", 1, cluster=cut)
    assert_refused(no_model.result(), 2, f"{FAR} cannot read {model}")
    assert_refused(no_program.result(), 2, f"{FAR} cannot read {near_only / WORKER.name}")
    assert_refused(no_login.result(), 1, f"cannot start a rank on {FAR} (Permission denied)")
    assert_refused(silent.result(), 1, FAR)


def test_ranks_that_never_meet_are_given_up(tmp_path):
    mpirun = tmp_path / "mpirun"
    mpirun.write_text("#!/bin/sh\nexec sleep 1000")
    mpirun.chmod(0o755)
    env = os.environ | {"LOCKSTEP_MPIRUN": str(mpirun)}
    result = lockstep("serve", MODEL, "-np", 2, "--port", 0, "--launch-timeout", 1, env=env)
    assert_refused(result, 1, "did not meet within the --launch-timeout of 1 s")


def test_a_dry_run_shows_a_command_and_no_secret(two_hosts, tmp_path):
    folder = tmp_path / "it's $a model"
    shutil.copytree(MODEL, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    flags = ["--hosts", f"{NEAR}:2,{FAR}:4", "-np", 3, "--api-key", "secret-4", "-x", "A=secret-5"]
    # No host has the memory, but that is for its ranks to say.
    flags += ["--endpoint-file", "out.json", "--memory-limit", "1MiB", "--dry-run"]
    result = two_hosts.run(LOCKSTEP, "serve", folder, *flags, env=SECRETS, cwd=tmp_path)
    *table, command = result.stdout.splitlines()
    assert table == [f"ranks 0-1 on {NEAR}", f"rank 2 on {FAR}"]
    assert "secret" not in result.stdout + result.stderr
    assert "mpirun --allow-run-as-root" in command
    expected = {f"{NEAR}:2,{FAR}:1", "A", "HF_TOKEN", "LOCKSTEP_API_KEY", str(folder)}
    assert expected | {f"--endpoint-file={tmp_path}/out.json"} < set(shlex.split(command))


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--hosts localhost:2 -np 3", "use -np 2, or give them more with HOST:N"),
        ("--hosts localhost --hostfile hosts", "give only one"),
        ("--hostfile=", "the value is empty"),
        ("--host localhost:2,localhost:2", "list the ranks' hosts in --hosts"),
        ("--launcher srun", "under sbatch or salloc"),
        ("-x A,B", "NAME or NAME=VALUE"),
        ("-x LOCKSTEP_API_KEY=key", "use --api-key"),
    ],
)
def test_bad_cluster_flags_get_one_line(flags, text):
    assert_refused(lockstep("serve", MODEL, "--port", 0, *flags.split()), 2, text)


def test_an_unwritable_tmpdir_gets_one_line():
    unwritable = os.environ | {"TMPDIR": f"{__file__}/tmp"}
    result = lockstep("serve", MODEL, "-np", 2, "--port", 0, env=unwritable)
    assert_refused(result, 1, "set TMPDIR")
