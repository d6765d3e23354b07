"""GenerateService as Python's grpcio and grpcurl see it, on two ranks of a tiny model."""

import json
import math
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf.json_format import ParseDict
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from tests.e2e.harness import TIMEOUT, wait_until
from tests.e2e.tiny_model import (
    BOS,
    CONTEXT,
    END,
    EOS,
    LETTERS,
    LOGITS,
    LOGPROBS,
    PROMPT,
    TOKENIZER,
    TOLERANCE,
    VOCAB_SIZE,
    copy_with_long_context,
    serve_tightly,
)

SERVICE = "lockstep.v1.GenerateService"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return copy_with_long_context(tmp_path_factory.mktemp("grpc"))


@pytest.fixture(scope="module")
def server(serve_for_module, folder):
    return serve_for_module(folder, "-np", 2, "--dtype", "float32")


@pytest.fixture(scope="module")
def tight(serve_for_module, folder):
    return serve_tightly(serve_for_module, folder)


@pytest.fixture(scope="module")
def ask(pb):
    """Makes a request: short, greedy and deaf to EOS unless told otherwise."""

    def ask(prompt="Hello world", **sampling):
        sampling = {"max_tokens": 24, "temperature": 0, "ignore_eos": True} | sampling
        given = prompt if isinstance(prompt, dict) else {"prompt": prompt}
        return pb.GenerateRequest(**given, sampling=sampling)

    return ask


@pytest.fixture(scope="module")
def generate(server, ask):
    return lambda *args, **sampling: server.stub.Generate(ask(*args, **sampling), timeout=TIMEOUT)


def ids(tokens):
    return {"prompt_token_ids": tokens}


def wait_until_idle(server, pb):
    def is_idle():
        status = server.stub.GetStatus(pb.GetStatusRequest())
        requests = status.num_requests_running + status.num_requests_waiting
        return requests == 0 and status.num_kv_pages_used == 0

    wait_until(is_idle, "the server to free every page")


def test_text_and_its_ids_give_one_answer(generate, pb):
    answer = generate("Hello wörld")
    prompt = TOKENIZER.encode("Hello wörld").ids
    assert answer.prompt_token_ids == prompt
    assert answer.text == TOKENIZER.decode(answer.token_ids)
    assert answer.finish_reason == pb.FINISH_REASON_LENGTH
    assert answer.usage == pb.Usage(
        prompt_tokens=len(prompt),
        completion_tokens=24,
        total_tokens=len(prompt) + 24,
        prompt_tokens_details={"cached_tokens": 0},
    )
    assert not answer.logprobs and not answer.prompt_logprobs

    again = generate(ids(prompt))
    assert again.token_ids == answer.token_ids
    assert again.request_id != answer.request_id


def test_messages_go_through_the_template(server, generate, pb):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    turns = "<|bos|><|turn|>system\nBe brief.<|end|>\n<|turn|>user\nHi<|end|>\n"
    expected = TOKENIZER.encode(turns + "<|turn|>assistant\n", add_special_tokens=False).ids
    assert generate({"messages": messages}).prompt_token_ids == expected
    assert server.stub.Tokenize(pb.TokenizeRequest(messages=messages)).token_ids == expected

    bare = server.stub.Tokenize(pb.TokenizeRequest(messages=messages, add_generation_prompt=False))
    assert bare.token_ids == TOKENIZER.encode(turns, add_special_tokens=False).ids


def test_tokenize_and_detokenize_are_inverses(server, pb):
    text = "Hello  世界 🙂<|end|>\n"
    encoded = server.stub.Tokenize(pb.TokenizeRequest(prompt=text))
    assert encoded.token_ids == TOKENIZER.encode(text).ids
    assert encoded.max_model_len == CONTEXT
    plain = server.stub.Tokenize(pb.TokenizeRequest(prompt=text, add_special_tokens=False))
    assert [BOS, *plain.token_ids] == encoded.token_ids

    def decode(**options):
        request = pb.DetokenizeRequest(token_ids=plain.token_ids, **options)
        return server.stub.Detokenize(request).text

    assert decode() == text
    assert decode(skip_special_tokens=True) == "Hello  世界 🙂\n"


def test_a_stream_joins_to_the_unary_answer(server, ask):
    request = ask(max_tokens=200, temperature=2, seed=1, logprobs=2, prompt_logprobs=1)
    whole = server.stub.Generate(request)
    pieces = list(server.stub.GenerateStream(request))
    assert [len(piece.token_ids) for piece in pieces] == [1] * 200
    assert [piece.HasField("usage") for piece in pieces] == [False] * 199 + [True]
    assert len({piece.request_id for piece in pieces}) == 1

    joined = type(whole)()
    for piece in pieces:
        joined.MergeFrom(piece)
    joined.text = "".join(piece.text for piece in pieces)
    joined.request_id = whole.request_id
    assert joined == whole
    assert whole.text == TOKENIZER.decode(whole.token_ids)


