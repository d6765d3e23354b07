"""A server under HTTP clients that are many, rude or unknown, and what /metrics says of them."""

import json
import resource
import signal
import ssl
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import openai
import pytest

from tests.e2e.harness import TIMEOUT, lockstep, wait_until
from tests.e2e.http_client import Http, parse_events
from tests.e2e.tiny_model import LETTERS, MODEL, copy_with_long_context, serve_tightly

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": "Hi", "max_tokens": 100_000, "ignore_eos": True}
# A dashboard made for vLLM reads these.
HISTOGRAMS = [
    "time_to_first_token_seconds",
    "e2e_request_latency_seconds",
    "request_queue_time_seconds",
    "request_prefill_time_seconds",
    "request_decode_time_seconds",
    "request_prompt_tokens",
    "request_generation_tokens",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return copy_with_long_context(tmp_path_factory.mktemp("serving"))


@pytest.fixture(scope="module")
def tight(serve_for_module, folder):
    return serve_tightly(serve_for_module, folder)


def await_load(http, running, waiting):
    def load():
        return [http.metric(f"vllm:num_requests_{state}") for state in ("running", "waiting")]

    wait_until(lambda: load() == [running, waiting], f"{running} to run and {waiting} to wait")


def test_metrics_count_both_protocols_under_vllms_names(serve, pb):
    server = serve(MODEL, "-np", 2, "--served-model-name", 'a "name"')
    http = Http(server)
    prompt = list(range(5, 75))
    request = pb.GenerateRequest(
        prompt_token_ids=prompt, sampling={"max_tokens": 3, "ignore_eos": True}
    )
    server.stub.Generate(request, timeout=TIMEOUT)
    answer = http.json(COMPLETIONS, {"prompt": prompt, "max_tokens": 5, "ignore_eos": True})
    assert answer["usage"]["prompt_tokens_details"] == {"cached_tokens": 64}

    expected = {f"{name}_count": 2 for name in HISTOGRAMS} | {
        "prompt_tokens_total": 140,
        "generation_tokens_total": 8,
        "prefix_cache_queries_total": 140,
        "prefix_cache_hits_total": 64,
        "num_preemptions_total": 0,
        "inter_token_latency_seconds_count": 6,
        "request_prompt_tokens_sum": 140,
        "request_generation_tokens_sum": 8,
        "kv_cache_usage_perc": 0,
    }
    labels = {"model_name": 'a "name"', "engine": "0"}
    values = {s.name.removeprefix("vllm:"): s.value for s in http.samples() if s.labels == labels}
    assert {name: values[name] for name in expected} == expected
    phases = [values[f"request_{p}_time_seconds_sum"] for p in ("queue", "prefill", "decode")]
    assert min(phases) > 0
    assert sum(phases) == pytest.approx(values["e2e_request_latency_seconds_sum"])
    assert http.metric("vllm:request_success_total", finished_reason="length") == 2

    status = server.stub.GetStatus(pb.GetStatusRequest(), timeout=TIMEOUT)
    num_blocks = str(status.kv_capacity.num_blocks)
    assert http.metric("vllm:cache_config_info", block_size="32", num_gpu_blocks=num_blocks) == 1
    for rank in status.ranks:
        used = http.metric("lockstep:memory_used_bytes", rank=str(rank.rank), part="weights")
        budget = http.metric("lockstep:memory_planned_bytes", rank=str(rank.rank), part="budget")
        assert (used, budget) == (rank.weights_bytes, rank.planned.budget_bytes)


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_frees_its_blocks_queued_or_running(tight, stream):
    http = Http(tight)
    num_aborted = http.metric("vllm:request_success_total", finished_reason="abort")
    with closing(http.send(COMPLETIONS, ENDLESS | {"n": 2, "stream": stream})):
        await_load(http, running=2, waiting=0)
        with closing(http.send(COMPLETIONS, ENDLESS | {"n": 3, "stream": stream})):
            await_load(http, running=2, waiting=3)
        await_load(http, running=2, waiting=0)
        assert 0 < http.metric("vllm:kv_cache_usage_perc") < 1
    await_load(http, running=0, waiting=0)
    assert http.metric("vllm:kv_cache_usage_perc") == 0
    assert http.metric("vllm:request_success_total", finished_reason="abort") == num_aborted + 5


def test_a_thousand_open_streams_need_no_threads_and_lose_nothing(tight):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    http = Http(tight)
    threads = Path(f"/proc/{tight.endpoint['ranks'][0]['pid']}/task")
    request = {"prompt": "Hi", "max_tokens": 8, "logit_bias": LETTERS}
    texts = [http.json(COMPLETIONS, request | {"seed": s})["choices"][0]["text"] for s in range(10)]
    num_threads = len(list(threads.iterdir()))

    with ExitStack() as stack:
        with closing(http.send(COMPLETIONS, ENDLESS | {"n": 2})):  # Keeps them all in the queue.
            await_load(http, running=2, waiting=0)
            streams = []
            for i in range(1000):
                connection = http.send(COMPLETIONS, request | {"seed": i % 10, "stream": True})
                streams.append(stack.enter_context(closing(connection)).getresponse())
            assert {stream.status for stream in streams} == {200}
            assert len(list(threads.iterdir())) < num_threads + 10  # gRPC's timers come and go.
        for i, stream in enumerate(streams):
            *events, done = parse_events(stream.read().decode())
            pieces = [event["choices"][0]["text"] for event in events]
            assert (pieces, done) == (list(texts[i % 10]), "[DONE]")


def test_logprobs_need_no_token_limit_but_cannot_pass_the_cap(tight):
    http = Http(tight)
    request = {
        "messages": [{"role": "user", "content": "Hi"}],
        "logprobs": True,
        "top_logprobs": 20,
    }
    short = http.json(
        "/v1/chat/completions", request | {"logit_bias": LETTERS, "stop": list("aeiou")}
    )
    assert len(short["choices"][0]["logprobs"]["content"]) == short["usage"]["completion_tokens"]

    endless = http.fetch("/v1/chat/completions", request | {"ignore_eos": True, "n": 2})
    assert endless.status == 429
    assert "stream the answer" in json.loads(endless.text)["error"]["message"]
    await_load(http, running=0, waiting=0)


def test_a_server_refuses_past_its_limit_then_drains_then_ends_its_streams(serve, folder):
    server = serve(folder, "--max-concurrent-requests", 1)
    http = Http(server)
    client = openai.OpenAI(base_url=f"{http.url}/v1", api_key="none", max_retries=0)
    assert http.fetch("/health").status == 200
    stream = client.completions.create(
        model="dummy", prompt="Hi", max_tokens=100_000, stream=True, extra_body={"ignore_eos": True}
    )
    with pytest.raises(openai.RateLimitError, match="--max-concurrent-requests"):
        client.completions.create(model="dummy", prompt="Hi")
    refused = http.fetch("/generate", {"inputs": "Hi"})
    assert (refused.status, json.loads(refused.text)["error_type"]) == (429, "overloaded")

    server.process.send_signal(signal.SIGTERM)
    wait_until(lambda: http.fetch("/health").status == 503, "the drain")
    refused = http.fetch(COMPLETIONS, {"prompt": "Hi"})
    assert (refused.status, refused.headers["Connection"]) == (503, "close")
    assert http.metric("vllm:num_requests_running") == 1
    server.process.send_signal(signal.SIGINT)
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)


