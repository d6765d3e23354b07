"""The step that holds a server's ledger against the driver's own count, as its KV cache moves."""

import os
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from gpu_check.host import LARGE_MODEL, TINY_MODEL, Command, Host
from gpu_check.runner import Row, Verdict, judge
from gpu_check.server import Client, serve

MIB = 1 << 20
GREEDY = {"temperature": 0, "ignore_eos": True}
HEAVY = {"logprobs": 20, "prompt_logprobs": 20, "top_p": 0.9, "repetition_penalty": 1.1}

# Page tables grow with the cache, and nvidia-smi rounds.
DRIFT_BYTES = 32 * MIB


@dataclass(frozen=True)
class Load:
    """A job, and requests that together want all of its cache."""

    model: Command
    num_requests: int
    context: int
    prompt_tokens: int

    def flags(self) -> Command:
        limits = [f"--max-model-len={self.context}", f"--max-num-seqs={self.num_requests}"]
        return [*self.model, *limits, "--kv-idle-seconds=3"]


def _prompt(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(256), k=length)


def size_text(num_bytes: int) -> str:
    return f"{num_bytes / MIB:.0f} MiB"


def charged_to(host: Host, pid: int) -> int | None:
    """What the driver charges to a process; None if it is not listed, as in many containers."""
    if host.emulated:
        with open("gpu0") as record:
            return sum(int(size) for owner, _, size in map(str.split, record) if int(owner) == pid)
    query = ["--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    listing = [line.split(", ") for line in host.output(["nvidia-smi", *query]).splitlines()]
    ours = [size for owner, size in listing if len(listing) == 1 or owner == str(pid)]
    return int(ours[0]) * MIB if ours and ours[0].isdigit() else None


def _against_ledger(check: str, charged: int | None, at_ready: Any, kv_bytes: int) -> Row:
    """The overhead is the one measured at ready, so any later allocation but KV shows."""
    if charged is None or not at_ready.HasField("overhead_bytes"):
        return Row(check, Verdict.SKIPPED, "the driver does not show this process")
    ledger = at_ready.planned
    expected = ledger.weights_bytes + ledger.workspace_bytes + at_ready.overhead_bytes + kv_bytes
    return judge(
        check,
        abs(charged - expected) <= DRIFT_BYTES and charged <= ledger.budget_bytes,
        f"the driver counts {size_text(charged)}, the ledger {size_text(expected)}"
        f" with {size_text(kv_bytes)} of KV; the budget is {size_text(ledger.budget_bytes)}",
    )


def _overhead(check: str, rank: Any) -> Row:
    if not rank.HasField("overhead_bytes"):
        return Row(check, Verdict.SKIPPED, "NVML does not show this process")
    bound = rank.planned.overhead_bytes
    detail = f"{size_text(rank.overhead_bytes)} measured, {size_text(bound)} planned"
    return judge(check, rank.overhead_bytes <= bound, detail)


def _rank(client: Client) -> Any:
    return client.call("GetStatus").ranks[0]


def _wait_for_floor(client: Client) -> None:
    while (rank := _rank(client)).kv_committed_bytes > rank.planned.kv_floor_bytes:
        time.sleep(0.05)


def _follow_the_load(host: Host, client: Client, load: Load) -> Iterator[Row]:
    at_ready = _rank(client)
    floor, ceiling = at_ready.planned.kv_floor_bytes, at_ready.planned.kv_ceiling_bytes
    yield _overhead("overhead", at_ready)
    yield _against_ledger("at ready", charged_to(host, at_ready.pid), at_ready, floor)

    sampling = HEAVY | {"ignore_eos": True}
    calls = [
        client.start("Generate", prompt_token_ids=_prompt(i, load.prompt_tokens), sampling=sampling)
        for i in range(load.num_requests)
    ]
    most_kv = 0
    readings = []
    is_over = False
    while not is_over:
        is_over = all(call.done() for call in calls)
        most_kv = max(most_kv, _rank(client).kv_committed_bytes)
        readings.append(charged_to(host, at_ready.pid))
        time.sleep(0.02)
    for call in calls:
        call.result()
    detail = f"from {size_text(floor)} to {size_text(most_kv)}; the ceiling is {size_text(ceiling)}"
    yield judge("growth", floor < most_kv <= ceiling, detail)
    peak = max(filter(None, readings), default=None)
    yield _against_ledger("under load", peak, at_ready, most_kv)

    _wait_for_floor(client)
    yield _against_ledger("after idle", charged_to(host, at_ready.pid), at_ready, floor)


def _pauses(client: Client, load: Load, seed: int) -> list[float]:
    """The times between one stream's tokens, in ms, in a batch that only decodes."""
    sampling = GREEDY | {"max_tokens": load.context // 4}
    others = [
        client.start("Generate", prompt_token_ids=_prompt(seed + i, 1), sampling=sampling)
        for i in range(1, load.num_requests)
    ]
    stream = client.stream(prompt_token_ids=_prompt(seed, 1), sampling=sampling)
    times = [time.monotonic() for _ in stream]
    for call in others:
        call.result()
    return [1000 * (later - earlier) for earlier, later in pairwise(times)]


def _latency(host: Host, client: Client, load: Load) -> Row:
    """The second batch comes before the memory of the first is handed back."""
    growing = _pauses(client, load, 1000)
    kv_bytes = _rank(client).kv_committed_bytes
    grown = _pauses(client, load, 2000)
    if host.emulated:
        return judge("latency", True, f"{len(growing) + len(grown)} steps at toy size")
    detail = "; ".join(
        f"{when}: median {statistics.median(pauses):.1f} ms, longest {max(pauses):.1f} ms"
        for when, pauses in ((f"growing to {size_text(kv_bytes)}", growing), ("grown", grown))
    )
    return judge("latency", True, f"{detail}; there is no target")


def _swap_and_prefixes(host: Host) -> Iterator[Row]:
    """In fp32, where a batch's rounding is too small to change a token."""
    flags: Command = [TINY_MODEL, "--dtype=float32", "--max-model-len=160", "--max-num-seqs=8"]
    flags += ["--max-num-batched-tokens=64", "--kv-cache-memory-bytes=1MiB", "--swap-space=0.1"]
    sampling = GREEDY | {"max_tokens": 70, "repetition_penalty": 1.3}
    prompts = [_prompt(0, 64) + _prompt(i, 20) for i in range(1, 9)]
    with serve(host, flags) as client:

        def start(prompt: list[int], **more: Any) -> Any:
            return client.start("Generate", prompt_token_ids=prompt, sampling=sampling | more)

        # Scoring a prompt bypasses the prefix cache.
        alone = [start(prompt, prompt_logprobs=0).result().token_ids for prompt in prompts]
        answers = [call.result() for call in [start(prompt) for prompt in prompts]]
        status = client.call("GetStatus")
    same = [answer.token_ids for answer in answers] == alone
    outcome = f"{'the same' if same else 'other'} tokens as alone"
    yield judge("swap", same and status.num_swaps > 0, f"{status.num_swaps} swaps; {outcome}")
    cached = status.num_cached_tokens
    yield judge("prefix hits", same and cached > 0, f"{cached} cached tokens; {outcome}")


def check(host: Host) -> Iterator[Row]:
    if host.emulated:
        os.environ["LOCKSTEP_EMULATED_CARDS"] = os.getcwd()
        load = Load([TINY_MODEL, "--max-num-batched-tokens=64"], 24, 96, 65)
    else:
        load = Load([LARGE_MODEL, "--load-format=dummy"], 32, 1024, 960)
    with serve(host, load.flags()) as client:
        yield from _follow_the_load(host, client, load)
        yield _latency(host, client, load)
    yield from _swap_and_prefixes(host)
    if len(host.gpus) > 1:
        with serve(host, load.flags(), num_ranks=2) as client:
            for rank in client.call("GetStatus").ranks:
                yield _overhead(f"overhead, rank {rank.rank} of 2", rank)