def test_prompt_logprobs_match_transformers(generate):
    answer = generate(ids(PROMPT), max_tokens=0, prompt_logprobs=3)
    assert not answer.token_ids
    assert [scored.token_id for scored in answer.prompt_logprobs] == PROMPT[1:]
    for row, scored in zip(LOGPROBS, answer.prompt_logprobs, strict=False):
        for entry in [scored, *scored.top_logprobs]:
            assert entry.logprob == pytest.approx(row[entry.token_id], abs=TOLERANCE)
        top = [entry.logprob for entry in scored.top_logprobs]
        assert top == pytest.approx(np.sort(row)[::-1][:3], abs=TOLERANCE)


def test_logprobs_are_raw(generate):
    plain = generate(max_tokens=1, logprobs=5).logprobs[0]
    assert (plain.token_id, plain.logprob) == (
        plain.top_logprobs[0].token_id,
        plain.top_logprobs[0].logprob,
    )
    fifth = plain.top_logprobs[4]
    bent = generate(
        max_tokens=1,
        logprobs=5,
        temperature=0.3,
        repetition_penalty=1.5,
        logit_bias={fifth.token_id: 100},
    ).logprobs[0]
    assert (bent.token_id, bent.logprob) == (fifth.token_id, fifth.logprob)
    assert bent.top_logprobs == plain.top_logprobs


def test_a_seed_repeats_and_no_seed_does_not(generate):
    def sample(**seed):
        return generate(max_tokens=64, temperature=2, **seed).token_ids

    assert sample(seed=0) == sample(seed=0) != sample(seed=1)
    assert sample() != sample()
    assert sample(seed=0) == sample(seed=0, top_k=0) == sample(seed=0, top_k=-1)


def test_temperature_spreads_the_choice(generate):
    def mean_logprob(temperature):
        answer = generate(max_tokens=100, temperature=temperature, seed=1, logprobs=0)
        return np.mean([scored.logprob for scored in answer.logprobs])

    assert mean_logprob(0.3) > mean_logprob(1.5) > mean_logprob(10)


@pytest.mark.parametrize(
    "option, allows",
    [
        ({"top_k": 3}, lambda top, rank: rank < 3),
        ({"top_p": 0.6}, lambda top, rank: sum(top[:rank]) < 0.6),
        ({"min_p": 0.3}, lambda top, rank: top[rank] >= 0.3 * top[0]),
    ],
    ids=["top_k", "top_p", "min_p"],
)
def test_a_filter_keeps_only_what_it_should(generate, option, allows):
    def choices(**option):
        """For each token, whether the filter allows it, and whether it was the likeliest."""
        for scored in generate(
            max_tokens=100, temperature=1, seed=5, logprobs=20, **option
        ).logprobs:
            top = [math.exp(entry.logprob) for entry in scored.top_logprobs]
            rank = sum(entry.logprob > scored.logprob for entry in scored.top_logprobs)
            yield rank < 20 and allows(top, rank), rank == 0

    allowed, likeliest = zip(*choices(**option), strict=True)
    assert all(allowed) and not all(likeliest)
    assert not all(allowed for allowed, _ in choices())


@pytest.mark.parametrize("frequency, presence", [(0.7, 0), (0, 1.5), (-0.3, 2)])
def test_output_penalties_follow_openais_formula(generate, frequency, presence):
    answer = generate(
        max_tokens=60, logprobs=20, frequency_penalty=frequency, presence_penalty=presence
    )
    counts = Counter()

    def score(entry):
        count = counts[entry.token_id]
        return entry.logprob - frequency * count - presence * (count > 0)

    for scored in answer.logprobs:
        assert score(scored) >= max(map(score, scored.top_logprobs)) - 1e-4
        counts[scored.token_id] += 1
    assert answer.token_ids != generate(max_tokens=60).token_ids


def test_the_repetition_penalty_counts_the_prompt(generate):
    num_changed = 0
    for length in range(60, 100, 2):
        logits = LOGITS[length - 1]
        seen = np.isin(np.arange(VOCAB_SIZE), PROMPT[:length])
        penalized = np.where(seen, np.where(logits > 0, logits / 2, logits * 2), logits)
        [token] = generate(ids(PROMPT[:length]), max_tokens=1, repetition_penalty=2).token_ids
        assert penalized[token] >= penalized.max() - TOLERANCE
        num_changed += logits[token] < logits.max() - TOLERANCE
    assert num_changed > 0


