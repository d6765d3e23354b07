"""Folders, bad input, and a hub that refuses or talks nonsense."""

import json
import socket

import pytest

from tests.checkpoint.hub.harness import INDEX, MODEL, TEXT, WEIGHTS, contents, index_of
from tests.checkpoint.hub.mock_hub import REPO, Reply, refusal


@pytest.mark.parametrize("action", ["config", "all", "download"])
def test_a_folder_wins_over_the_hub_id_of_its_name(hub, user, action):
    (user.home / REPO).mkdir(parents=True)
    (user.home / REPO / "config.json").write_text("{}")
    assert str(user.locate(action, REPO)) == REPO
    assert hub.requests == []


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("empty", 'the folder "empty" has no config.json'),
        ("model.gguf", "is a file"),
        ("./missing", 'cannot open the folder "./missing" (No such file'),
        *[
            (model, "cannot open the folder")
            for model in ["/no/such", "~/x", "../x", "a/b/c", "a/", "a--b", "a b", "a\nb", ""]
        ],
    ],
)
def test_a_model_that_is_neither_a_folder_nor_an_id(hub, user, model, cause):
    (user.home / "empty").mkdir()
    (user.home / "model.gguf").touch()
    assert cause in user.error(2, "all", model)
    assert hub.requests == []


@pytest.mark.parametrize("revision", ["", "../main", "/main", "a\nb"])
def test_an_invalid_revision(hub, user, revision):
    assert "is not valid" in user.error(2, revision=revision)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_ENDPOINT", "127.0.0.1"),
        ("HF_HUB_ETAG_TIMEOUT", "soon"),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "-1"),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "nan"),
        ("HF_TOKEN", "hf_secret\nsecond line"),
    ],
)
def test_an_invalid_variable(hub, user, name, value):
    message = user.error(2, env={name: value})
    assert name in message and "hf_secret" not in message
    assert hub.requests == []


def test_an_unknown_repository(user):
    message = user.error(2, "all", "acme/typo")
    assert "acme/typo: no such folder, and no such model" in message and "HF_TOKEN" in message


def test_an_unknown_revision(user):
    assert 'has no revision "v9"' in user.error(2, revision="v9")
    assert not user.root.exists()


@pytest.mark.parametrize("token", ["", "hf_wrong"])
def test_a_gated_model(hub, user, token):
    hub.gate_token = "hf_right"
    message = user.error(2, "config", env={"HF_TOKEN": token})
    assert "gated" in message and "HF_TOKEN" in message and f"{hub.url}/{REPO} " in message
    assert "hf_wrong" not in message


@pytest.mark.parametrize(
    ("reply", "exit_code", "cause"),
    [
        (refusal(401), 2, "HF_TOKEN"),
        (refusal(403, X_Error_Message="Closed\x1b[2J"), 2, '"Closed\\033[2J"'),
        (refusal(404), 2, 'no such model or no revision "main"'),
        (refusal(418), 1, "HTTP 418"),
        (Reply(404, body=bytes(3 << 20)), 2, "no such model"),
    ],
)
def test_refusals_without_an_error_code(hub, user, reply, exit_code, cause):
    hub.inject("GET", "listing", reply)
    assert cause in user.error(exit_code)
    assert len(hub.requests) == 1


def test_a_hub_that_is_down(hub, user):
    hub.close()
    message = user.error(1)
    assert f"cannot reach {hub.url}" in message and "HF_ENDPOINT" in message


def test_a_hub_that_never_answers(user):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        message = user.error(1, env={"HF_ENDPOINT": url, "HF_HUB_ETAG_TIMEOUT": "0.1"})
    assert f"no answer from {url} for 100ms" in message


def test_a_redirect_loop(hub, user):
    loop = Reply(307, {"Location": f"/api/models/{REPO}/revision/main"})
    hub.inject("GET", "listing", *[loop] * 99)
    assert "redirects more than 10 times" in user.error(1)


def test_a_download_that_fails_halfway_is_not_served(hub, user):
    user.locate("config")

    def refuse_once_usable(reply):
        user.fill_like_python(hub.refs["main"], {WEIGHTS: MODEL[WEIGHTS]})
        reply.status = 418

    user.fill_like_python(hub.refs["main"], {"tokenizer.json": MODEL["tokenizer.json"]})
    hub.inject("HEAD", "chat_template.jinja", refuse_once_usable)
    assert "chat_template.jinja" in user.error(1)


def test_a_repository_without_weights(hub, user):
    hub.publish(TEXT | {"consolidated.safetensors": b"other names", "tf_model.h5": b"HDF"})
    assert "neither model.safetensors nor pytorch_model.bin" in user.error(2)
    assert len(hub.requests) == 1
    assert contents(user.locate("text")) == TEXT


def test_a_repository_without_a_config(hub, user):
    hub.publish({"model.gguf": b"GGUF"})
    assert "has no config.json" in user.error(2, "config")


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (
            index_of(["a.safetensors", "b.safetensors"]),
            '"b.safetensors", which the repository lacks',
        ),
        (index_of(["a.safetensors", "../a.safetensors"]), "not a path inside"),
        (index_of([3]), "weight_map"),
        (index_of([]), "weight_map"),
        (b"{", "weight_map"),
    ],
)
def test_a_bad_index(hub, user, index, cause):
    hub.publish(TEXT | {INDEX: index, "a.safetensors": b"a", "../a.safetensors": b"a"})
    assert cause in user.error(2)
    assert not hub.transfers("a.safetensors")


@pytest.mark.parametrize(
    "body",
    [
        "<html>Sign in to the guest network</html>",
        json.dumps({"sha": "../elsewhere", "siblings": []}),
        json.dumps({"sha": "0" * 40, "siblings": [7]}),
        json.dumps({"sha": "0" * 40}),
    ],
)
def test_a_bad_listing(hub, user, body):
    hub.inject("GET", "listing", Reply(body=body.encode()))
    assert "no valid list of files" in user.error(1)
    assert not user.root.exists()


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({"X-Linked-Etag": '"../elsewhere"'}, "hash"),
        ({"X-Linked-Etag": ""}, "hash"),
        ({"X-Linked-Size": "-1"}, "size"),
        ({"X-Linked-Size": ""}, "size"),
    ],
)
def test_bad_metadata(hub, user, headers, cause):
    hub.inject("HEAD", WEIGHTS, lambda reply: reply.headers.update(headers))
    assert f"no valid {cause} for {WEIGHTS}" in user.error(1)


def test_ignores_a_listed_name_that_leaves_the_snapshot(hub, user):
    hub.publish(MODEL | {"additional_chat_templates/../../stray.jinja": b"stray"})
    assert contents(user.locate()) == MODEL
    assert not any("stray" in request.path for request in hub.requests)
