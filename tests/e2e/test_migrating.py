"""Launch lines made for vLLM and text-generation-inference do what they say."""

import os
import shutil
from pathlib import Path

import grpc
import pytest

from tests.checkpoint.hub.mock_hub import REPO, MockHub
from tests.e2e.harness import (
    MODELS,
    WORKER,
    as_json,
    assert_refused,
    copy_model,
    descendants,
    lockstep,
)

MODEL = MODELS / "smollm2"
TEMPLATE = "{{ greeting }}\n{% for m in messages %}[{{ m.content }}]{% endfor %}"
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def folder(tmp_path):
    """A copy of the model with a longer context."""
    return copy_model(MODEL, tmp_path / "model", max_position_embeddings=16384)


def generate(server, pb, sampling, **prompt):
    request = pb.GenerateRequest(**prompt, sampling={"ignore_eos": True, **sampling})
    return server.stub.Generate(request)


def test_a_vllm_line_with_a_config_file(serve, pb, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    config = tmp_path / "serve.yaml"
    config.write_text(
        f"tensor_parallel_size: 3\nchat-template: {template}\ntrust-remote-code: true\n"
        "override-generation-config: {top_k: 1, max_new_tokens: 9}\n"
        "default-chat-template-kwargs:\n  greeting: Hello\n"
    )
    server = serve(
        *("--model", MODEL, "--tensor-parallel-size", 2, "--config", config),
        *("--served-model-name", "first", "second", "--tool-call-parser", "mistral"),
    )
    status = server.stub.GetStatus(pb.GetStatusRequest())
    assert (status.model, len(status.ranks)) == ("first", 2)
    assert server.log.count("trust-remote-code: ignored") == 1
    assert server.log.count("tool-call parser mistral, reasoning parser none") == 1
    assert f"ready: gRPC on {server.address} and HTTP on {server.endpoint['http']}\n" in server.log

    prompt = server.stub.Tokenize(pb.TokenizeRequest(messages=CHAT)).token_ids
    assert server.stub.Detokenize(pb.DetokenizeRequest(token_ids=prompt)).text == "Hello\n[Hi]"
    greedy = generate(server, pb, {"temperature": 0, "max_tokens": 9}, messages=CHAT)
    assert generate(server, pb, {"max_tokens": 50}, messages=CHAT).token_ids == greedy.token_ids
    assert len(generate(server, pb, {"max_tokens": 2}, messages=CHAT).token_ids) == 2


def test_a_tgi_line_with_its_variables(serve, pb, folder):
    env = {
        "NUM_SHARD": "2",
        "MAX_INPUT_TOKENS": "8000",
        "MAX_TOTAL_TOKENS": "8192",
        "MAX_BATCH_PREFILL_TOKENS": "16182",
        "MAX_BATCH_TOTAL_TOKENS": "20000",
        "HOSTNAME": "a-pod.invalid",
    }
    server = serve(folder, "--quantize", "bitsandbytes", env=env)
    status = server.stub.GetStatus(pb.GetStatusRequest())
    assert (len(status.ranks), status.max_model_len) == (2, 8192)
    assert status.num_kv_pages * 32 == 20000
    assert server.address.startswith("127.0.0.1:")

    generate(server, pb, {"max_tokens": 1}, prompt_token_ids=[7] * 2100)
    assert server.stub.GetStatus(pb.GetStatusRequest()).num_steps == status.num_steps + 1
    with pytest.raises(grpc.RpcError, match="8000"):
        generate(server, pb, {"max_tokens": 1}, prompt_token_ids=[7] * 8001)

    def planned(*flags, env=None):
        return as_json("plan", folder, *flags, env=os.environ | (env or {}))["ranks"]

    ours = "-np 2 -q int8 --max-model-len 8192 --max-num-batched-tokens 16182"
    theirs = planned("--quantize", "bitsandbytes", env=env)
    assert theirs == planned(*ours.split(), "--max-batch-total-tokens", "20k")


def test_the_kv_pool_bounds_a_context_that_is_left_out():
    assert as_json("plan", MODEL, "--max-batch-total-tokens", 640)["max_model_len"] == 640


@pytest.mark.parametrize(
    ("variables", "flags", "text"),
    [
        ("MAX_TOTAL_TOKENS=4096", "", "(MAX_TOTAL_TOKENS sets --max-model-len)"),
        ("MAX_BATCH_TOTAL_TOKENS=64", "--max-model-len 128", "cannot hold one request"),
        ("SHARDED=true", "--trust-remote-code", "add --num-shard"),
        ("", "--chat-template no/such.jinja", "--chat-template: cannot"),
        ("", "--chat-template {%if", "lockstep: --chat-template: line 1"),
        ("", "--generation-config no/such", "give auto, vllm or a folder"),
        ("", "--override-generation-config.top_p 2", "--override-generation-config: top_p"),
        ("", f"--tokenizer {MODELS}", "has no tokenizer"),
    ],
)
def test_what_cannot_be_done_gets_one_line(variables, flags, text):
    env = os.environ | dict(word.split("=") for word in variables.split())
    assert_refused(lockstep("serve", MODEL, "--port", 0, *flags.split(), env=env), 2, text)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("tokenizer.json", "tokenizer.json is a Git LFS pointer"),
        ("tokenizer.model", "tokenizer.model is a Git LFS pointer"),
        ("vocab.json", "has vocab.json but not its merges.txt"),
        ("merges.txt", "has merges.txt but not its vocab.json"),
    ],
)
def test_a_tokenizer_that_was_left_behind_is_named(folder, file, text):
    (folder / "tokenizer.json").unlink()
    (folder / file).write_text("version https://git-lfs.github.com/spec/v1\nsize 499723\n")
    assert_refused(lockstep("serve", folder, "--port", 0), 2, text)


