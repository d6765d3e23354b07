"""Loads that press on a server's memory, for its tests and for bench_memory.py.

`pb` is the module generated from generate.proto, and `stub` a GenerateServiceStub.
"""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

MIB = 1 << 20
TIMEOUT = 600  # Only there to turn a hang into a failure.


def process_bytes(pid: int, field: str) -> int:
    """The kernel's count of VmRSS (resident now), VmHWM (its peak), or the like."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:"))


def planned_peak(ledger: dict[str, int]) -> int:
    parts = ("weights", "workspace", "overhead", "kv_ceiling")
    return sum(ledger[f"{part}_bytes"] for part in parts)


def allowed_gap(planned_bytes: int) -> float:
    """How far a rank's peak may be from its plan."""
    return max(0.05 * planned_bytes, 32 * MIB)


def random_request(
    pb: Any, seed: int, prompt_length: int, vocab_size: int = 250, **sampling: Any
) -> Any:
    """Its answer depends on nothing else, and it shares no prefix with another seed's."""
    prompt = random.Random(seed).choices(range(5, vocab_size), k=prompt_length)
    sampling = {"seed": seed, "temperature": 1, "ignore_eos": True} | sampling
    return pb.GenerateRequest(prompt_token_ids=prompt, sampling=sampling)


def heaviest_load(pb: Any, stub: Any, num_seqs: int, num_queued: int) -> Counter[str]:
    """Fills every slot with a full-length request that wants all the logprobs there are.

    Half of them stream. `num_queued` more wait behind, and are cancelled once the first have
    ended. Returns how often each status ended a call.
    """
    status = stub.GetStatus(pb.GetStatusRequest())
    biases = dict.fromkeys(range(min(status.vocab_size, 1024)), 0.5)

    def request(seed: int) -> Any:
        length = status.max_model_len - 48
        return random_request(pb, seed, length, logprobs=20, prompt_logprobs=20, logit_bias=biases)

    def read_to_end(call: Any) -> None:
        try:
            pieces = list(call) if call in streams else [call.result()]
            assert pieces[-1].usage.total_tokens == status.max_model_len
        except grpc.RpcError:
            pass  # Counted below.

    def num_open() -> int:
        now = stub.GetStatus(pb.GetStatusRequest())
        return int(now.num_requests_running + now.num_requests_waiting)

    queue = [request(seed) for seed in range(num_seqs, num_seqs + num_queued)]
    half = num_seqs // 2
    streams = [stub.GenerateStream(request(seed), timeout=TIMEOUT) for seed in range(half)]
    wholes = [
        stub.Generate.future(request(seed), timeout=TIMEOUT) for seed in range(half, num_seqs)
    ]
    # Newer gRPC hands calls over out of order, and the queue must not take the room of the first.
    while num_open() < num_seqs and not any(call.done() for call in wholes):
        pass
    calls = streams + wholes + [stub.Generate.future(each, timeout=TIMEOUT) for each in queue]
    with ThreadPoolExecutor(num_seqs) as readers:
        list(readers.map(read_to_end, calls[:num_seqs]))
    for call in calls:
        call.cancel()
    return Counter(call.code().name for call in calls)
