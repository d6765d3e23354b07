"""`lockstep doctor`, and how ranks take their GPUs and cores."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.clusters.harness import FAR, NEAR, may_make_namespaces, remote_shell
from tests.e2e.harness import (
    EMULATED,
    LOCKSTEP,
    MODELS,
    MPIRUN,
    TIMEOUT,
    WORKER,
    assert_refused,
    lockstep,
    needs_emulator,
    wait_until,
)

MODEL = MODELS / "qwen3"
SMALL = ("--max-model-len", 64, "--max-num-seqs", 1, "--max-num-batched-tokens", 8)
GPUS = {"LD_LIBRARY_PATH": str(EMULATED), "CUDA_VISIBLE_DEVICES": "0,1,2"}
GPU_0, GPU_1 = "GPU-67707530", "GPU-67707531"  # How the emulator's UUIDs start.


def run(*command, **variables):
    words = list(map(str, command))
    env = os.environ | variables
    return subprocess.run(words, capture_output=True, text=True, timeout=TIMEOUT, env=env)


def report_of(result):
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1), result.stderr
    return report


def doctor(*flags, **variables):
    return report_of(run(LOCKSTEP, "doctor", "--json", *flags, **variables))


def errors(report):
    found = [finding for finding in report["findings"] if finding["severity"] == "error"]
    assert report["ok"] == (not found)
    return [f"{finding['problem']} => {finding['fix']}" for finding in found]


def all_reduces(report):
    return [(r["all_reduce"]["outcome"], r["all_reduce"]["transport"]) for r in report["ranks"]]


def side_by_side(function, cases):
    with ThreadPoolExecutor(len(cases)) as pool:
        return list(pool.map(function, cases))


def test_it_needs_no_gpu_and_no_model():
    result = lockstep("doctor", "-np", 2)
    assert result.returncode == 0, result.stdout
    assert re.search(r"Host \S+\n  lockstep +\d.*\n  MPI +Open MPI", result.stdout)
    assert "All-reduce: correct on 2 ranks, over shared memory" in result.stdout
    assert re.search(r"512 tokens +8\.0 MiB +[\d.]+ [um]s", result.stdout)


def test_a_bad_model_is_a_finding_beside_the_rest(tmp_path):
    cut = shutil.copytree(MODEL, tmp_path / "cut")
    os.truncate(cut / "model.safetensors", 5000)
    cases = [(cut,), (tmp_path / "absent",), (MODEL, "--memory-limit", "1MiB")]
    for report, text in zip(
        side_by_side(lambda flags: doctor(*flags), cases),
        ["model.safetensors", "absent", "does not fit"],
        strict=True,
    ):
        (error,) = errors(report)
        assert text in error
        assert len(report["ranks"]) == 1


def test_without_mpirun_it_still_examines_this_host(tmp_path):
    report = doctor("-np", 2, LOCKSTEP_MPIRUN="mpirun", PATH=str(tmp_path))
    (error,) = errors(report)
    assert re.match("cannot start mpirun.* => install Open MPI", error)
    assert len(report["ranks"]) == 1


@needs_emulator
def test_it_examines_every_gpu_of_the_inherited_list():
    report = doctor(**GPUS | {"CUDA_VISIBLE_DEVICES": f"{GPU_1},5,{GPU_0}"})
    assert errors(report) == []
    gpus = [rank["gpu"] for rank in report["ranks"]]
    assert [gpu["claim"]["uuid"][:12] for gpu in gpus] == [GPU_1, "GPU-67707535", GPU_0]
    assert gpus[0]["peers"] == [{"rank": 1, "path": "pcie"}, {"rank": 2, "path": "nvlink"}]
    assert all(re.fullmatch(r"\d+(\.\d+)+", text) for text in gpus[0]["versions"].values())
    assert all_reduces(report) == [("correct", "NCCL")] * 3


@needs_emulator
def test_what_is_wrong_with_gpus_is_found():
    fault = "LOCKSTEP_EMULATED_FAULT"
    cases = [
        ({fault: "nccl_freeze"}, "error", "did not answer within 1s.* => set NCCL_P2P_DISABLE=1"),
        ({fault: "nccl_scramble"}, "error", "wrong values"),
        ({fault: "no_peers"}, "warning", "no peer access"),
        ({"LOCKSTEP_EMULATED_DRIVER": "11080"}, "error", "supports CUDA 11.8.* => upgrade"),
        ({"LOCKSTEP_EMULATED_FREE_MEMORY": str(3 << 30)}, "warning", "hold 1.0 GiB of rank 0"),
        ({"CUDA_VISIBLE_DEVICES": "4"}, "error", "a rank has no GPU"),
    ]

    def examine(case):
        timeout = 1 if "nccl_freeze" in case[0].values() else TIMEOUT
        return doctor("-np", 2, "--distributed-timeout-seconds", timeout, **GPUS | case[0])

    for (_, severity, pattern), report in zip(cases, side_by_side(examine, cases), strict=True):
        lines = [f"{f['severity']}: {f['problem']} => {f['fix']}" for f in report["findings"]]
        assert any(re.match(f"{severity}: .*{pattern}", line) for line in lines), lines
        assert len(errors(report)) == (severity == "error")


@needs_emulator
@pytest.mark.parametrize(
    ("devices", "text"),
    [
        (f"1,{GPU_1}", f"ranks 0 and 1 are both on {GPU_1}"),
        ("MIG-67707530,MIG-67707531", "rank 0 has a MIG slice"),
    ],
)
def test_gpus_that_nccl_cannot_join_are_refused(devices, text):
    command = (LOCKSTEP, "run", MODEL, *SMALL, "-np", 2, "--prompt", "Hi")
    assert_refused(run(*command, **GPUS | {"CUDA_VISIBLE_DEVICES": devices}), 2, text)


@needs_emulator
@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="needs CPUs 0 and 1")
def test_ranks_sit_on_the_nodes_of_a_mock_topology(tmp_path):
    """CPU 0 is node 0 and CPU 1 is node 1; GPU 0 is on node 1 and GPU 1 on node 0."""
    if not may_make_namespaces():
        pytest.skip("needs root, to mount a mock of sysfs")
    files = {"system/cpu/online": "0-1", "system/node/online": "0-1"}
    for i in 0, 1:
        files[f"system/node/node{i}/cpulist"] = str(i)
        files[f"pci/0000:0{i}:00.0/numa_node"] = str(1 - i)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    script = """mount --bind "$0/system" /sys/devices/system &&
                mount --bind "$0/pci" /sys/bus/pci/devices && exec taskset -c 0,1 "$@" """
    command = ("unshare", "--mount", "sh", "-c", script, tmp_path, LOCKSTEP, "doctor", "--json")

    def masks(device):
        report = report_of(run(*command, MODEL, *SMALL, "-np", 2, "--device", device, **GPUS))
        return [rank["cpu"]["cpus"] for rank in report["ranks"]]

    assert side_by_side(masks, ["cpu", "cuda"]) == [["0", "1"], ["1", "0"]]


def test_two_hosts_are_examined_and_reduce_together(two_hosts, tmp_path):
    hostfile = tmp_path / "hosts"
    hostfile.write_text(f"{NEAR} slots=1\n{FAR} slots=2\n")
    report = report_of(two_hosts.run(LOCKSTEP, "doctor", MODEL, "--hostfile", hostfile, "--json"))
    assert errors(report) == []
    assert [rank["host"]["name"] == FAR for rank in report["ranks"]] == [False, True, True]
    assert all_reduces(report) == [("correct", "MPI")] * 3


def test_a_host_that_lacks_the_model_is_named(two_hosts):
    """The two hosts share all files but those in /dev/shm."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        model = shutil.copytree(MODEL, f"{folder}/model")
        result = two_hosts.run(LOCKSTEP, "doctor", model, "--hosts", f"{NEAR},{FAR}")
    assert result.returncode == 1
    assert f"error on {FAR}: the model is not at {model}\n  fix: copy it" in result.stdout