def test_a_key_and_tls_guard_the_routes_and_nothing_secret_is_logged(serve, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    subject = "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"
    new_key = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", key
    subprocess.run(["openssl", "req", "-x509", *subject, *new_key, "-out", certificate], check=True)
    flags = "--ssl-certfile", certificate, "--ssl-keyfile", key
    server = serve(MODEL, *flags, env={"VLLM_API_KEY": "right-secret"})
    assert server.endpoint["api_key"] == "right-secret"
    url = f"https://{server.endpoint['http']}"

    with openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=certificate)) as web:

        def complete(api_key, **fields):
            client = openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, http_client=web)
            return client.completions.create(model="dummy", prompt="private words", **fields)

        assert complete("right-secret", max_tokens=1).usage.completion_tokens == 1
        with pytest.raises(openai.BadRequestError):
            complete("right-secret", top_p=7)
        with pytest.raises(openai.AuthenticationError):
            complete("wrong-secret")
        for path in "/", "/generate", "/generate_stream", "/tokenize", "/detokenize":
            assert web.post(url + path, json={}).status_code == 401
        paths = "/v1/models", "/info", "/health", "/", "/metrics"
        assert [web.get(url + path).status_code for path in paths] == [401, 401, 200, 200, 200]

    over_grpc = lockstep(
        "generate",
        "--endpoint-file",
        server.endpoint_file,
        "--prompt",
        "private words",
        "--max-tokens",
        1,
    )
    assert over_grpc.returncode == 0, over_grpc.stderr
    server.stop()
    assert "secret" not in server.log and "private" not in server.log
