"""What gets fetched, where it goes, and when the cache answers alone."""

import ctypes
import hashlib
import json
import os

import pytest

from tests.checkpoint.hub.harness import INDEX, MODEL, SHARDED, TEXT, UNREAD, WEIGHTS, contents
from tests.checkpoint.hub.mock_hub import refusal

OFFLINE = {"HF_HUB_OFFLINE": "1"}
ABSENT = ["chat_template.json", "special_tokens_map.json"]
QUANTIZATION = ["quant_config.json", "quantize_config.json"]
BARE = {name: MODEL[name] for name in ["config.json", "tokenizer.json", WEIGHTS]}
UPDATED = MODEL | {WEIGHTS: b"better weights"}


def without(files, name):
    return {key: content for key, content in files.items() if key != name}


@pytest.mark.parametrize("redirects", [True, False])
def test_fills_the_standard_layout_with_only_what_is_read(hub, user, redirects):
    hub.redirects = redirects
    commit = hub.refs["main"]
    folder = user.locate()
    assert folder == user.root / "models--acme--tiny/snapshots" / commit
    assert contents(folder) == MODEL
    assert contents(user.repo / "refs") == {"main": commit.encode()}
    assert contents(user.repo / ".no_exist" / commit) == dict.fromkeys(ABSENT + QUANTIZATION, b"")
    assert len(contents(user.repo / "blobs")) == len(MODEL)
    sha256 = hashlib.sha256(MODEL[WEIGHTS]).hexdigest()
    assert os.readlink(folder / WEIGHTS) == f"../../blobs/{sha256}"
    assert (user.root / f".locks/models--acme--tiny/{sha256}.lock").stat().st_mode & 0o777 == 0o664


def test_small_files_go_by_their_git_hash(hub, user):
    hub.publish(MODEL | {"config.json": b"hello\n", "tokenizer_config.json": b""})
    folder = user.locate()
    # From `git hash-object`.
    assert (folder / "config.json").resolve().name == "ce013625030ba8dba906f756967f9e9ca394464a"
    empty = (folder / "tokenizer_config.json").resolve()
    assert empty.name == "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"


def test_each_selection_adds_its_files_once(hub, user):
    assert contents(user.locate("config")) == {"config.json": MODEL["config.json"]}
    assert contents(user.locate("text")) == TEXT
    assert contents(user.locate("all")) == MODEL
    assert all(len(hub.transfers(name)) == 1 for name in MODEL)


@pytest.mark.parametrize("name", QUANTIZATION)
@pytest.mark.parametrize("cache", ["empty", "unlisted", "listed"])
def test_an_older_quantization_config_comes_with_the_config(hub, user, name, cache):
    config = {"config.json": MODEL["config.json"]}
    older = {name: b'{"bits": 4}'}
    commit = hub.publish(MODEL | older)
    if cache != "empty":
        user.fill_like_python(commit, config, listing=MODEL | older if cache == "listed" else None)
    if cache == "listed":
        assert f"lacks {name}" in user.error(2, "config", env=OFFLINE)
    assert contents(user.locate("config")) == config | older
    hub.requests.clear()
    user.locate("config")
    assert hub.requests == []


def test_follows_the_index(hub, user):
    hub.publish(SHARDED | UNREAD | {"model-99.safetensors": b"left over"})
    assert contents(user.locate()) == SHARDED


def test_fetches_one_form_of_the_weights(hub, user):
    commit = hub.publish(SHARDED | MODEL)
    assert contents(user.locate()) == MODEL
    (user.repo / "snapshots" / commit / WEIGHTS).unlink()
    user.fill_like_python(commit, {INDEX: SHARDED[INDEX]})
    assert contents(user.locate()) == SHARDED


def test_files_of_equal_content_share_a_blob(hub, user):
    files = SHARDED | {"model-2.safetensors": SHARDED["model-1.safetensors"]}
    hub.publish(files)
    assert contents(user.locate()) == files
    assert len(hub.transfers("model-1.safetensors") + hub.transfers("model-2.safetensors")) == 1


@pytest.mark.parametrize("files", [MODEL, SHARDED], ids=["single", "sharded"])
def test_a_cached_model_makes_no_request(hub, user, files):
    commit = hub.publish(files)
    folder = user.locate()
    hub.requests.clear()
    for action in ["config", "text", "all"]:
        assert user.locate(action) == folder
    assert user.locate(revision=commit) == folder
    assert (hub.requests, user.stderr) == ([], "")


@pytest.mark.parametrize("record", [{"absent": ABSENT}, {"listing": MODEL | UNREAD}])
def test_trusts_what_python_recorded(hub, user, record):
    snapshot = user.fill_like_python(hub.refs["main"], MODEL, **record)
    assert user.locate() == snapshot
    assert hub.requests == []


def test_asks_once_about_a_snapshot_with_no_record(hub, user):
    snapshot = user.fill_like_python(hub.refs["main"], MODEL)
    assert user.locate() == user.locate() == snapshot
    assert len(hub.requests) == 1


@pytest.mark.parametrize("listing", [None, SHARDED], ids=["unlisted", "listed"])
@pytest.mark.parametrize("name", [*TEXT, INDEX, "model-4.safetensors"])
def test_completes_a_snapshot_that_python_filled_in_part(hub, user, name, listing):
    user.fill_like_python(hub.publish(SHARDED), without(SHARDED, name), listing=listing)
    assert contents(user.locate()) == SHARDED
    assert [other for other in SHARDED if hub.transfers(other)] == [name]


