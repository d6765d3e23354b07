"""Quantized weights as a user meets them: flags, plans, logs and memory."""

import json

import pytest
from memory_loads import MIB, process_bytes, random_request

from tests.e2e.harness import (
    FIXTURES,
    MODELS,
    SMOLLM2,
    TIMEOUT,
    as_json,
    assert_refused,
    copy_model,
    lockstep,
)

AWQ = FIXTURES / "quantized" / "awq_g128"
CONFIGS = FIXTURES / "configs"


def status(server):
    return as_json("status", "--server", server.address)


def test_each_ranks_memory_falls_by_what_the_ledger_says(serve):
    def ranks(*flags):
        server = serve(SMOLLM2, "-np", 2, "--max-model-len", 512, *flags)
        found = [
            rank | {key: process_bytes(rank["pid"], key) for key in ("VmRSS", "VmHWM")}
            for rank in status(server)["ranks"]
        ]
        server.stop()
        return found

    floats = ranks()
    for name in ("int8", "int4"):
        for before, after in zip(floats, ranks("--quantization", name), strict=True):
            assert after["unquantized_weights_bytes"] == before["weights_bytes"]
            saved = before["weights_bytes"] - after["weights_bytes"]
            assert saved > 0.48 * before["weights_bytes"]
            assert before["VmRSS"] - after["VmRSS"] == pytest.approx(saved, abs=5 * MIB)
            assert after["VmHWM"] <= after["VmRSS"] + 64 * MIB


def test_a_model_that_fits_only_quantized_is_told_so_and_then_answers(serve, pb):
    job = [SMOLLM2, "--memory-limit", "300MiB", "--max-model-len", 256]
    refused = lockstep("plan", *job, "--json")
    assert refused.returncode == 3
    assert ["--quantization", "int8"] in [
        one["flags"] for one in json.loads(refused.stdout)["suggestions"]
    ]

    server = serve(*job, "--quantization", "int8")
    assert "Weights: int8 by row; the embedding and output head in int8" in server.log
    request = pb.GenerateRequest(
        messages=[{"role": "user", "content": "What is the capital of France?"}],
        sampling={"temperature": 0, "max_tokens": 12},
    )
    assert "Paris" in server.stub.Generate(request, timeout=TIMEOUT).text
    assert process_bytes(server.endpoint["ranks"][0]["pid"], "VmHWM") <= 300 * MIB


def test_awq_on_two_ranks_at_half_the_memory_finishes_a_flood(serve, pb):
    """Half of this host would never fill, so the second job has a budget that does."""
    job = [AWQ, "-np", 2, "--max-model-len", 512]
    ledger = as_json("plan", *job)["ranks"][0]
    fixed = sum(ledger[f"{part}_bytes"] for part in ("weights", "workspace", "overhead"))
    requests = [random_request(pb, seed, 330, vocab_size=64, max_tokens=150) for seed in range(60)]
    answers = []
    for budget in (["--gpu-memory-utilization", 0.5], ["--memory-limit", fixed + 2 * MIB]):
        server = serve(*job, *budget)
        calls = [server.stub.Generate.future(request, timeout=TIMEOUT) for request in requests]
        answers.append([list(call.result().token_ids) for call in calls])
        after = status(server)
        for rank in after["ranks"]:
            assert process_bytes(rank["pid"], "VmHWM") <= rank["budget_bytes"]
    assert after["num_preemptions"] > 0
    assert {len(answer) for answer in answers[0]} == {150}
    assert answers[0] == answers[1]


def test_codellama_awq_has_its_whole_context_on_one_l4():
    plan = as_json(
        "plan", CONFIGS / "codellama-13b-awq", "--gpu", "L4", "--gpu-memory-utilization", 0.95
    )
    assert (plan["max_model_len"], len(plan["ranks"])) == (16384, 1)
    assert plan["quantization"].startswith("int4 in groups of 128 with zero points")


def test_compare_puts_the_formats_side_by_side():
    job = ["plan", CONFIGS / "gemma-3-27b-it", "--gpu", "RTX-4090", "-np", 1, "--compare"]
    formats = as_json(*job)["formats"]
    fits = {"none": False, "int8": False, "fp8": False, "int4": True, "nf4": True, "fp4": True}
    assert {name: plan["fits"] for name, plan in formats.items()} == fits
    assert formats["nf4"]["ranks"] == as_json(*job[:-1], "-q", "nf4")["ranks"]
    rows = lockstep(*job).stdout.splitlines()[-len(fits) :]
    assert [(row.split()[0], "yes" in row) for row in rows] == list(fits.items())


@pytest.mark.parametrize(
    ("model", "flags", "text"),
    [
        (MODELS / "llama2", ["--quantization", "int3"], "int4"),
        (MODELS / "llama2", ["--quantize", "exl2"], "eetq"),
        (MODELS / "llama2", ["--quantize", "gptq"], "this one holds floats"),
        (AWQ, ["--quantization", "fp8"], "--quantization fp8 contradicts the checkpoint"),
    ],
)
def test_a_flag_that_cannot_be_obeyed_is_refused(model, flags, text):
    assert_refused(lockstep("serve", model, *flags), 2, text)


def test_a_config_that_promises_quantized_weights_must_have_them(tmp_path):
    promise = json.loads((AWQ / "config.json").read_text())["quantization_config"]
    folder = copy_model(MODELS / "llama2", tmp_path / "model", quantization_config=promise)
    assert_refused(lockstep("serve", folder, "--grpc-port", 0), 2, "awq")