def test_a_negative_bias_bans_a_token(generate):
    favourite = generate().token_ids[0]
    assert favourite not in generate(logit_bias={favourite: -100}).token_ids


@pytest.mark.parametrize("eos, spelling", [(EOS, "<|eos|>"), (END, "<|end|>")])
def test_every_eos_id_stops_unless_ignored(generate, pb, eos, spelling):
    forced = {"logit_bias": {eos: 100}, "max_tokens": 3}
    answer = generate(**forced, ignore_eos=False, skip_special_tokens=False)
    assert (answer.token_ids, answer.text, answer.stop_token_id) == ([eos], "", eos)
    assert answer.finish_reason == pb.FINISH_REASON_STOP

    assert generate(**forced).token_ids == [eos] * 3
    assert generate(**forced).text == ""
    assert generate(**forced, skip_special_tokens=False).text == spelling * 3


def test_stop_tokens_and_strings_cut_the_answer(server, ask, generate, pb):
    letters = {"logit_bias": LETTERS, "temperature": 5, "seed": 2}
    whole = generate(**letters)
    assert len(whole.text) == 24

    token = whole.token_ids[10]
    cut = list(whole.token_ids).index(token)
    answer = generate(**letters, stop_token_ids=[token])
    assert (answer.text, answer.token_ids) == (whole.text[:cut], whole.token_ids[: cut + 1])

    stop = whole.text[12:15]
    cut = whole.text.index(stop)
    request = ask(**letters, max_tokens=None, stop=["never!", stop])
    answer = server.stub.Generate(request)
    assert (answer.text, answer.token_ids) == (whole.text[:cut], whole.token_ids[: cut + 3])
    assert (answer.finish_reason, answer.stop_string) == (pb.FINISH_REASON_STOP, stop)
    assert answer.usage.completion_tokens == cut + 3
    pieces = [piece.text for piece in server.stub.GenerateStream(request)]
    assert ("".join(pieces), len(pieces)) == (answer.text, cut + 3)
    wait_until_idle(server, pb)


def test_cancellation_frees_the_pages(server, ask, pb):
    stream = server.stub.GenerateStream(ask(max_tokens=None))
    next(stream)
    next(stream)
    status = server.stub.GetStatus(pb.GetStatusRequest())
    assert status.num_requests_running == 1
    assert 0 < status.num_kv_pages_used <= status.num_kv_pages
    stream.cancel()
    wait_until_idle(server, pb)


def test_a_deadline_frees_the_pages(server, ask, pb):
    with pytest.raises(grpc.RpcError) as error:
        server.stub.Generate(ask(max_tokens=None), timeout=0.3)
    assert error.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until_idle(server, pb)


def test_bad_input_is_named_and_another_stream_goes_on(server, ask, generate, pb):
    expected = generate(max_tokens=50).token_ids
    bystander = server.stub.GenerateStream(ask(max_tokens=None))
    tokens = [*next(bystander).token_ids]

    cases = [
        ("exactly one of prompt", ask({})),
        ("exactly one of prompt", ask({"prompt": "a", "prompt_token_ids": [5]})),
        ("prompt is empty", ask("")),
        ("prompt", ask("a" * 10_000_000)),
        ("prompt", ask(ids([5] * CONTEXT))),
        ("prompt", ask(ids([VOCAB_SIZE]))),
        ("prompt", ask(ids([-1]))),
        ("messages[0].role", ask({"messages": [{"content": "Hi"}]})),
    ]
    for field, values in {
        "max_tokens": [-1, CONTEXT, 2**31 - 1],
        "temperature": [-1, math.nan, math.inf],
        "top_k": [-2],
        "top_p": [0, 1.5, math.nan],
        "min_p": [2, math.nan],
        "repetition_penalty": [0, math.nan],
        "frequency_penalty": [3, math.nan],
        "presence_penalty": [-3, math.nan],
        "logit_bias": [{VOCAB_SIZE: 1}, {5: math.nan}],
        "stop": [[""], ["a"] * 65],
        "stop_token_ids": [[VOCAB_SIZE]],
        "logprobs": [-1, 21],
        "prompt_logprobs": [-1, 21],
    }.items():
        cases += [(field, ask(**{field: value})) for value in values]

    for named, request in cases:
        for call in server.stub.Generate, lambda r: next(server.stub.GenerateStream(r)):
            with pytest.raises(grpc.RpcError) as error:
                call(request)
            assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert named in error.value.details()

    assert not bystander.done()
    while len(tokens) < 50:
        tokens += next(bystander).token_ids
    assert tokens == expected
    bystander.cancel()
    wait_until_idle(server, pb)


