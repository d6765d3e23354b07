"""GPT-2 and OPT as they are published, against what scripts/record_*.py took from transformers."""

import json

import pytest

from tests.e2e.harness import FIXTURES, MODELS, TIMEOUT, as_json, assert_refused, lockstep
from tests.e2e.recorded_answers import assert_as_close_as_bf16, assert_greedy_answer

GPT2 = "openai-community/gpt2"
RECORDED = json.loads((FIXTURES / "gpt2_logprobs.json").read_text())
FIXED_BYTES = ("weights_bytes", "workspace_bytes")


def test_gpt2_on_one_rank_is_as_close_to_fp32_as_transformers_in_bf16(serve, pb):
    server = serve(GPT2, "-np", 1, "--max-num-batched-tokens", 512)
    for text in RECORDED["texts"]:
        assert_as_close_as_bf16(server, pb, text, prompt=text["text"])


def assert_continues(model, recorded):
    flags = ("-np", 2, "--max-num-batched-tokens", 64, "--raw", "--prompt", recorded["prompt"])
    assert_greedy_answer(recorded, model, *flags)


def test_gpt2_on_two_ranks_in_float32_gives_the_greedy_answer_of_transformers():
    assert_continues(GPT2, RECORDED["greedy"])


def test_a_folder_like_opt_125m_gives_the_greedy_answer_of_transformers():
    assert_continues(
        FIXTURES / "opt_folder", json.loads((FIXTURES / "opt_folder.json").read_text())
    )


@pytest.mark.parametrize(
    "job",
    [
        (MODELS / "opt_post_norm", "--quantize", "bitsandbytes", "--kv-cache-dtype", "fp8"),
        (MODELS / "gpt2", "--load-format", "dummy"),
    ],
    ids=["opt", "gpt2"],
)
def test_a_server_holds_what_was_planned_and_generates_to_its_last_position(serve, pb, job):
    server = serve(*job, "-np", 2)
    planned = as_json("plan", *job, "-np", 2)["ranks"]
    held = as_json("status", "--server", server.address)["ranks"]
    for plan, rank in zip(planned, held, strict=True):
        assert [rank[key] for key in FIXED_BYTES] == [plan[key] for key in FIXED_BYTES]

    request = pb.GenerateRequest(prompt_token_ids=[7] * 374, sampling={"ignore_eos": True})
    assert len(server.stub.Generate(request, timeout=TIMEOUT).token_ids) == 10


def test_the_context_cannot_outgrow_the_table_of_positions():
    refused = lockstep("plan", MODELS / "opt", "--max-model-len", 385)
    assert_refused(refused, 2, "longer than the model's context; use 384 or less")
