"""The memory plan against what the kernel charges to real CPU ranks. All of it counts bytes."""

import resource
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from memory_loads import (
    MIB,
    allowed_gap,
    heaviest_load,
    planned_peak,
    process_bytes,
    random_request,
)

from tests.e2e.harness import MODELS, TIMEOUT, as_json, copy_config, wait_until

MODEL = MODELS / "llama3"
BYTES_PER_TOKEN = 1024  # Of its KV, on all ranks together.


def json_ranks(*arguments):
    return as_json(*arguments)["ranks"]


def measured(server):
    return json_ranks("status", "--endpoint-file", server.endpoint_file)


def is_at(server, bound):
    return all(rank["kv_committed_bytes"] == rank[f"kv_{bound}_bytes"] for rank in measured(server))


def generate_all(server, requests):
    calls = [server.stub.Generate.future(request, timeout=TIMEOUT) for request in requests]
    return [call.result().token_ids for call in calls]


@pytest.fixture
def load(pb):
    return lambda server: server.stub.GetStatus(pb.GetStatusRequest())


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """For dummy weights. It has 32 KiB of KV for each token, and little to compute."""
    folder = tmp_path_factory.mktemp("wide")
    wider = {"num_key_value_heads": 8, "head_dim": 256, "num_hidden_layers": 4, "hidden_size": 32}
    copy_config(MODEL, folder, **wider)
    return [folder, "--load-format", "dummy"]


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_the_peak_is_under_the_budget_and_near_the_plan(serve, pb, num_ranks):
    job = [MODEL, "-np", num_ranks, "--max-num-seqs", 64, "--max-model-len", 384]
    # A budget that is just too small for every slot, so that the plan leaves none of it.
    job += ["--memory-limit", planned_peak(json_ranks("plan", *job)[0]) - MIB]
    plan = json_ranks("plan", *job)
    server = serve(*job)

    for rank, ledger in zip(measured(server), plan, strict=True):
        assert rank["weights_bytes"] == ledger["weights_bytes"]
        assert rank["workspace_bytes"] == ledger["workspace_bytes"]
        assert rank["kv_committed_bytes"] == ledger["kv_floor_bytes"]
        assert 0 < rank["overhead_bytes"] <= ledger["overhead_bytes"]

    outcomes = heaviest_load(pb, server.stub, num_seqs=64, num_queued=1000)
    assert outcomes["OK"] >= 64 and outcomes["RESOURCE_EXHAUSTED"] > 0, outcomes
    assert set(outcomes) <= {"OK", "RESOURCE_EXHAUSTED", "CANCELLED"}
    wait_until(lambda: is_at(server, "ceiling"), "the cache to reach its ceiling")
    for pid, ledger in zip(server.pids, plan, strict=True):
        peak, planned = process_bytes(pid, "VmHWM"), planned_peak(ledger)
        print(f"peak {peak / MIB:.1f} MiB, plan {planned / MIB:.1f} MiB, {outcomes}")
        assert planned - allowed_gap(planned) <= peak <= ledger["budget_bytes"]


def test_with_a_fixed_cache_an_idle_server_is_near_its_plan(serve, wide_model):
    job = [*wide_model, "-np", 2, "--kv-cache-memory-bytes", "64MiB"]
    server = serve(*job)
    for pid, ledger in zip(server.pids, json_ranks("plan", *job), strict=True):
        planned = planned_peak(ledger)
        assert planned - allowed_gap(planned) <= process_bytes(pid, "VmRSS") <= planned


def test_three_servers_share_a_device(serve, pb):
    servers = [serve(MODEL, "--gpu-memory-utilization", 0.3, wait=False) for _ in range(3)]
    request = random_request(pb, 0, 10, max_tokens=8)
    answers = [generate_all(server.wait_until_ready(), [request]) for server in servers]
    assert len(answers[0][0]) == 8
    assert answers == [answers[0]] * 3