def test_mends_a_damaged_cache(hub, user):
    folder = user.locate()
    user.blob("tokenizer.json").unlink()
    (folder / WEIGHTS).unlink()
    (user.repo / "refs/main").write_text("")
    (user.repo / "trees").mkdir()
    (user.repo / "trees" / f"{folder.name}.json").write_text(json.dumps({"files": 3})[:-1])
    assert contents(user.locate()) == MODEL
    assert len(hub.transfers(WEIGHTS)) == 1


def test_download_replaces_a_truncated_file(user):
    user.locate()
    os.truncate(user.blob(WEIGHTS), 1000)
    assert contents(user.locate("download")) == MODEL


def test_reads_a_cache_copied_without_links(hub, user):
    folder = user.locate()
    for name in MODEL:
        user.blob(name).replace(folder / name)
    (user.repo / "refs/main").write_text(folder.name + "\r\n")
    assert user.locate(env=OFFLINE) == user.locate("download") == folder
    assert len(hub.transfers(WEIGHTS)) == 1


def test_only_download_moves_the_revision(hub, user):
    old = user.locate()
    commit = hub.publish(UPDATED)
    assert user.locate() == old
    new = user.locate("download")
    assert (new.name, contents(new), contents(old)) == (commit, UPDATED, MODEL)
    assert user.locate() == new
    assert len(hub.transfers("tokenizer.json")) == 1


def test_a_failed_update_leaves_the_old_model_in_use(hub, user):
    old = user.locate()
    hub.publish(UPDATED)
    hub.inject("HEAD", WEIGHTS, refusal(403))
    user.error(2, "download")
    assert user.locate(env=OFFLINE) == old


def test_weights_come_from_the_commit_of_the_config(hub, user):
    folder = user.locate("config")
    hub.publish(UPDATED)
    assert user.locate() == folder
    assert contents(folder) == MODEL


def test_leaves_a_begun_commit_that_the_hub_has_dropped(hub, user):
    dropped = user.locate("config").name
    hub.publish(UPDATED)
    del hub.commits[dropped]
    assert contents(user.locate()) == UPDATED
    assert contents(user.locate("config", env=OFFLINE)) == UPDATED


def test_revisions(hub, user):
    commit = hub.publish(UPDATED, ref="refs/pr/1")
    assert contents(user.locate(revision=commit)) == UPDATED
    assert not (user.repo / "refs").exists()
    assert user.locate(revision="refs/pr/1").name == commit
    assert contents(user.repo / "refs") == {"refs/pr/1": commit.encode()}


@pytest.mark.parametrize(
    "env", [OFFLINE, {"HF_HUB_OFFLINE": "yes"}, {"TRANSFORMERS_OFFLINE": "On"}]
)
@pytest.mark.parametrize("action", ["all", "download"])
def test_offline_serves_a_usable_snapshot(hub, user, action, env):
    snapshot = user.fill_like_python(hub.refs["main"], BARE)
    assert user.locate(action, env=env) == snapshot
    assert (hub.requests, user.stderr) == ([], "")


def test_offline_warns_of_a_file_known_to_be_missing(hub, user):
    user.fill_like_python(hub.refs["main"], without(MODEL, "chat_template.jinja"), listing=MODEL)
    user.locate(env=OFFLINE)
    assert "lacks chat_template.jinja" in user.stderr


def test_offline_names_what_the_cache_lacks(hub, user):
    message = user.error(2, env=OFFLINE)
    assert "HF_HUB_OFFLINE" in message and "lockstep download acme/tiny" in message
    user.fill_like_python(hub.publish(SHARDED), without(SHARDED, "model-4.safetensors"))
    assert "lacks model-4.safetensors" in user.error(2, env=OFFLINE)
    assert hub.requests == []


@pytest.mark.parametrize("action", ["all", "download"])
def test_a_usable_snapshot_serves_when_the_hub_is_down(hub, user, action):
    snapshot = user.fill_like_python(hub.refs["main"], BARE)
    hub.close()
    assert user.locate(action) == snapshot
    assert "may lack tokenizer_config.json" in user.stderr and "cannot reach" in user.stderr


def obey_permissions():
    """Root ignores a file's mode, unless it gives up the power to."""
    pr_capbset_drop, cap_dac_override = 24, 1
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(pr_capbset_drop, cap_dac_override, 0, 0, 0) == 0


def make_read_only(root):
    for path in [root, *root.rglob("*")]:
        path.chmod(0o555)


@pytest.mark.parametrize("action", ["all", "download"])
@pytest.mark.parametrize("absent", [ABSENT, []], ids=["recorded", "unrecorded"])
def test_a_complete_cache_may_be_read_only(hub, user, action, absent):
    snapshot = user.fill_like_python(hub.refs["main"], MODEL, absent=absent)
    make_read_only(user.root)
    assert user.locate(action, preexec_fn=obey_permissions) == snapshot
    assert user.stderr == ""


def test_an_incomplete_read_only_cache_is_an_error(hub, user):
    user.fill_like_python(hub.refs["main"], TEXT)
    make_read_only(user.root)
    message = user.error(1, preexec_fn=obey_permissions)
    assert "Permission denied" in message and "HF_HUB_CACHE" in message


@pytest.mark.parametrize(
    ("env", "root"),
    [
        ({"HF_HUB_CACHE": "a", "HUGGINGFACE_HUB_CACHE": "b"}, "a"),
        ({"HUGGINGFACE_HUB_CACHE": "~/b"}, "b"),
        ({"XDG_CACHE_HOME": "~/c"}, "hf/hub"),
        ({"HF_HOME": "", "XDG_CACHE_HOME": "~/c"}, "c/huggingface/hub"),
        ({"HF_HOME": ""}, ".cache/huggingface/hub"),
    ],
)
def test_variables_place_the_cache(user, env, root):
    assert user.locate("config", env=env).parents[2] == user.home / root
