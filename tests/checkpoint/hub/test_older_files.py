"""Repositories from before safetensors and tokenizer.json."""

import pytest

from tests.checkpoint.hub.harness import INDEX, MODEL, WEIGHTS, contents, index_of

OFFLINE = {"HF_HUB_OFFLINE": "1"}


def files(*names):
    return {name: name.encode() for name in names}


CONFIGS = files("config.json", "tokenizer_config.json", "special_tokens_map.json")
VOCAB = files("vocab.json", "merges.txt")
PIECES = files("tokenizer.model", "added_tokens.json")
SINGLE = files("pytorch_model.bin")
SHARDS = files("pytorch_model-1.bin", "pytorch_model-2.bin")
SHARDED = SHARDS | {"pytorch_model.bin.index.json": index_of(SHARDS)}
OLDER = CONFIGS | VOCAB | SINGLE


@pytest.mark.parametrize(
    ("read", "unread"),
    [
        (VOCAB | SINGLE, files("tokenizer.model", "training_args.bin", "tf_model.h5")),
        (PIECES | SHARDED, files("vocab.json", "optimizer.bin")),
        (VOCAB | files("added_tokens.json", WEIGHTS), SHARDED),
        (files("tokenizer.json", "a.safetensors") | {INDEX: index_of(["a.safetensors"])}, SINGLE),
        (SINGLE, {}),
    ],
)
def test_fetches_the_newest_forms_and_then_asks_nothing(hub, user, read, unread):
    hub.publish(CONFIGS | read | unread)
    folder = user.locate()
    assert contents(folder) == CONFIGS | read
    hub.requests.clear()
    assert user.locate() == user.locate(env=OFFLINE) == folder
    assert (hub.requests, user.stderr) == ([], "")


def test_the_tokenizer_comes_without_the_weights(hub, user):
    hub.publish(OLDER)
    assert contents(user.locate("text")) == CONFIGS | VOCAB
    assert "lacks the weights" in user.error(2, env=OFFLINE)


def test_trusts_what_transformers_recorded(hub, user):
    absent = [WEIGHTS, INDEX, "tokenizer.json", "added_tokens.json", "generation_config.json"]
    absent += ["chat_template.jinja", "chat_template.json"]
    snapshot = user.fill_like_python(hub.publish(OLDER), OLDER, absent=absent)
    assert user.locate() == snapshot
    assert hub.requests == []


@pytest.mark.parametrize("listed", [False, True])
def test_older_files_serve_offline_and_give_way_online(hub, user, listed):
    newer = {name: MODEL[name] for name in ["tokenizer.json", WEIGHTS]}
    listing = OLDER | newer if listed else None
    snapshot = user.fill_like_python(hub.publish(OLDER | newer), OLDER, listing=listing)
    assert user.locate(env=OFFLINE) == snapshot
    assert ("lacks tokenizer.json, model.safetensors" in user.stderr) == listed
    assert contents(user.locate()) == OLDER | newer


@pytest.mark.parametrize("name", ["merges.txt", "pytorch_model-2.bin"])
def test_a_missing_part_is_named_offline_and_fetched_online(hub, user, name):
    model = CONFIGS | VOCAB | SHARDED
    hub.publish(model)
    (user.locate() / name).unlink()
    assert f"lacks {name};" in user.error(2, env=OFFLINE)
    assert contents(user.locate()) == model