def test_a_host_that_cannot_be_reached_is_named(two_hosts):
    command = (LOCKSTEP, "doctor", "--hosts", f"{NEAR},{FAR}", "--json")
    report = report_of(two_hosts.run(*command, env=remote_shell("false")))
    (error,) = errors(report)
    assert FAR in error
    assert len(report["ranks"]) == 1


@pytest.fixture(scope="module")
def in_sbatch(slurm, tmp_path_factory):
    """The results of commands that one batch script of two tasks has run, by name."""
    folder = tmp_path_factory.mktemp("sbatch")
    srun = ("srun", "--overlap", "--kill-on-bad-exit")
    serve = (WORKER, MODEL, *SMALL, "--port", 0)
    examine = (WORKER, "--doctor")  # It joins its world as a server does, but ends by itself.
    gpus = ("env", f"LD_LIBRARY_PATH={EMULATED}")
    commands = {
        "none": (*srun, "--mpi=none", *serve),
        "pmi2": (*srun, "--mpi=pmi2", *serve),
        "plain": examine,
        "mpirun": (*MPIRUN, "--mca", "pml", "ob1", "-np", 1, *examine),
        "separate": (*srun, "--mpi=none", *examine, "-np", 1),
    }
    if EMULATED.exists():  # On CPUs these servers would start, and stay.
        commands |= {
            "per-task": (*gpus, *srun, "--mpi=pmix", "--gpus-per-task=1", *serve),
            "bound": (*gpus, *srun, "--mpi=pmix", "--gpu-bind=single:1", *serve),
            "doctor": (*gpus, LOCKSTEP, "doctor", "--json"),
        }
    lines = [
        f"(timeout {TIMEOUT} {shlex.join(map(str, words))} >{name}.out 2>{name}.err; "
        f"echo $? >{name}.code) &"
        for name, words in commands.items()
    ]
    script = "\n".join([*lines, "wait", "touch done"])
    allocation = ("--nodes=1", "--ntasks=2", "--gpus-per-node=3")
    submitted = slurm.run("sbatch", *allocation, "--wrap", script, cwd=folder)
    assert submitted.returncode == 0, submitted.stderr
    wait_until((folder / "done").exists, "the batch script")

    def result(name):
        code, out, err = ((folder / f"{name}.{end}").read_text() for end in ("code", "out", "err"))
        return subprocess.CompletedProcess(name, int(code), out, err)

    return {name: result(name) for name in commands}


