"""How each program is started, at its best settings, and timed."""

import contextlib
import json
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from checkout import LOCKSTEP

from benchmark.peers import Peers
from benchmark.processes import (
    LOOPBACK,
    THREADS,
    Failure,
    Server,
    free_ports,
    output,
    post,
    running,
    serving,
)
from benchmark.race import Entrant, Sample
from benchmark.work import Load

QUANTIZATIONS = {16: "none", 8: "int8", 4: "int4"}
CONTEXT_TOKENS = 8192


def engine_flags(bits: int) -> list[str]:
    return [
        "--device=cpu",
        f"--quantization={QUANTIZATIONS[bits]}",
        f"--max-model-len={CONTEXT_TOKENS}",
    ]


@contextlib.contextmanager
def lockstep_server(
    model: Path, bits: int, *flags: str, ranks: int = 1, threads: int = THREADS
) -> Iterator[Server]:
    port, grpc_port = free_ports(2)
    job = *engine_flags(bits), "-np", ranks, "--threads", threads, *flags
    with serving(port, LOCKSTEP, "serve", model, *job, "--grpc-port", grpc_port) as server:
        server.grpc = f"{LOOPBACK}:{grpc_port}"
        yield server


def llama_server(
    peers: Peers, gguf: Path, slots: int = 1, slot_tokens: int = CONTEXT_TOKENS
) -> contextlib.AbstractContextManager[Server]:
    # A cache for each slot keeps the others' keys out of its attention. The rest spares it work
    # that cannot pay here: saving prompts, sorting candidates, and trial runs at start-up.
    flags = (
        f"--threads {THREADS} --flash-attn on --parallel {slots} --ctx-size {slots * slot_tokens} "
        "--no-kv-unified --cache-ram 0 --no-cache-prompt --top-k 1 --no-warmup --fit off --offline"
    )
    return serving(*free_ports(1), peers.llama("llama-server"), "--model", gguf, *flags.split())


def time_server(address: str, load: Load) -> Sample:
    """`address` is the URL of any OpenAI-style server, or HOST:PORT for lockstep's gRPC."""
    requests = load.clients * load.repeats
    flags = [
        f"--url={address}" if "://" in address else f"--server={address}",
        f"--concurrency={load.clients}",
        f"--requests={requests}",
        f"--prompt-tokens={load.prompt_tokens}",
        f"--output-tokens={load.output_tokens}",
    ]
    if load.cached_prompt:
        flags += [f"--shared-prefix-tokens={load.prompt_tokens - 1}", "--seed=1"]
    report = json.loads(output(LOCKSTEP, "bench", "--json", *flags))

    if report["completion_tokens"] != requests * load.output_tokens:
        raise Failure(f"{address} gave {report['completion_tokens']} tokens for {load}")
    # A first token may be found in a cache by chance.
    if report["cached_tokens"] > requests and not load.cached_prompt:
        raise Failure(f"{address} took {report['cached_tokens']} prompt tokens from a cache")
    if load.is_prefill:
        return Sample(report["prefill_tokens_per_second"]["median"])
    if load.is_decode:
        return Sample(report["decode_tokens_per_second"]["median"])
    return Sample(report["output_tokens_per_second"], report["inter_token_latency_ms"]["p99"])


def time_llama_bench(peers: Peers, gguf: Path, load: Load) -> Sample:
    """One stream as llama-server computes it, less the sampling and the HTTP."""
    if load.is_prefill:
        # Its own warm-up repeats the whole prompt, while a short test before it pages in as much.
        tests = f"-p 8,{load.prompt_tokens} -n 0 --no-warmup"
    else:
        tests = f"-p 0 -n {load.output_tokens}"
    flags = f"{tests} -r {load.repeats} -t {THREADS} -fa on -o json"
    report = json.loads(output(peers.llama("llama-bench"), "-m", gguf, *flags.split()))
    return Sample(median(report[-1]["samples_ts"]))


@contextlib.contextmanager
def transformers(peers: Peers, model: Path, load: Load) -> Iterator[tuple[str, Entrant]]:
    """Gives the type that it chose, too."""
    script = Path(__file__).with_name("time_transformers.py")
    sizes = THREADS, load.clients, load.prompt_tokens, load.output_tokens
    with running(peers.python(), script, model, *sizes, piped=True) as child:

        def read_line() -> str:
            assert child.process.stdout
            if line := child.process.stdout.readline():
                return str(line).strip()
            raise child.failure("ended")

        def take_turn() -> Sample:
            samples = []
            for _ in range(load.repeats):
                print(file=child.process.stdin, flush=True)
                samples.append(sample_of(json.loads(read_line()), load))
            return sorted(samples, key=lambda sample: sample.figure)[len(samples) // 2]

        yield read_line(), take_turn


def sample_of(token_times: list[float], load: Load) -> Sample:
    if load.is_prefill:
        return Sample(load.prompt_tokens / token_times[0])
    if load.is_decode:
        return Sample((load.output_tokens - 1) / (token_times[-1] - token_times[0]))
    gaps_ms = [1e3 * (later - earlier) for earlier, later in pairwise(token_times)] * load.clients
    p99_ms = quantiles(gaps_ms, n=100, method="inclusive")[-1]
    return Sample(load.clients * load.output_tokens / token_times[-1], p99_ms)


def time_launch(server: contextlib.AbstractContextManager[Server]) -> Sample:
    with server as started:
        return Sample(started.first_token_ms)


def chat(server: Server, prompt: str, max_tokens: int) -> Any:
    messages = [{"role": "user", "content": prompt}]
    request = {"messages": messages, "max_tokens": max_tokens, "temperature": 0}
    return post(server.port, "/v1/chat/completions", request)


def time_chat(server: Server, prompt: str, max_tokens: int) -> Sample:
    """Output tokens a second over a whole request, its prefill included."""
    start = time.monotonic()
    usage = chat(server, prompt, max_tokens)["usage"]
    return Sample(usage["completion_tokens"] / (time.monotonic() - start))
