"""SmolLM2 against what scripts/record_smollm2.py took from transformers."""

import json

import pytest

from tests.e2e.harness import FIXTURES, SMOLLM2, TIMEOUT
from tests.e2e.recorded_answers import assert_as_close_as_bf16, assert_greedy_answer

RECORDED = json.loads((FIXTURES / "smollm2_logprobs.json").read_text())


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_logprobs_are_as_close_to_fp32_as_transformers_in_bf16(serve, pb, num_ranks):
    server = serve(SMOLLM2, "-np", num_ranks)
    for text in RECORDED["texts"]:
        assert_as_close_as_bf16(server, pb, text, prompt_token_ids=text["token_ids"])


def test_run_in_float32_gives_the_greedy_answer_of_transformers():
    greedy = RECORDED["greedy"]
    (message,) = greedy["messages"]
    assert_greedy_answer(greedy, SMOLLM2, "-np", 3, "--prompt", message["content"])


def test_deterministic_logprobs_are_the_same_on_one_to_three_ranks(serve, pb):
    sampling = {"max_tokens": 256, "ignore_eos": True, "temperature": 0.8, "seed": 5, "logprobs": 2}
    request = pb.GenerateRequest(prompt="The history of the metre", sampling=sampling)
    flags = ("--deterministic", "--max-model-len", 512)
    first, *others = (
        serve(SMOLLM2, *flags, "-np", num_ranks).stub.Generate(request, timeout=TIMEOUT).logprobs
        for num_ranks in (1, 2, 3)
    )
    assert len(first) == 256
    assert others == [first, first]