def assert_explained_once(result, pattern):
    assert result.returncode != 0
    (line,) = [line for line in result.stderr.splitlines() if "lockstep-worker:" in line]
    assert re.search(pattern, line)


@pytest.mark.parametrize("plugin", ["none", "pmi2"])
def test_worlds_of_one_are_explained(in_sbatch, plugin):
    assert_explained_once(in_sbatch[plugin], "2 tasks, but each is a world of one.*--mpi=pmix")


@pytest.mark.parametrize(("name", "num_worlds"), [("plain", 1), ("mpirun", 1), ("separate", 2)])
def test_a_world_of_one_that_is_meant_is_left_alone(in_sbatch, name, num_worlds):
    assert in_sbatch[name].returncode == 0, in_sbatch[name].stderr
    assert in_sbatch[name].stdout.count('"rank":0') == num_worlds


@needs_emulator
def test_gpus_bound_to_tasks_are_explained(in_sbatch):
    assert_explained_once(in_sbatch["per-task"], "--gpus-per-task=1 hides.*--gpus-per-node")
    assert_explained_once(in_sbatch["bound"], "--gpu-bind=single:1 hides.*--gpus-per-node")


@needs_emulator
def test_it_takes_the_gpus_of_an_allocation(in_sbatch):
    report = report_of(in_sbatch["doctor"])
    assert errors(report) == []
    assert all_reduces(report) == [("correct", "NCCL")] * 3
