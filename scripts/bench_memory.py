"""Measures what the memory plan promises, on the CPU. Exits with 1 if a promise is broken."""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from checkout import FIXTURES
from cpu_server import SMOLLM2, pb, plan, serve
from memory_loads import (
    MIB,
    allowed_gap,
    heaviest_load,
    planned_peak,
    process_bytes,
    random_request,
)
from promises import check_promises

TINY_MODEL = FIXTURES / "models/llama3"


def peak() -> bool:
    """SmolLM2 with not a byte of budget to spare, under the heaviest load."""
    held = True
    for num_ranks in (1, 2):
        job = [SMOLLM2, "-np", num_ranks, "--max-num-seqs=16", "--max-model-len=512"]
        job.append(f"--memory-limit={max(map(planned_peak, plan(*job)))}")
        with serve(*job) as server:
            outcomes = heaviest_load(pb, server.stub, num_seqs=16, num_queued=1000)
            print(f"-np {num_ranks}: {dict(outcomes)}")
            for rank, (pid, ledger) in enumerate(zip(server.pids, plan(*job), strict=True)):
                measured, planned = process_bytes(pid, "VmHWM"), planned_peak(ledger)
                print(
                    f"  rank {rank}: peak {measured / MIB:.1f} MiB, plan {planned / MIB:.1f} MiB,",
                    f"budget {ledger['budget_bytes'] / MIB:.1f} MiB",
                )
                held &= planned - allowed_gap(planned) <= measured <= ledger["budget_bytes"]
    return held


def soak() -> bool:
    """100,000 requests from 32 clients to two ranks of a tiny model; a fifth are cancelled."""

    def call(seed: int) -> None:
        kind, length = seed % 10, 1 + seed % 67
        # Each prompt comes five times, so that the prefix cache is at work too.
        request = random_request(pb, seed // 5, length, max_tokens=3, logprobs=seed % 4)
        if kind < 2:
            request.sampling.max_tokens = 200
            stream = server.stub.GenerateStream(request)
            if kind == 1:
                next(stream)
            stream.cancel()
        elif kind < 4:
            list(server.stub.GenerateStream(request))
        else:
            server.stub.Generate(request)

    sizes = []
    job = [TINY_MODEL, "-np", 2, "--max-model-len=512", "--kv-idle-seconds=1"]
    with serve(*job) as server, ThreadPoolExecutor(32) as clients:
        for end in range(10_000, 100_001, 10_000):
            list(clients.map(call, range(end - 10_000, end)))
            time.sleep(3)  # For the cache to shrink, and then the heap.
            sizes.append([process_bytes(pid, "VmRSS") for pid in server.pids])
            print(f"after {end:7,}:", ", ".join(f"{size / MIB:.2f} MiB" for size in sizes[-1]))
    return all(last <= first + MIB for first, last in zip(sizes[0], sizes[-1], strict=True))


def prefix() -> bool:
    """SmolLM2's time to first token for 2,000 tokens, new or repeated, and then 16 new ones."""

    def first_token(prefix_seed: int, rest_seed: int) -> float:
        request = random_request(pb, prefix_seed, 2000, max_tokens=1)
        request.prompt_token_ids.extend(random_request(pb, rest_seed, 16).prompt_token_ids)
        start = time.monotonic()
        server.stub.Generate(request)
        return time.monotonic() - start

    with serve(SMOLLM2) as server:
        pairs = [(first_token(seed, 100), first_token(seed, 101)) for seed in range(3)]
    new, repeated = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"new {new * 1000:.0f} ms, repeated {repeated * 1000:.0f} ms: {new / repeated:.1f} times")
    return bool(new >= 10 * repeated)


if __name__ == "__main__":
    sys.exit(check_promises("bench-memory", __doc__, peak, soak, prefix))