def test_a_repeated_prompt_reports_its_cached_tokens(generate):
    def cached(**sampling):
        usage = generate(ids([77] * 100), max_tokens=1, **sampling).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [cached(), cached(), cached(prompt_logprobs=0)] == [0, 96, 0]


def resident_bytes(server):
    status = Path(f"/proc/{server.endpoint['ranks'][0]['pid']}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) << 10


def test_a_full_queue_holds_no_more_than_its_cap(tight, ask, pb):
    tight.stub.Generate(ask(ids([5] * 300)), timeout=TIMEOUT)
    before = resident_bytes(tight)
    calls = []

    def all_are_placed():
        status = tight.stub.GetStatus(pb.GetStatusRequest())
        accepted = status.num_requests_running + status.num_requests_waiting
        return accepted + sum(call.done() for call in calls) == len(calls)

    def send(count):
        request = ask(ids([5] * 300), max_tokens=None)
        calls.extend(tight.stub.Generate.future(request) for _ in range(count))
        wait_until(all_are_placed, "each request to be queued or refused")
        return [call for call in calls if call.done()]

    assert not send(500)
    while not (refused := send(50)):
        assert len(calls) < 4000
    assert refused[0].code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    cap = int(re.search(r"of the server's (\d+) for requests; retry", refused[0].details())[1])
    assert cap / 2 < resident_bytes(tight) - before < cap + (1 << 20)  # With the last 50 refused.

    for call in calls:
        call.cancel()
    wait_until_idle(tight, pb)


def test_a_tight_server_takes_a_full_context_and_refuses_more(tight, ask, pb):
    messages = [{"role": "user", "content": "Hello world " * (CONTEXT // 2)}]
    assert len(tight.stub.Tokenize(pb.TokenizeRequest(messages=messages)).token_ids) > CONTEXT

    for call, request in [
        (tight.stub.Tokenize, pb.TokenizeRequest(prompt="Hello world " * 1_000_000)),
        (tight.stub.Generate, ask(max_tokens=None, logprobs=20)),
    ]:
        with pytest.raises(grpc.RpcError) as error:
            call(request, timeout=TIMEOUT)
        assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert re.search(r"\d+ bytes.* \d+.*--memory-limit", error.value.details())


def test_answers_that_do_not_fit_together_all_arrive(tight, ask):
    request = ask(max_tokens=15_000, logprobs=20, logit_bias={EOS: 100}, ignore_eos=False)
    calls = [tight.stub.Generate.future(request, timeout=TIMEOUT) for _ in range(20)]
    assert [len(call.result().logprobs) for call in calls] == [1] * 20


def test_a_stalled_reader_is_ended_beside_a_live_one(tight, ask, pb):
    # With its bandwidth probe, a client reads megabytes ahead of its program.
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(tight.address, options) as channel:
        stub = type(tight.stub)(channel)
        stalled = stub.GenerateStream(ask(max_tokens=None, logprobs=20))
        next(stalled)
        live = stub.GenerateStream(ask(max_tokens=500), timeout=TIMEOUT)
        assert sum(len(piece.token_ids) for piece in live) == 500
        wait_until_idle(tight, pb)
        with pytest.raises(grpc.RpcError) as error:
            list(stalled)
    assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "unread" in error.value.details()


@pytest.mark.parametrize("service", ["", SERVICE])
def test_health(server, service):
    health = health_pb2_grpc.HealthStub(server.channel)
    response = health.Check(health_pb2.HealthCheckRequest(service=service))
    assert response.status == health_pb2.HealthCheckResponse.SERVING


def test_reflection_describes_every_service(server):
    def reflect(**request):
        stub = reflection_pb2_grpc.ServerReflectionStub(server.channel)
        requests = iter([reflection_pb2.ServerReflectionRequest(**request)])
        [response] = stub.ServerReflectionInfo(requests)
        return response

    names = {service.name for service in reflect(list_services="").list_services_response.service}
    assert {SERVICE, "grpc.health.v1.Health"} <= names
    for name in names:
        assert reflect(file_containing_symbol=name).HasField("file_descriptor_response")


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on PATH")
def test_grpcurl_needs_no_proto_file(server, generate, pb):
    def grpcurl(method, request):
        command = ["grpcurl", "-plaintext", "-d", json.dumps(request), server.address, method]
        return json.loads(subprocess.check_output(command, timeout=TIMEOUT))

    request = {"prompt": "Hi", "sampling": {"max_tokens": 4, "temperature": 0, "ignore_eos": True}}
    answer = ParseDict(grpcurl(f"{SERVICE}/Generate", request), pb.GenerateResponse())
    assert answer.token_ids == generate("Hi", max_tokens=4).token_ids
    assert grpcurl("grpc.health.v1.Health/Check", {}) == {"status": "SERVING"}