def test_memory_follows_the_load_down_even_under_a_trickle(serve, pb, wide_model):
    server = serve(*wide_model, "-np", 2, "--max-model-len", 128, "--kv-idle-seconds", 0.3)

    def trickle():
        return generate_all(server, [random_request(pb, 0, 4, max_tokens=2)])

    def growth():
        sizes = [process_bytes(pid, "VmRSS") for pid in server.pids]
        return [size - start for size, start in zip(sizes, starts, strict=True)]

    trickle()
    starts = [process_bytes(pid, "VmRSS") for pid in server.pids]
    for meanwhile in (lambda: True, trickle):
        requests = [random_request(pb, seed, 33, max_tokens=32) for seed in range(64)]
        streams = [server.stub.GenerateStream(request, timeout=TIMEOUT) for request in requests]
        with ThreadPoolExecutor(64) as readers:
            answers = readers.map(list, streams)
            # Their two pages each come to 64 MiB on a rank.
            wait_until(lambda: min(growth()) > 48 * MIB, "memory to rise")
            assert {answer[-1].usage.completion_tokens for answer in answers} == {32}
        wait_until(lambda go=meanwhile: go() and max(growth()) < 3 * MIB, "memory to fall")
        wait_until(lambda go=meanwhile: go() and is_at(server, "floor"), "the floor")


def test_growth_that_fails_on_one_rank_leaves_a_full_cache(serve, pb, load, tmp_path):
    longer = {"max_position_embeddings": 1 << 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    copy_config(MODEL, tmp_path, **longer)
    server = serve(tmp_path, "--load-format", "dummy", "-np", 2)  # Its floor is 8,192 tokens.
    follower = server.pids[1]
    limits = resource.prlimit(follower, resource.RLIMIT_DATA)
    # Room for its heap, but not for the 8 MiB by which the cache grows.
    data_bytes = process_bytes(follower, "VmData") + 4 * MIB
    resource.prlimit(follower, resource.RLIMIT_DATA, (data_bytes, limits[1]))

    crowd = [random_request(pb, seed, 200, max_tokens=100) for seed in range(48)]
    answers = generate_all(server, crowd)
    assert load(server).num_preemptions > 0
    too_long = random_request(pb, 0, 8300, max_tokens=1)
    with pytest.raises(grpc.RpcError) as refusal:
        generate_all(server, [too_long])
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert load(server).num_kv_pages_used == 0
    wait_until(lambda: is_at(server, "floor"), "every rank to be back at the floor")

    resource.prlimit(follower, resource.RLIMIT_DATA, limits)
    wait_until(
        lambda: not server.stub.Generate.future(too_long, timeout=TIMEOUT).exception(),
        "the cache to grow again",
    )
    assert generate_all(server, crowd) == answers


CACHE_TOKENS = 1024


@pytest.fixture(scope="module")
def crowd(serve_for_module, pb):
    """500 requests, and the tokens that each gives alone."""
    requests = [
        random_request(pb, seed // 2, 5 + seed % 37, max_tokens=3 + seed % 9) for seed in range(500)
    ]
    for request in requests[200:264]:
        request.sampling.max_tokens = 120  # Together they outgrow what they were admitted with.
    for request in requests[::3]:
        request.sampling.repetition_penalty = 1.3  # It reads tokens that a swap must restore.
    demand = sum(len(r.prompt_token_ids) + r.sampling.max_tokens for r in requests)
    assert demand >= 20 * CACHE_TOKENS
    server = serve_for_module(MODEL, "-np", 2, "--max-num-seqs", 1, "--no-enable-prefix-caching")
    return requests, generate_all(server, requests)


@pytest.mark.parametrize("swap_bytes", [0, 64 * MIB, 64 << 10], ids=["none", "ample", "tiny"])
def test_twenty_times_the_cache_changes_no_token(serve, load, crowd, swap_bytes):
    requests, alone = crowd
    cache_bytes = CACHE_TOKENS * BYTES_PER_TOKEN // 2
    server = serve(
        *(MODEL, "-np", 2, "--max-model-len", 192, "--kv-cache-memory-bytes", cache_bytes),
        *("--swap-space", f"{swap_bytes >> 10}KiB"),
    )
    assert generate_all(server, requests) == alone
    status = load(server)
    assert status.num_kv_pages * 32 == CACHE_TOKENS
    print(f"{status.num_preemptions} preemptions, {status.num_swaps} swaps")
    assert status.num_preemptions > 0
    assert (status.num_swaps > 0) == (swap_bytes > 0)
    assert (status.num_swaps == status.num_preemptions) == (swap_bytes > MIB)
    assert (status.num_kv_pages_used, status.num_swap_pages_used) == (0, 0)
