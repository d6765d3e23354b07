"""The real programs on emulated GPUs: the choice of device, and what goes wrong with one."""

import json
import os
import signal
import socket

import grpc
import pytest

from tests.e2e.harness import (
    EMULATED,
    MODELS,
    MPIRUN,
    TIMEOUT,
    WORKER,
    assert_refused,
    descendants,
    is_alive,
    lockstep,
    needs_emulator,
)

pytestmark = needs_emulator

MODEL = MODELS / "qwen3"
SMALL = ("--max-model-len", 64, "--max-num-seqs", 2, "--max-num-batched-tokens", 32)
REQUEST = ("--raw", "--prompt", "Once upon a time", "--max-tokens", 6, "--temperature", 0, "--json")


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(EMULATED))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


def run(*flags):
    return lockstep("run", MODEL, *SMALL, *REQUEST, *flags)


def assert_same_answer(result, expected, tolerance):
    assert result.returncode == 0, result.stderr
    logprobs = pytest.approx(expected["logprobs"], abs=tolerance)
    assert json.loads(result.stdout) == expected | {"logprobs": logprobs}


@pytest.fixture(scope="module")
def on_cpu():
    return json.loads(run("--device", "cpu", "--dtype", "float32").stdout)


@pytest.mark.parametrize("flags", [(), ("--enforce-eager",)])
def test_auto_takes_the_gpus(on_cpu, flags):
    result = run("-np", 2, "--dtype", "float32", *flags)
    assert "--device auto chose CUDA" in result.stderr
    assert_same_answer(result, on_cpu, 2e-4)


def test_ranks_stay_inside_the_inherited_list(serve):
    server = serve(MODEL, *SMALL, "-np", 2, env={"CUDA_VISIBLE_DEVICES": "5,3,1"})
    assert [rank["device"] for rank in server.endpoint["ranks"]] == ["5", "3"]
    assert server.stop() == 0


def test_auto_says_why_it_takes_the_cpu(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_EMULATED_GPUS", "0")
    result = run()
    assert result.returncode == 0
    assert "chose the CPU: the NVIDIA driver shows no GPU" in result.stderr
    assert_refused(run("--device", "cuda"), 2, "no GPU")


def test_auto_warns_if_it_cannot_use_a_gpu_that_is_there(monkeypatch, tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(EMULATED / "libcuda.so.1")
    (tmp_path / "liblockstep_cuda.so").write_text("not a library")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    result = run()
    assert result.returncode == 0
    assert "warning: --device auto chose the CPU: this host has an NVIDIA driver" in result.stderr


@pytest.mark.parametrize(
    ("setting", "value", "exit_code", "text"),
    [
        ("GPUS", "1", 2, "2 ranks need a GPU each, but only 1 can be seen; use -np 1"),
        ("ARCH", "75", 1, "is sm_75; lockstep needs sm_80"),
        ("DRIVER", "11080", 1, "the NVIDIA driver supports CUDA 11.8"),
        ("FREE_MEMORY", str(512 << 20), 3, "has 512.0 MiB free"),
        ("FAULT", "nccl_init", 1, "NCCL did not connect the ranks within 1s"),
        ("FAULT", "nccl_freeze", 1, "NCCL_P2P_DISABLE=1"),
        ("FAULT", "nccl_scramble", 1, "wrong values"),
    ],
)
def test_an_unfit_machine_gets_one_line(monkeypatch, setting, value, exit_code, text):
    monkeypatch.setenv(f"LOCKSTEP_EMULATED_{setting}", value)
    timeout = 1 if value in ("nccl_init", "nccl_freeze") else TIMEOUT
    assert_refused(run("-np", 2, "--distributed-timeout-seconds", timeout), exit_code, text)


def test_a_wrong_kernel_is_replaced_by_its_twin(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_EMULATED_FAULT", "mma")
    faulty = run()
    for kernel in ("MATMUL", "PREFILL", "DECODE"):
        assert f"THE FAST {kernel} KERNEL GIVES WRONG RESULTS" in faulty.stderr
    monkeypatch.delenv("LOCKSTEP_EMULATED_FAULT")
    monkeypatch.setenv("LOCKSTEP_CUDA_KERNELS", "plain")
    assert_same_answer(faulty, json.loads(run().stdout), 1e-5)
    monkeypatch.delenv("LOCKSTEP_CUDA_KERNELS")
    assert "WRONG" not in run().stderr


def test_fp8_inputs_are_rounded_only_where_that_works(monkeypatch):
    weights_only = json.loads(run("--quantization", "fp8").stdout)

    def assert_declined(reason):
        result = run("--quantization", "fp8_w8a8")
        assert f"runs as fp8, which rounds no input: {reason}" in result.stderr
        assert_same_answer(result, weights_only, 0)

    assert_declined("FP8 tensor cores begin with sm_89")
    monkeypatch.setenv("LOCKSTEP_EMULATED_ARCH", "90")
    rounded = run("--quantization", "fp8_w8a8", "--head-quantization", "fp8")
    assert "runs as fp8" not in rounded.stderr
    assert json.loads(rounded.stdout)["logprobs"] != weights_only["logprobs"]
    monkeypatch.setenv("LOCKSTEP_EMULATED_FAULT", "fp8")
    assert_declined("THE FP8 MATMUL GIVES WRONG RESULTS")


def test_deterministic_ranks_all_take_the_twins_that_one_needs(serve, pb):
    script = 'test "$OMPI_COMM_WORLD_RANK" = 0 || export LOCKSTEP_CUDA_KERNELS=plain; exec "$@"'
    program = (*MPIRUN, "-np", 2, "sh", "-c", script, "sh", WORKER)
    flags = (*SMALL, "--deterministic")
    mixed = serve(MODEL, *flags, program=program)
    plain = serve(MODEL, *flags, env={"LOCKSTEP_CUDA_KERNELS": "plain"})
    sampling = {"max_tokens": 20, "ignore_eos": True, "temperature": 0, "logprobs": 0}
    request = pb.GenerateRequest(prompt="Once upon a time", sampling=sampling)
    ours, expected = (s.stub.Generate(request, timeout=TIMEOUT).logprobs for s in (mixed, plain))
    assert len(ours) == 20
    assert ours == expected
    os.kill(mixed.endpoint["ranks"][0]["pid"], signal.SIGTERM)  # Quicker than through mpirun.
    assert mixed.process.wait(TIMEOUT) == 0


def test_an_asynchronous_nccl_error_ends_the_job(serve, pb):
    server = serve(MODEL, *SMALL, "-np", 2, env={"LOCKSTEP_EMULATED_FAULT": "nccl_error:100"})
    job = descendants(server.process.pid)
    request = pb.GenerateRequest(prompt="Hi", sampling={"ignore_eos": True})
    with pytest.raises(grpc.RpcError) as error:
        server.stub.Generate(request, timeout=TIMEOUT)
    assert error.value.code() == grpc.StatusCode.UNAVAILABLE
    assert server.process.wait(TIMEOUT) == 1
    assert f"lockstep: rank 1 on {socket.gethostname()}: NCCL failed" in server.log
    assert not any(map(is_alive, job))
