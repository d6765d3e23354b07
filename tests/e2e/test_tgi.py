"""text-generation-inference's API, as huggingface_hub's client and plain HTTP see it."""

import json

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.e2e.http_client import Http
from tests.e2e.tiny_model import MODEL, TOKENIZER

LIMITS = {"MAX_INPUT_TOKENS": "40", "MAX_TOTAL_TOKENS": "100"}


@pytest.fixture(scope="module")
def http(serve_for_module):
    return Http(serve_for_module(MODEL, env=LIMITS))


@pytest.fixture(scope="module")
def client(http):
    return InferenceClient(http.url)


@pytest.fixture(scope="module")
def greedy(http):
    """The same answer through OpenAI's API, with the logprobs of prompt and output."""
    request = {"prompt": "Hello", "max_tokens": 12, "temperature": 0, "echo": True, "logprobs": 2}
    return http.json("/v1/completions", request | {"return_token_ids": True})["choices"][0]


def test_the_default_is_greedy_on_every_route(http, client, greedy):
    text = greedy["text"].removeprefix("Hello")
    request = {"inputs": "Hello", "parameters": {"max_new_tokens": 12}}
    assert http.json("/generate", request) == {"generated_text": text}
    assert http.json("/", request) == [{"generated_text": text}]
    events = http.events("/generate_stream", request)
    assert [event["index"] for event in events] == list(range(1, 13))
    assert [event["generated_text"] for event in events] == [None] * 11 + [text]
    assert (
        client.text_generation("Hello", max_new_tokens=12, return_full_text=True) == greedy["text"]
    )


def test_details_have_the_tokens_and_their_logprobs(client, greedy):
    details = client.text_generation(
        "Hello", max_new_tokens=12, details=True, decoder_input_details=True, top_n_tokens=2
    ).details
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 12, None)
    assert [token.id for token in details.prefill] == TOKENIZER.encode("Hello").ids
    assert [token.id for token in details.tokens] == greedy["token_ids"]
    logprobs = [token.logprob for token in details.prefill + details.tokens]
    assert logprobs == greedy["logprobs"]["token_logprobs"]
    assert [(len(top), top[0]["id"]) for top in details.top_tokens] == [
        (2, token) for token in greedy["token_ids"]
    ]


@pytest.mark.parametrize("seed", range(6))
def test_streamed_tokens_join_to_the_sampled_text(client, seed):
    ask = {"temperature": 3.0, "seed": seed, "max_new_tokens": 90}
    whole = client.text_generation("Hello", **ask, details=True)
    assert "".join(client.text_generation("Hello", **ask, stream=True)) == whole.generated_text
    events = list(client.text_generation("Hello", **ask, stream=True, details=True))
    assert [vars(event.token) for event in events] == [vars(t) for t in whole.details.tokens]
    assert "".join(e.token.text for e in events if not e.token.special) == whole.generated_text
    last = events[-1].details
    assert (last.seed, last.finish_reason) == (seed, whole.details.finish_reason)


def test_the_text_ends_with_its_stop_sequence(client):
    ask = {"do_sample": True, "seed": 1, "max_new_tokens": 30}
    text = client.text_generation("Hello", **ask)
    stop = text[5:8]
    answer = client.text_generation("Hello", **ask, stop=[stop], details=True)
    assert answer.generated_text == text[: text.index(stop) + len(stop)]
    assert answer.details.finish_reason == "stop_sequence"


def test_the_limits_of_the_variables_are_told_and_enforced(http, client):
    info = http.json("/info")
    assert (info["model_id"], info["max_input_tokens"], info["max_total_tokens"]) == (
        str(MODEL),
        40,
        100,
    )
    long_text = "1 2 3 4 5 " * 5
    with pytest.raises(ValidationError, match="--max-input-tokens is 40"):
        client.text_generation(long_text, max_new_tokens=1)
    with pytest.raises(ValidationError, match="lower max_new_tokens to 60"):
        client.text_generation(long_text, max_new_tokens=61, truncate=40)
    *_, last = client.text_generation(long_text, truncate=40, stream=True, details=True)
    assert last.details.input_length == 40


@pytest.mark.parametrize(
    "parameters",
    [
        {"max_new_tokens": 0},
        {"top_p": 2},
        {"top_n_tokens": 21},
        {"best_of": 2},
        {"typical_p": 0.9},
        {"watermark": True},
        {"grammar": {"type": "regex", "value": "a+"}},
    ],
    ids=lambda parameters: next(iter(parameters)),
)
def test_bad_parameters_are_named_alike_streamed_or_not(http, parameters):
    request = {"inputs": "Hello", "parameters": parameters}
    whole, streamed = (http.fetch(path, request) for path in ("/generate", "/generate_stream"))
    assert (whole.status, streamed.status, streamed.text) == (422, 422, whole.text)
    error = json.loads(whole.text)
    assert error["error_type"] == "validation"
    assert next(iter(parameters)) in error["error"]