def test_a_template_that_cannot_be_rendered_only_rules_out_chat(serve, pb, folder):
    (folder / "chat_template.jinja").write_text("{% include 'other' %}")
    server = serve(folder, "--disable-log-requests", program=(WORKER,))
    assert server.log.count("warning: chat is unavailable") == 1
    assert server.log.count("--disable-log-requests: ignored") == 1
    assert not server.stub.GetStatus(pb.GetStatusRequest()).supports_chat


def test_the_tokenizer_and_the_sampling_defaults_may_come_from_elsewhere(serve, pb, folder):
    elsewhere = folder.with_name("elsewhere")
    elsewhere.mkdir()
    for file in folder.glob("tokenizer*"):
        shutil.move(file, elsewhere)
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3}')
    (elsewhere / "generation_config.json").write_text('{"max_new_tokens": 5}')
    for source, num_tokens in ("auto", 3), (elsewhere, 5), ("vllm", 30):
        flags = "--tokenizer", elsewhere, "--generation-config", source, "--max-model-len", 32
        server = serve(folder, *flags, program=(WORKER,))
        assert len(generate(server, pb, {}, prompt_token_ids=[7, 8]).token_ids) == num_tokens


def test_secrets_reach_the_ranks_by_their_environment_alone(serve, tmp_path):
    hub = MockHub()
    try:
        hub.publish({file.name: file.read_bytes() for file in MODEL.iterdir()})
        server = serve(
            *("--hf-token", "hub-secret", "--download-dir", tmp_path, "--tokenizer", REPO),
            *("--launcher", "mpirun", "--api-key", "one-secret", "two-secret", REPO),
            env={"HF_ENDPOINT": hub.url},
        )
    finally:
        hub.close()
    assert hub.requests[0].headers["Authorization"] == "Bearer hub-secret"
    assert list(tmp_path.glob("models--*/snapshots/*/config.json"))
    assert "secret" not in server.log.replace(str(tmp_path), "")
    mpirun, rank = (Path(f"/proc/{pid}") for pid in descendants(server.process.pid))
    for process in mpirun, rank:
        assert b"-secret" not in (process / "cmdline").read_bytes()
    assert b"LOCKSTEP_API_KEY=one-secret\ntwo-secret\0" in (rank / "environ").read_bytes()


def test_a_whole_line_in_one_argument_is_not_quoted():
    result = lockstep(f"serve {MODEL} --api-key one-secret")
    assert_refused(result, 2, "give each word as its own argument")
    assert "secret" not in result.stderr


def test_run_heeds_neither_a_port_nor_a_key():
    env = os.environ | {"PORT": "junk", "API_KEY": "k", "LOCKSTEP_API_KEY": "k"}
    answer = as_json("run", MODEL, "--prompt", "Hi", "--max_tokens", 1, env=env)
    assert len(answer["token_ids"]) == 1


def test_listening_beyond_loopback_without_a_key_is_warned_of(tmp_path):
    """With no mpirun on the path, nothing ever listens."""

    def log(*flags):
        return lockstep("serve", MODEL, "-np", 2, *flags, env={"PATH": str(tmp_path)}).stderr

    assert "warning: anyone who can reach 0.0.0.0" in log("--hostname", "0.0.0.0")
    assert "warning" not in log("--host", "0.0.0.0", "--api-key", "k")
    assert "warning" not in log("--host", "127.0.0.2")
