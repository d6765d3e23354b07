"""Servers on emulated GPUs, held against the cards' own records of every allocation."""

import itertools
import os
import re
from collections import Counter

import pytest

from tests.e2e.harness import (
    EMULATED,
    MODELS,
    TIMEOUT,
    as_json,
    assert_refused,
    lockstep,
    needs_emulator,
    wait_until,
)

pytestmark = needs_emulator

MIB = 1 << 20
CARD_BYTES = 4096 * MIB
CONTEXT_BYTES = 300 * MIB

# Its pages are large, so a few short requests fill megabytes.
MODEL = MODELS / "gemma3_text"
SMALL = ("--max-model-len", 64, "--max-num-seqs", 2, "--max-num-batched-tokens", 32)
WIDE = ("--max-model-len", 64, "--max-num-seqs", 32, "--max-num-batched-tokens", 72)


class Card:
    """The emulator's record of one GPU, as tests/cuda/emulator/emulator.h describes it."""

    def __init__(self, path):
        self._path = path

    def events(self, pid=None):
        lines = map(str.split, self._path.read_text().splitlines())
        return [(kind, int(size)) for owner, kind, size in lines if pid in (None, int(owner))]

    def held(self, pid=None):
        held = Counter()
        for kind, size in self.events(pid):
            held[kind] += size
        return held

    def peak(self, pid):
        return max(itertools.accumulate(size for _, size in self.events(pid)))

    def neighbour_takes(self, size):
        with self._path.open("a") as record:
            record.write(f"{os.getpid()} malloc {size}\n")


@pytest.fixture(autouse=True)
def cards(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(EMULATED))
    monkeypatch.setenv("LOCKSTEP_EMULATED_CARDS", str(tmp_path))
    monkeypatch.setenv("LOCKSTEP_EMULATED_MEMORY", str(CARD_BYTES))
    monkeypatch.setenv("LOCKSTEP_EMULATED_CONTEXT", str(CONTEXT_BYTES))
    return [Card(tmp_path / f"gpu{index}") for index in range(2)]


@pytest.fixture
def status(pb):
    return lambda server: server.stub.GetStatus(pb.GetStatusRequest(), timeout=TIMEOUT)


@pytest.fixture
def generate(pb):
    """generate(server, count, **sampling) sends different prompts at once, and gives the tokens."""

    def generate(server, count, **sampling):
        sampling = {"max_tokens": 10, "ignore_eos": True, "temperature": 0} | sampling
        calls = [
            server.stub.Generate.future(
                pb.GenerateRequest(prompt_token_ids=range(i, i + 33 + i % 5), sampling=sampling),
                timeout=TIMEOUT,
            )
            for i in range(count)
        ]
        outputs = [list(call.result().token_ids) for call in calls]
        assert all(len(output) == sampling["max_tokens"] for output in outputs)
        return outputs

    return generate


def planned(*flags):
    return as_json("plan", MODEL, *flags)["ranks"][0]


def test_the_heaviest_load_keeps_to_the_ledger(serve, status, generate, cards, monkeypatch):
    # The budget leaves 4 MiB for KV, and the overhead comes to within 16 MiB of its bound.
    plan = planned(*WIDE, "-np", 2)
    fixed = plan["weights_bytes"] + plan["workspace_bytes"] + plan["overhead_bytes"]
    monkeypatch.setenv("LOCKSTEP_EMULATED_NCCL", str(plan["overhead_bytes"] - 316 * MIB))
    flags = ["--memory-limit", fixed + 4 * MIB, "--kv-idle-seconds", 0.2, "--swap-space", 0.01]
    server = serve(MODEL, *WIDE, "-np", 2, *flags)

    ranks = list(zip(status(server).ranks, cards, strict=True))
    at_ready = [len(card.events()) for card in cards]
    for rank, card in ranks:
        ledger, held = rank.planned, card.held()
        assert rank.weights_bytes == ledger.weights_bytes
        assert rank.workspace_bytes == ledger.workspace_bytes
        assert held.pop("malloc") == ledger.weights_bytes + ledger.workspace_bytes
        assert held.pop("physical") == rank.kv_committed_bytes == ledger.kv_floor_bytes
        assert held.total() == rank.overhead_bytes <= ledger.overhead_bytes
        assert ledger.kv_floor_bytes < ledger.kv_ceiling_bytes == 4 * MIB

    def has_been_full(rank, card):
        allocated = rank.weights_bytes + rank.workspace_bytes + rank.planned.kv_ceiling_bytes
        return card.peak(rank.pid) >= allocated + rank.overhead_bytes

    sampling = {"logprobs": 20, "prompt_logprobs": 20, "repetition_penalty": 1.2, "top_p": 0.9}
    wait_until(
        lambda: (
            generate(server, 32, **sampling, temperature=1, logit_bias={5: 1})
            and all(itertools.starmap(has_been_full, ranks))
        ),
        "a full cache",
    )
    for count in (1, 2):  # Prefix hits, and steps of a few rows.
        generate(server, count)
    wait_until(
        lambda: all(card.held()["physical"] == rank.planned.kv_floor_bytes for rank, card in ranks),
        "the floor",
    )

    for (rank, card), num_events in zip(ranks, at_ready, strict=True):
        assert {kind for kind, _ in card.events()[num_events:]} == {"physical"}
        allocated = rank.weights_bytes + rank.workspace_bytes + rank.planned.kv_ceiling_bytes
        assert card.peak(rank.pid) == allocated + rank.overhead_bytes
        assert 0 <= rank.planned.budget_bytes - card.peak(rank.pid) < 32 * MIB


