"""The steps that use a server as its clients do."""

import json
import os
from collections.abc import Iterator
from typing import Any

from checkout import LOCKSTEP

from gpu_check.host import LARGE_MODEL, TINY_MODEL, Command, Host
from gpu_check.runner import Row, failure, judge
from gpu_check.server import SMALL_JOB, Client, serve

# One stream of Llama-3.1-8B on an H100. Its PCIe card has too little bandwidth for this.
TARGET_TOKENS_PER_SECOND = 170

TOY_LOAD: Command = ["--prompt-tokens=8", "--output-tokens=4"]  # For the emulator.


def round_trip(host: Host) -> Iterator[Row]:
    with serve(host, [TINY_MODEL, *SMALL_JOB]) as client:
        device = client.call("GetStatus").ranks[0].device
        yield judge("status", device != "cpu", f"rank 0 is on device {device}")

        messages = [{"role": "user", "content": "Hello world"}]
        sampling = {"max_tokens": 16, "ignore_eos": True, "seed": 1, "top_k": 40, "top_p": 0.9}
        whole = client.call("Generate", messages=messages, sampling=sampling)
        yield judge("chat", len(whole.token_ids) == 16, f"{len(whole.token_ids)} tokens of 16")

        pieces = list(client.stream(messages=messages, sampling=sampling))
        streamed = [token for piece in pieces for token in piece.token_ids]
        same = streamed == list(whole.token_ids) and "".join(p.text for p in pieces) == whole.text
        yield judge("stream", same, f"{'the same' if same else 'another'} answer from that seed")

        abandoned = client.stream(messages=messages, sampling=sampling | {"max_tokens": 400})
        next(abandoned)
        abandoned.cancel()
        while client.call("GetStatus").num_kv_pages_used > 0:
            continue
        same = client.call("Generate", messages=messages, sampling=sampling).text == whole.text
        yield judge("cancel", same, f"pages freed; then {'the same' if same else 'another'} answer")


def overlap(host: Host) -> Iterator[Row]:
    """No sanitizer sees a race between kernels. A small model's are short, so they overlap most."""
    num_tokens = 8 if host.emulated else 400
    sampling = {"max_tokens": num_tokens, "ignore_eos": True, "seed": 1, "logprobs": 0}

    def answer(flags: Command, kernels: str) -> list[float]:
        os.environ["LOCKSTEP_CUDA_KERNELS"] = kernels
        with serve(host, [TINY_MODEL, *SMALL_JOB, *flags]) as client:
            scored = client.call("Generate", prompt_token_ids=[5, 6], sampling=sampling).logprobs
            return [token.logprob for token in scored]

    for weights in "none", "int4":
        flags: Command = [f"--quantization={weights}"]
        early, serial = answer(flags, ""), answer(flags, "serial")
        same = sum(a == b for a, b in zip(early, serial, strict=True))
        yield judge(weights, same == num_tokens, f"{same} of {num_tokens} logprobs as in series")


def has_speed_targets(host: Host) -> bool:
    return "H100" in host.gpus[0] and "PCIe" not in host.gpus[0]


def model_to_time(host: Host) -> Command:
    model: Command = (
        [TINY_MODEL, *SMALL_JOB] if host.emulated else [LARGE_MODEL, "--max-model-len=4K"]
    )
    return [*model, "--load-format=dummy"]


def run_bench(host: Host, client: Client, load: Command) -> Any:
    """The report of `lockstep bench` with the flags in `load`."""
    command: Command = [LOCKSTEP, "bench", "--json", f"--server={client.address}", *load]
    return json.loads(host.output(command))


def time_streams(host: Host, client: Client, streams: int) -> Any:
    load: Command = [f"--concurrency={streams}", f"--requests={max(4, 2 * streams)}"]
    return run_bench(host, client, load + (TOY_LOAD if host.emulated else []))


def _bench(host: Host, client: Client, num_ranks: int, streams: int) -> Row:
    check = f"{num_ranks} GPU{'s' * (num_ranks > 1)}, {streams} stream{'s' * (streams > 1)}"
    report = time_streams(host, client, streams)
    rate = report["decode_tokens_per_second"]["median"]
    first_token_ms = report["time_to_first_token_ms"]["median"]
    if host.emulated:
        return judge(check, True, f"{report['requests']} requests at toy size")
    if streams > 1:
        return judge(
            check, True, f"{report['output_tokens_per_second']:.0f} output tokens/s in all"
        )
    detail = f"{rate:.1f} tokens/s; first token after {first_token_ms:.1f} ms"
    if num_ranks > 1 or not has_speed_targets(host):
        return judge(check, True, detail)
    target = TARGET_TOKENS_PER_SECOND
    return judge(check, rate >= target, f"{detail}; the target is {target} tokens/s")


def benchmark(host: Host) -> Iterator[Row]:
    for num_ranks in (1, 2)[: len(host.gpus)]:
        try:
            with serve(host, model_to_time(host), num_ranks=num_ranks) as client:
                for streams in (1, 2 if host.emulated else 64):
                    yield _bench(host, client, num_ranks, streams)
        except RuntimeError as error:
            yield failure(f"{num_ranks} GPU{'s' * (num_ranks > 1)}", error)
