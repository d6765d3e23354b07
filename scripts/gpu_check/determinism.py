"""Answers under drawn circumstances, against each request's answer alone on one rank."""

import random
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import random_models

from gpu_check.families import NUM_TOP, PLAIN_TOKENS, Mode, Model
from gpu_check.host import Command, Host
from gpu_check.runner import Row, failure, judge
from gpu_check.server import job_pool, serve

NUM_HEADS = 8  # Of the models below.
ALONE: Command = ["--max-num-seqs=1", "--no-enable-prefix-caching"]

Request = dict[str, Any]


@dataclass(frozen=True)
class Case:
    name: str
    flags: Command
    rank_counts: tuple[int, ...]


CASES = [
    Case("bf16", ["--deterministic"], (1, 2, 5)),
    Case("int4", ["--deterministic", "--quantization=int4", "--kv-cache-dtype=fp8"], (3, 4)),
    Case("off", [], (2,)),
]


def _draw_requests(draw: random.Random, count: int, context: int) -> list[Request]:
    """The long prompts begin alike. Even requests are greedy; every fourth scores its prompt."""
    prefix = draw.choices(PLAIN_TOKENS, k=context * 2 // 3)
    requests = []
    for i in range(count):
        prompt = prefix * (i % 3 == 0) + draw.choices(PLAIN_TOKENS, k=draw.randint(20, 30))
        # Few steps: ranks that share a GPU wait for each other's time slices in every collective.
        sampling: Request = {"max_tokens": min(16, context // 12), "ignore_eos": True, "seed": i}
        sampling |= {"temperature": i % 2 * 1.2, "top_p": draw.choice([1, 0.9])}
        sampling |= {"top_k": draw.choice([0, 30]), "repetition_penalty": draw.choice([1, 1.2])}
        sampling |= {"logprobs": NUM_TOP} | ({"prompt_logprobs": NUM_TOP} if i % 4 == 0 else {})
        requests.append({"prompt_token_ids": prompt, "sampling": sampling})
    return requests


def _draw_flags(draw: random.Random, num_ranks: int, context: int) -> Command:
    heads = [1] * num_ranks
    for _ in range(NUM_HEADS - num_ranks):
        heads[draw.randrange(num_ranks)] += 1
    return [
        f"--tensor-split={','.join(map(str, heads))}",
        f"--max-num-seqs={draw.randint(3, 20)}",
        f"--max-num-batched-tokens={draw.randint(20, 300)}",
        f"--max-batch-total-tokens={context + 32 * draw.randint(0, 4)}",
        f"--swap-space={draw.choice(['0', '64MiB'])}",
    ]


def _ask(host: Host, flags: Command, num_ranks: int, requests: list[Request]) -> list[Any]:
    with serve(host, flags, num_ranks=num_ranks) as client:
        calls = [client.start("Generate", **request) for request in requests]
        return [call.result() for call in calls]


def _bits(answer: Any) -> list[bytes]:
    return [place.SerializeToString() for place in (*answer.prompt_logprobs, *answer.logprobs)]


def _compare(check: str, case: Case, alone: Future[list[Any]], drawn: Future[list[Any]]) -> Row:
    try:
        pairs = list(zip(alone.result(), drawn.result(), strict=True))
    except Exception as error:
        return failure(check, error)
    count = sum(_bits(first) != _bits(second) for first, second in pairs)
    passed = (count == 0) == ("--deterministic" in case.flags)
    return judge(check, passed, f"{count} of {len(pairs)} answers differ from those alone")


def check(host: Host) -> Iterator[Row]:
    random_models.set_up(num_threads=1)
    draw = random.Random(0)
    # On a GPU the context crosses several splits of attention.
    name, count, context = ("llama3", 5, 128) if host.emulated else ("wide", 20, 1536)
    model = Model(name)
    requests = _draw_requests(draw, count, context)
    with job_pool() as pool:

        def start(case: Case, flags: Command, num_ranks: int) -> Future[list[Any]]:
            flags = [model.folder, f"--max-model-len={context}", *case.flags, *flags]
            return pool.submit(_ask, host, flags, num_ranks, requests)

        alone = {case.name: start(case, ALONE, 1) for case in CASES}
        drawn = [
            (case, num_ranks, start(case, _draw_flags(draw, num_ranks, context), num_ranks))
            for case in CASES
            for num_ranks in case.rank_counts
        ]
        for case, num_ranks, job in drawn:
            yield _compare(f"{case.name}, -np {num_ranks}", case, alone[case.name], job)
    outcome = model.compare(alone["bf16"].result()[::4], Mode(float32=False, eager=False))
    yield judge("bf16, accuracy", outcome.passed, outcome.detail)
