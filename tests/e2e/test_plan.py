"""`lockstep plan`, and that servers do as it says."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from memory_loads import MIB, planned_peak

from tests.checkpoint.hub.mock_hub import REPO, MockHub
from tests.e2e.harness import (
    EMULATED,
    FIXTURES,
    MODELS,
    MPIRUN,
    TIMEOUT,
    WORKER,
    as_json,
    assert_refused,
    copy_model,
    lockstep,
    needs_emulator,
)

GEMMA = FIXTURES / "configs" / "gemma-3-27b-it"
LLAMA = FIXTURES / "configs" / "llama-3.1-8b"
TINY = MODELS / "smollm2"
GIB = 1 << 30


def plan(*arguments):
    result = lockstep("plan", *arguments, "--json")
    assert result.stdout, result.stderr
    answer = json.loads(result.stdout)
    assert result.returncode == (0 if answer["fits"] else 3)
    assert len(result.stderr.splitlines()) == (0 if answer["fits"] else 1)
    return answer


def status(server):
    return as_json("status", "--server", server.address)


def test_gemma_takes_two_a100s_for_its_full_context():
    one = plan(GEMMA, "--gpu", "A100-40GB", "-np", 1)
    assert not one["fits"]
    assert (
        one["shortfall"]["bytes"] == planned_peak(one["ranks"][0]) - one["ranks"][0]["budget_bytes"]
    )
    suggested = [suggestion["flags"] for suggestion in one["suggestions"]]
    assert suggested == [["-np", "2"], ["--quantization", "int8"]]

    two = plan(GEMMA, "--gpu", "A100-40GB", "-np", 2)
    assert (two["fits"], two["max_model_len"], two["notes"]) == (True, 131072, [])
    assert all(
        planned_peak(rank) <= rank["budget_bytes"] < 0.92 * 40 * GIB for rank in two["ranks"]
    )
    assert plan(GEMMA, "--gpu", "a100 40gb") == two
    # Two cards of 1,555 GB/s read 27.0 billion weights of two bytes for each token.
    assert two["tokens_per_second_bound"] == pytest.approx(2 * 1555 / (2 * 27.0), rel=0.01)


def test_the_table_has_a_bar_for_each_rank_and_labels_its_bound():
    table = lockstep("plan", GEMMA, "--gpu", "A100-40GB").stdout
    assert "2 x A100-40GB fits with a context of 131072 tokens" in table
    assert table.count("[###") == 2
    assert "57.6 tokens/s for one stream; an upper bound" in table

    refused = lockstep("plan", GEMMA, "--gpu", "A100-40GB", "-np", 1)
    assert refused.returncode == 3
    assert "Each of these fits:\n  -np 2\n" in refused.stdout
    assert "tokens/s" not in refused.stdout


def test_halving_the_context_halves_the_cache():
    full, half = (
        plan(LLAMA, "--gpu", "H100", "--max-num-seqs", 1, "--max-model-len", length)["ranks"][0]
        for length in (65536, 32768)
    )
    assert full["kv_floor_bytes"] == full["kv_ceiling_bytes"] == 8 * GIB
    assert half["kv_floor_bytes"] == half["kv_ceiling_bytes"] == 4 * GIB


@pytest.mark.parametrize(
    ("word", "name", "vector_bytes"),
    [("bfloat16", "bfloat16", 256), ("int8", "int8", 132), ("fp8_e4m3", "fp8", 132)],
)
def test_the_type_of_the_cache_sets_its_size(word, name, vector_bytes):
    planned = plan(LLAMA, "--gpu", "H100", "--max-model-len", 65536, "--kv-cache-dtype", word)
    assert planned["kv_cache_dtype"] == name
    assert planned["ranks"][0]["kv_floor_bytes"] == 65536 * 32 * 8 * 2 * vector_bytes


def test_a_command_line_of_serve_can_be_planned():
    flags = ("--host", "127.0.0.1", "--grpc-port", 1, "--served-model-name", "a")
    assert plan(TINY, *flags)["ranks"] == plan(TINY)["ranks"]


def test_a_list_is_one_card_for_each_rank():
    unequal = plan(LLAMA, "--gpu", "H100,L4", "--tensor-split", "1,1")
    assert [rank["device"] for rank in unequal["ranks"]] == ["H100", "L4"]
    assert unequal["limiting_rank"] == 1
    # The L4 reads half of the 7.5 billion weights that are not the embedding.
    assert unequal["tokens_per_second_bound"] == pytest.approx(300 / 7.505, rel=0.01)

    sized = plan(LLAMA, "--gpu-memory", "40GiB, 30GB", "--gpu-memory-utilization", 0.5)
    assert [rank["budget_bytes"] for rank in sized["ranks"]] == [20 * GIB, 15 * 10**9]
    assert sized["tokens_per_second_bound"] is None


@pytest.mark.parametrize(
    "flags", [("--gpu=H100,L4", "-ts=1,1"), ("--gpu=L4,RTX 4090",), ("--gpu-memory=9G,20G",)]
)
def test_suggestions_for_a_list_can_be_planned(flags):
    suggestions = plan(GEMMA, *flags)["suggestions"]
    assert suggestions
    assert all(plan(GEMMA, *flags, *suggestion["flags"])["fits"] for suggestion in suggestions)


def test_the_plan_shows_the_shares_and_the_rank_that_limits_them():
    flags = (LLAMA, "--gpu", "H100", "--tensor-split", "3,1")
    assert plan(*flags)["shares"] == [
        {"num_heads": 24, "num_kv_heads": 6, "mlp_size": 10752, "vocab_size": 96192},
        {"num_heads": 8, "num_kv_heads": 2, "mlp_size": 3584, "vocab_size": 32064},
    ]
    table = lockstep("plan", *flags, "--deterministic").stdout
    assert "   1   8 of 32    2 of 8  25.0%       25.0%\n" in table
    assert "limited by the budget of rank 0" in table
    assert "deterministic" in table.splitlines()[0]


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("-np 3 -ts 3,1", "has 2 shares for 3 ranks"),
        ("--hosts localhost:2 -ts 3,2,1", "has 3 shares for 2 ranks"),
        ("-ts 99,1", "leaves rank 1 none of the model's 9 attention heads"),
        ("-ts 0,1", "leave it out of CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_bad_split_is_refused_with_a_good_one_before_weights_are_read(tmp_path, flags, text):
    shutil.copy(TINY / "config.json", tmp_path)
    refused = lockstep("serve", tmp_path, *flags.split())
    assert_refused(refused, 2, text)
    assert plan(TINY, *flags.split(), *refused.stderr.split()[-2:])["fits"]


def test_what_is_less_than_asked_for_is_said_aloud():
    flags = (LLAMA, "--gpu-memory", "24GiB", "--memory-limit", "1TB")
    context = plan(*flags)["max_model_len"]
    table = lockstep("plan", *flags).stdout
    assert f"the context is {context} tokens, the longest that fits" in table
    assert "budget is cut to 24.0 GiB" in table
    assert not plan(*flags, "-np", 1, "--max-model-len", context + 1)["fits"]


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--memory-limit 9G --gpu-memory-utilization 1", "--memory-limit and --gpu-memory-util"),
        ("--kv-cache-memory-bytes 1G --kv-cache-policy elastic", "--kv-cache-policy elastic"),
        ("--kv-cache-memory-bytes 2G --memory-limit 1G", "(2.0 GiB) is more than --memory-limit"),
        ("--gpu L4 --gpu-memory 24G", "--gpu and --gpu-memory"),
        ("--gpu L4 --device cpu", "--gpu describes GPUs, and --device cpu"),
        ("--gpu-memory 1G,2G -np 3", "-np is 3, but --gpu-memory lists 2"),
        ("--kv-cache-dtype fp8_e5m2", "fp8_e5m2 not in {auto,bfloat16,fp8,fp8_e4m3,int8}"),
        ("--gpu T4", "sm_75"),
        ("--gpu L4,", "A100-40GB"),
        ("--gpu-memory 40", "24GiB"),
        ("--device cuda", "--gpu"),
        ("--gpu L4 -np 33", "32 attention heads"),
    ],
)
def test_bad_flags_are_refused_by_name(flags, text):
    assert_refused(lockstep("plan", LLAMA, *flags.split()), 2, text)


def assert_serves_as_planned(server, planned):
    running = status(server)
    for key in ("fits", "max_model_len", "num_kv_pages", "kv_capacity", "caps"):
        assert running[key] == planned[key]
    for rank, expected in zip(running["ranks"], planned["ranks"], strict=True):
        assert rank.keys() > expected.keys()
        assert rank["planned"] == {k: v for k, v in expected.items() if k.endswith("_bytes")}
        assert rank["weights_bytes"] == expected["weights_bytes"]
        assert rank["workspace_bytes"] == expected["workspace_bytes"]
        assert rank["kv_committed_bytes"] == expected["kv_floor_bytes"]


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "-np 2 --threads 3 --memory-limit 200MiB --swap-space 0.01 --kv-idle-seconds 0.5",
        "-np 3 -ts 1,4,2 --gpu-memory-utilization 0.3 --kv-cache-policy fixed --max-num-seqs 2",
    ],
)
def test_a_server_has_the_plans_own_bytes(serve, flags):
    assert_serves_as_planned(serve(TINY, *flags.split()), plan(TINY, *flags.split()))


@pytest.mark.parametrize("declared", [None, "float32"])
def test_the_tensor_files_decide_the_type_if_they_are_at_hand(tmp_path, declared):
    folder = copy_model(TINY, tmp_path / "model", dtype=declared, torch_dtype=declared)
    assert plan(folder)["ranks"] == plan(TINY)["ranks"]
    (folder / "model.safetensors").unlink()
    assert (plan(folder)["ranks"] == plan(TINY)["ranks"]) == (declared is None)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--no-enable-prefix-caching --enable-prefix-caching", True),
        ("--enable-prefix-caching --no-enable-prefix-caching", False),
    ],
)
def test_the_last_word_on_prefix_caching_reaches_the_workers(serve, pb, flags, expected):
    server = serve(TINY, *flags.split())
    request = pb.GenerateRequest(prompt_token_ids=range(100), sampling={"max_tokens": 1})
    usages = [server.stub.Generate(request).usage for _ in range(2)]
    assert (usages[1].prompt_tokens_details.cached_tokens > 0) == expected


def test_a_split_gives_the_ranks_and_leaves_the_answer():
    flags = ("--prompt", "Hello", "--max-tokens", 8, "--temperature", 0, "--json")
    even, uneven = (
        lockstep("run", TINY, "--dtype", "float32", *flags, *split)
        for split in (("-np", 2), ("--tensor-split", "3,1"))
    )
    assert "uneven" not in even.stderr
    assert "the shares are uneven, following --tensor-split" in uneven.stderr
    assert "heads 7-8" in uneven.stderr
    expected = json.loads(even.stdout)
    logprobs = pytest.approx(expected["logprobs"], abs=1e-4)
    assert json.loads(uneven.stdout) == expected | {"logprobs": logprobs}


def assert_answers(server, pb):
    request = pb.GenerateRequest(prompt="Hi", sampling={"max_tokens": 2, "ignore_eos": True})
    assert server.stub.Generate(request).usage.completion_tokens == 2


def assert_each_suggestion_serves(serve, pb, model, flags, expected):
    refused = plan(model, *flags)
    line = lockstep("serve", model, *flags, "--grpc-port", 0)
    assert {suggestion["flags"][0] for suggestion in refused["suggestions"]} >= expected
    for suggestion in refused["suggestions"]:
        assert_refused(line, 3, suggestion["text"])
        server = serve(model, *flags, *suggestion["flags"])
        assert_serves_as_planned(server, plan(model, *flags, *suggestion["flags"]))
        assert_answers(server, pb)
        assert server.stop() == 0


def test_each_suggestion_starts_and_serves(serve, pb, tmp_path):
    model = copy_model(TINY, tmp_path / "model", max_position_embeddings=32768)
    flags = ("--max-model-len", 32768, "--max-num-seqs", 64)
    smallest = plan(model, *flags, "--memory-limit", 1)["ranks"][0]
    flags += ("--memory-limit", planned_peak(smallest) - 4 * MIB)
    expected = {"--max-model-len", "-np", "--memory-limit", "--max-num-batched-tokens"}
    assert_each_suggestion_serves(serve, pb, model, flags, expected)


def test_a_bare_worker_refuses_in_the_same_words():
    flags = ("--max-model-len", "2k", "--kv-cache-memory-bytes", "1MiB")
    launcher = lockstep("serve", TINY, *flags).stderr.removeprefix("lockstep: ")
    worker = subprocess.run(
        [WORKER, TINY, *flags, "--grpc-port=0"], capture_output=True, text=True, timeout=TIMEOUT
    )
    assert_refused(worker, 3, launcher.strip())
    assert "use --kv-cache-memory-bytes" in launcher


@pytest.mark.parametrize(("command", "exit_code"), [("plan --gpu H100", 0), ("serve", 3)])
def test_only_the_config_is_fetched(tmp_path, command, exit_code):
    hub = MockHub()
    try:
        config = (LLAMA / "config.json").read_bytes()
        hub.publish({"config.json": config, "tokenizer.json": b"{}", "model.safetensors": b"x"})
        env = {"PATH": os.environ["PATH"], "HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)}
        limit = ("--memory-limit", "1GiB") if exit_code else ()
        result = lockstep(*command.split(), REPO, *limit, env=env)
    finally:
        hub.close()
    assert result.returncode == exit_code, result.stderr
    assert [path.name for path in tmp_path.glob("hub/*/snapshots/*/*")] == ["config.json"]


@needs_emulator
class TestOnThisHostsGpus:
    @pytest.fixture(autouse=True)
    def gpus(self, monkeypatch):
        monkeypatch.setenv("LD_LIBRARY_PATH", str(EMULATED))
        monkeypatch.setenv("LOCKSTEP_EMULATED_MEMORY", str(40 * GIB))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    def test_the_default_is_the_fewest_that_fit(self, monkeypatch):
        assert [rank["device"] for rank in plan(GEMMA)["ranks"]] == ["Emulated GPU"] * 2
        assert len(plan(LLAMA)["ranks"]) == 1
        assert [rank["device"] for rank in plan(TINY, "--device", "cpu")["ranks"]] == ["cpu"]

        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
        assert_refused(lockstep("serve", GEMMA), 3, "use -np 2 (with 1 more GPU)")
        assert_refused(lockstep("plan", GEMMA, "-np", 2), 2, "only 1 can be seen")

    def test_serve_starts_that_many(self, serve):
        # The cache holds the context for two of the three KV heads.
        flags = ("--max-model-len", 64, "--max-num-seqs", 2, "--max-num-batched-tokens", 32)
        flags += ("--kv-cache-memory-bytes", "64KiB")
        planned = plan(TINY, *flags)
        assert len(planned["ranks"]) == 2
        server = serve(TINY, *flags)
        assert "taking 2 GPUs" in server.log
        assert_serves_as_planned(server, planned)

    def test_unlike_cards_take_the_planned_shares_and_give_the_same_answer(self, serve, pb):
        flags = (TINY, "--dtype", "float32", "--max-model-len", 64, "--max-num-seqs", 2)
        flags += ("--max-num-batched-tokens", 32)
        cards = 'LOCKSTEP_EMULATED_MEMORY=$((8 << 30 >> OMPI_COMM_WORLD_RANK)) exec "$0" "$@"'
        mpirun = (*MPIRUN, "--bind-to", "none")
        unlike = serve(*flags, program=(*mpirun, "-np", 2, "sh", "-c", cards, WORKER))
        assert "the shares are uneven, following the GPUs' memory" in unlike.log
        assert_serves_as_planned(unlike, plan(*flags, "--gpu-memory", "8GiB,4GiB"))

        even = serve(*flags, "-np", 2, "--device", "cpu")
        request = pb.GenerateRequest(prompt="Hi", sampling={"max_tokens": 4, "temperature": 0})
        assert unlike.stub.Generate(request).token_ids == even.stub.Generate(request).token_ids
        os.kill(unlike.endpoint["ranks"][0]["pid"], signal.SIGTERM)  # mpirun is slow to stop.
        assert unlike.process.wait(TIMEOUT) == 0

    def test_overhead_beyond_the_plan_comes_out_of_the_cache(self, serve, pb, monkeypatch):
        flags = ("--max-num-batched-tokens", 256, "--memory-limit", "1200MiB", "--enforce-eager")
        (planned,) = plan(TINY, *flags)["ranks"]
        monkeypatch.setenv("LOCKSTEP_EMULATED_CONTEXT", str(planned["overhead_bytes"] + 64 * MIB))
        server = serve(TINY, *flags)
        (rank,) = status(server)["ranks"]
        assert "more overhead than planned" in server.log
        assert rank["kv_ceiling_bytes"] <= planned["kv_ceiling_bytes"] - 64 * MIB
        assert planned_peak(rank) <= rank["budget_bytes"] == 1200 * MIB
        assert_answers(server, pb)

        monkeypatch.setenv("LOCKSTEP_EMULATED_CONTEXT", str(1200 * MIB))
        refused = lockstep("serve", TINY, *flags, "--grpc-port", 0)
        assert refused.returncode == 3
        assert "where the plan allowed" in refused.stderr.splitlines()[-1]
