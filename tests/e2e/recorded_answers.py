"""Holds a model to what scripts/record_*.py took from transformers."""

from statistics import fmean

import pytest

from tests.e2e.harness import TIMEOUT, as_json


def _errors(logprobs, text):
    return [abs(a - b) for a, b in zip(logprobs, text["logprobs_fp32"], strict=True)]


def assert_as_close_as_bf16(server, pb, text, **prompt):
    """Our logprobs are no further from fp32's than transformers' own are in bf16."""
    request = pb.GenerateRequest(**prompt, sampling={"max_tokens": 0, "prompt_logprobs": 0})
    scored = server.stub.Generate(request, timeout=TIMEOUT).prompt_logprobs
    assert [token.token_id for token in scored] == text["token_ids"][1:]
    ours = _errors([token.logprob for token in scored], text)
    theirs = _errors(text["logprobs_bf16"], text)
    print(f"{text['name']}: mean {fmean(ours):.4f} against {fmean(theirs):.4f},", end=" ")
    print(f"largest {max(ours):.3f} against {max(theirs):.3f}")
    assert fmean(ours) <= fmean(theirs)
    assert max(ours) <= max(theirs)


def assert_greedy_answer(recorded, model, *flags):
    """`lockstep run` gives it in float32. `flags` must hold the prompt."""
    greedy = ("--max-tokens", len(recorded["token_ids"]), "--temperature", 0)
    assert as_json("run", model, "--dtype", "float32", *greedy, *flags) == {
        "text": recorded["text"],
        "prompt_token_ids": recorded["prompt_token_ids"],
        "token_ids": recorded["token_ids"],
        "logprobs": pytest.approx(recorded["logprobs"], abs=2e-4),
        "finish_reason": "length",
    }
