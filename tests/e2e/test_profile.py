"""--profile, as the programs print it."""

import json
import os
import re
import subprocess

from tests.e2e.harness import (
    EMULATED,
    MODELS,
    MPIRUN,
    TIMEOUT,
    WORKER,
    lockstep,
    needs_emulator,
    wait_until,
)

MODEL = MODELS / "qwen3"
SMALL = ("--max-model-len", 64, "--max-num-seqs", 2, "--max-num-batched-tokens", 32)


def decode_steps(log):
    return re.findall(r"profile ([a-z ]+): (\d+) decode steps", log)


def test_a_server_reports_when_it_gets_quiet_and_when_it_ends(serve, pb):
    server = serve(MODEL, *SMALL, "-np", 2, "--threads", 1, "--profile")
    request = pb.GenerateRequest(prompt="Hi", sampling={"max_tokens": 6, "ignore_eos": True})
    server.stub.Generate(request, timeout=TIMEOUT)
    wait_until(lambda: decode_steps(server.log), "a report")
    server.stub.Generate(request, timeout=TIMEOUT)
    assert server.stop() == 0
    reports = decode_steps(server.log)
    assert (reports[0], reports[-1]) == (("since the last report", "5"), ("in all", "10"))
    assert re.search(r"total +[\d.]+ +[\d.]+ +100.0%", server.log)


def test_ranks_must_agree_on_it():
    rank = ("-np", 1, WORKER, MODEL, *SMALL, "--grpc-port", 0)
    command = map(str, (*MPIRUN, *rank, ":", *rank, "--profile"))
    result = subprocess.run(list(command), capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 2
    assert "--profile is " in result.stderr


@needs_emulator
def test_a_gpu_names_its_work_to_a_tracing_tool_only_when_asked():
    env = os.environ | {
        "CUDA_VISIBLE_DEVICES": "0",
        "LD_LIBRARY_PATH": str(EMULATED),
        "NVTX_INJECTION64_PATH": str(EMULATED / "libnvtx_tool.so"),
    }
    request = ("--raw", "--prompt", "Hi there", "--max-tokens", 3, "--temperature", 0, "--json")
    plain, profiled = (
        lockstep("run", MODEL, *SMALL, *request, "--device", "cuda", *flags, env=env)
        for flags in (["--enforce-eager"], ["--enforce-eager", "--profile"])
    )
    assert json.loads(profiled.stdout) == json.loads(plain.stdout)
    assert not re.search("nvtx: |profile in all", plain.stderr)
    assert decode_steps(profiled.stderr)[-1] == ("in all", "2")
    parts = ["other", "qkv", "attention", "attention output", "norms", "gate and up", "down"]
    parts += ["head", "sampling"]
    steps = ["prompt step", "decode step"]
    assert set(re.findall("nvtx: (.*)", profiled.stderr)) == {
        "scheduling",
        "waiting",
        *steps,
        *(f"{step} / {part}" for step in steps for part in parts),
    }