def test_a_deterministic_server_loads_its_own_matmuls_before_ready(serve, generate, cards):
    flags = (*WIDE, "--max-num-seqs", 2, "--quantization", "int8", "--enforce-eager")
    with_blas, without = (planned(*flags, *more) for more in ((), ("--deterministic",)))
    assert with_blas["workspace_bytes"] - without["workspace_bytes"] > 30 * MIB
    server = serve(MODEL, *flags, "--deterministic")
    at_ready = len(cards[0].events())
    generate(server, 3, max_tokens=2, prompt_logprobs=1)
    assert {kind for kind, _ in cards[0].events()[at_ready:]} <= {"physical"}
    assert "cublas" not in cards[0].held()


def test_a_neighbour_of_one_rank_only_delays_growth(serve, status, generate, cards):
    server = serve(MODEL, *WIDE, "-np", 2, "--dtype", "float32", "--enforce-eager")
    before = status(server).ranks[1]
    floor = before.planned.kv_floor_bytes
    rest = CARD_BYTES - cards[1].held().total()
    cards[1].neighbour_takes(rest)

    crowded = wait_until(
        lambda: (outputs := generate(server, 12)) and "stays at" in server.log and outputs,
        "a failure to grow",
    )
    assert "rank 1: the KV cache stays at" in server.log
    assert cards[1].peak(before.pid) == cards[1].held(before.pid).total()
    wait_until(lambda: cards[0].held()["physical"] == floor, "rank 0 to give back what it got")
    assert status(server).ranks[1].overhead_bytes == before.overhead_bytes

    cards[1].neighbour_takes(-rest)

    def grows():
        assert generate(server, 12) == crowded
        return all(rank.kv_committed_bytes > floor for rank in status(server).ranks)

    wait_until(grows, "growth")


def test_three_servers_start_together_on_one_card(serve, status, generate, cards):
    flags = [*SMALL, "-np", 1, "--gpu-memory-utilization", 0.3]
    servers = [serve(MODEL, *flags, wait=False) for _ in range(3)]
    answers = [generate(server.wait_until_ready(), 1) for server in servers]
    assert answers == [answers[0]] * 3

    ranks = [status(server).ranks[0] for server in servers]
    for rank in ranks:
        assert rank.planned == ranks[0].planned
        assert rank.overhead_bytes == ranks[0].overhead_bytes > CONTEXT_BYTES
        assert 0 < cards[0].peak(rank.pid) <= rank.planned.budget_bytes <= 0.3 * CARD_BYTES


@pytest.mark.parametrize(
    ("fault", "neighbour_bytes", "is_measured"),
    [("host_pids", 0, True), ("host_pids", MIB, False), ("no_nvml", 0, False)],
)
def test_overhead_is_unset_unless_it_is_surely_ours(
    serve, status, cards, fault, neighbour_bytes, is_measured
):
    cards[0].neighbour_takes(neighbour_bytes)
    server = serve(MODEL, *SMALL, "-np", 1, env={"LOCKSTEP_EMULATED_FAULT": fault})
    assert status(server).ranks[0].HasField("overhead_bytes") == is_measured


def run(*flags):
    return lockstep("run", MODEL, *SMALL, "--raw", "--prompt", "Hi", "--max-tokens", 2, *flags)


def test_a_rank_is_not_its_own_neighbour(cards):
    plan = planned(*SMALL, "-np", 1)
    parts = ("weights_bytes", "workspace_bytes", "overhead_bytes", "kv_floor_bytes")
    cards[0].neighbour_takes(CARD_BYTES - sum(plan[part] for part in parts))
    assert run("-np", 1).returncode == 0
    cards[0].neighbour_takes(1)
    result = run("-np", 1)
    assert result.returncode == 3, result.stderr


# An overhead beyond its bound leaves as little free as a neighbour that came after the plan.
@pytest.mark.parametrize(
    ("setting", "size", "what"),
    [
        ("CONTEXT", CARD_BYTES - 70_000, "the check of its kernels"),
        ("CONTEXT", CARD_BYTES - 20 * MIB, "MiB of workspace"),
        ("NCCL", CARD_BYTES, "NCCL's buffers"),
        ("GRAPH_NODE", CARD_BYTES, "CUDA to capture a graph"),
    ],
)
def test_running_out_at_start_up_does_not_fit(monkeypatch, setting, size, what):
    monkeypatch.setenv(f"LOCKSTEP_EMULATED_{setting}", str(size))
    result = run("-np", 2)
    assert result.returncode == 3, result.stderr
    assert re.match(f".*does not fit.* too little for .*{what}", result.stderr.splitlines()[-1])


@pytest.mark.parametrize(("granularity", "text"), [(0, "this GPU lacks"), (4 * MIB, "are 4.0 MiB")])
def test_without_virtual_memory_the_cache_can_be_fixed(monkeypatch, granularity, text):
    monkeypatch.setenv("LOCKSTEP_EMULATED_GRANULARITY", str(granularity))
    flags = ("-np", 1, "--max-num-seqs", 16, "--enforce-eager")
    refused = run(*flags)
    assert_refused(refused, 1, text)
    assert "--kv-cache-policy fixed" in refused.stderr
    assert run(*flags, "--kv-cache-policy", "fixed").returncode == 0
