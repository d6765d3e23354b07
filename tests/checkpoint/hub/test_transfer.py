"""Resuming, checking, retrying and sharing a download, and showing its progress."""

import contextlib
import fcntl
import os
import pty
import resource
import signal
import ssl
import subprocess
import termios
import threading

import pytest

from tests.checkpoint.hub.harness import MODEL, SHARDED, WEIGHTS, contents, wait_until
from tests.checkpoint.hub.mock_hub import REPO, MockHub, Reply, refusal

CONTENT = MODEL[WEIGHTS]


def stop_at(size, resume=None):
    def fault(reply):
        reply.stop_at, reply.resume = size, resume

    return fault


def ranges(hub):
    return [request.headers.get("Range") for request in hub.transfers(WEIGHTS)]


def size_of(path):
    return path.stat().st_size if path.exists() else 0


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_resumes_after_being_killed(hub, user, signal_number):
    hub.inject("GET", WEIGHTS, stop_at(100_000, threading.Event()))
    process = user.start(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_until(lambda: size_of(user.partial()) == 100_000)
    process.send_signal(signal_number)
    assert process.wait() == -signal_number
    user.error(2, env={"HF_HUB_OFFLINE": "1"})
    assert contents(user.locate()) == MODEL
    assert ranges(hub) == [None, "bytes=100000-"]
    assert not user.partial().exists()


def test_outlasts_any_number_of_breaks_that_make_progress(hub, user):
    hub.inject("GET", WEIGHTS, *[stop_at(10_000)] * 5)
    assert contents(user.locate()) == MODEL
    assert ranges(hub) == [None] + [f"bytes={i}0000-" for i in range(1, 6)]


def test_resumes_a_stalled_transfer(hub, user):
    hub.inject("GET", WEIGHTS, stop_at(5000, threading.Event()))
    assert contents(user.locate(env={"HF_HUB_DOWNLOAD_TIMEOUT": "0.5"})) == MODEL
    assert ranges(hub)[-1] == "bytes=5000-"


def test_resumes_a_reply_that_ends_early(hub, user):
    hub.inject("GET", WEIGHTS, Reply(body=CONTENT[:5000]))
    assert contents(user.locate()) == MODEL
    assert ranges(hub) == [None, "bytes=5000-"]


def test_resumes_a_small_file(hub, user):
    user.leave_partial(MODEL["tokenizer.json"][:4], "tokenizer.json")
    assert contents(user.locate()) == MODEL
    assert [request.headers["Range"] for request in hub.transfers("tokenizer.json")] == ["bytes=4-"]


def test_starts_again_when_the_range_is_ignored(hub, user):
    user.leave_partial(CONTENT[:5000])
    hub.inject("GET", WEIGHTS, Reply(body=CONTENT))
    assert contents(user.locate()) == MODEL
    assert ranges(hub) == ["bytes=5000-"]


@pytest.mark.parametrize(
    ("partial", "expected_ranges"),
    [
        pytest.param(CONTENT, [], id="whole"),
        pytest.param(bytes(5000), ["bytes=5000-", None], id="corrupt"),
        pytest.param(bytes(len(CONTENT)), [None], id="whole and corrupt"),
        pytest.param(CONTENT + b"!", [None], id="too long"),
    ],
)
def test_checks_what_an_earlier_run_left(hub, user, partial, expected_ranges):
    user.leave_partial(partial)
    assert contents(user.locate()) == MODEL
    assert ranges(hub) == expected_ranges


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
@pytest.mark.parametrize("spoil", [lambda body: body[::-1], lambda body: body + b"!"])
def test_never_keeps_corrupt_content(hub, user, name, spoil):
    hub.inject("GET", name, *[Reply(body=spoil(MODEL[name]))] * 2)
    assert f"{name} arrived corrupt" in user.error(1)
    assert not user.blob(name).exists() and size_of(user.partial(name)) == 0
    assert contents(user.locate()) == MODEL


def test_retries_what_may_pass(hub, user):
    hub.inject("GET", "listing", stop_at(10), refusal(429, Retry_After=0))
    hub.inject("HEAD", WEIGHTS, refusal(408))
    hub.inject("GET", "config.json", refusal(500))
    hub.inject("GET", "tokenizer.json", refusal(502))
    hub.inject("GET", "tokenizer_config.json", refusal(503))
    hub.inject("GET", "generation_config.json", refusal(504))
    assert contents(user.locate()) == MODEL


def test_gets_a_new_signature_when_the_storage_refuses(hub, user):
    hub.inject("GET", WEIGHTS, refusal(403))
    assert contents(user.locate()) == MODEL
    asked = [r.server for r in hub.requests if r.method == "GET" and WEIGHTS in r.path]
    assert asked == ["hub", "storage", "hub", "storage"]


def test_gives_up_in_the_end_and_keeps_the_partial_file(hub, user):
    user.leave_partial(CONTENT[:5000])
    hub.inject("GET", WEIGHTS, *[refusal(503)] * 9)
    message = user.error(1)
    assert "HTTP 503" in message and WEIGHTS in message and "secret" not in message
    assert len(hub.transfers(WEIGHTS)) == 5
    assert user.partial().read_bytes() == CONTENT[:5000]


def test_does_not_wait_out_a_long_rate_limit(hub, user):
    hub.inject("GET", "listing", refusal(429, Retry_After=300))
    assert "HTTP 429" in user.error(1)
    assert len(hub.requests) == 1


def test_checks_the_disk_before_downloading(hub, user):
    hub.inject("HEAD", WEIGHTS, lambda reply: reply.headers.update({"X-Linked-Size": 1 << 48}))
    message = user.error(1)
    assert "needs 256.0 TiB" in message and str(user.repo) in message and "HF_HUB_CACHE" in message
    assert not hub.transfers(WEIGHTS)


def test_a_disk_that_fills_up_midway(hub, user):
    user.partial().parent.mkdir(parents=True)
    user.partial().symlink_to("/dev/full")
    message = user.error(1)
    assert "No space left on device" in message and "run again to resume" in message
    assert len(hub.transfers(WEIGHTS)) == 1


def test_a_failed_write_keeps_the_partial_file(hub, user):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (70_000, 70_000))

    assert "cannot write" in user.error(1, preexec_fn=limit_file_size)
    assert contents(user.locate()) == MODEL
    assert ranges(hub) == [None, "bytes=70000-"]


def test_concurrent_processes_fetch_each_file_once(hub, user):
    hub.publish(SHARDED)
    resume = threading.Event()
    hub.inject("GET", "model-1.safetensors", stop_at(1000, resume))
    processes = [user.start() for _ in range(5)]
    wait_until(lambda: sum(r.path.endswith("/model-1.safetensors") for r in hub.requests) == 6)
    resume.set()
    (folder,) = {user.finish(process) for process in processes}
    assert contents(folder) == SHARDED
    assert {name: len(hub.transfers(name)) for name in SHARDED} == dict.fromkeys(SHARDED, 1)


def test_waits_for_the_lock_that_python_holds(hub, user):
    path = user.root / ".locks/models--acme--tiny" / f"{user.blob(WEIGHTS).name}.lock"
    path.parent.mkdir(parents=True)
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = user.start()
        assert any("Waiting for another process" in line for line in process.stderr)
        user.blob(WEIGHTS).write_bytes(CONTENT)
    assert contents(user.finish(process)) == MODEL
    assert not hub.transfers(WEIGHTS)


def test_the_token_goes_to_the_hub_alone(hub, user):
    hub.gate_token = "hf_abc"
    assert contents(user.locate(env={"HF_TOKEN": "hf_abc"})) == MODEL
    seen = {(request.server, request.headers.get("Authorization")) for request in hub.requests}
    assert seen == {("hub", "Bearer hf_abc"), ("storage", None)}


def test_a_redirected_listing_gets_no_token_either(hub, user):
    elsewhere = f"{hub.storage_url}/api/models/{REPO}/revision/main"
    hub.inject("GET", "listing", Reply(308, {"Location": elsewhere}))
    user.locate("config", env={"HF_TOKEN": "hf_abc"})
    assert hub.requests[1].server == "storage" and "Authorization" not in hub.requests[1].headers


@pytest.mark.parametrize(
    ("env", "token"),
    [
        ({"HF_TOKEN": "a\r\n", "HUGGING_FACE_HUB_TOKEN": "b"}, "a"),
        ({"HF_TOKEN": "", "HUGGING_FACE_HUB_TOKEN": "b"}, "b"),
        ({"HF_TOKEN_PATH": "~/elsewhere"}, "c"),
        ({}, "d"),
    ],
)
def test_sources_of_the_token(hub, user, env, token):
    (user.home / "elsewhere").write_text("c")
    (user.home / "hf").mkdir()
    (user.home / "hf/token").write_bytes(b"\xef\xbb\xbfd\r\n\r\n")
    user.locate("config", env=env)
    assert {request.headers["Authorization"] for request in hub.requests} == {f"Bearer {token}"}


def test_huge_timeouts_and_trailing_slashes(hub, user):
    env = {"HF_HUB_ETAG_TIMEOUT": "1500000000", "HF_HUB_DOWNLOAD_TIMEOUT": "1e30"}
    assert contents(user.locate(env=env | {"HF_ENDPOINT": hub.url + "//"})) == MODEL


def test_verifies_certificates(user):
    pem = str(user.home / "hub.pem")
    command = "openssl req -x509 -nodes -newkey ed25519 -subj /CN=hub -addext"
    arguments = ["subjectAltName=IP:127.0.0.1", "-keyout", pem, "-out", pem]
    subprocess.run(command.split() + arguments, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    with contextlib.closing(MockHub(tls)) as hub:
        hub.publish(MODEL)
        user.env["HF_ENDPOINT"] = hub.url
        assert "SSL_CERT_FILE" in user.error(1)
        assert contents(user.locate(env={"SSL_CERT_FILE": pem})) == MODEL
        assert contents(user.locate("download", env={"CURL_CA_BUNDLE": pem})) == MODEL
        assert user.stderr == ""


def test_progress_in_a_log_is_plain_lines(user):
    user.locate()
    first, last = user.stderr.splitlines()
    assert first == "Downloading acme/tiny (293.1 KiB)"
    assert last.startswith("acme/tiny: 100%, 293.1 KiB of 293.1 KiB")


def test_progress_can_be_turned_off(user):
    user.locate(env={"HF_HUB_DISABLE_PROGRESS_BARS": "1"})
    assert user.stderr == ""


@pytest.mark.parametrize("columns", [30, 120])
def test_progress_on_a_terminal_is_a_bar_that_fits(user, columns):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, columns))
    user.locate(stderr=terminal)
    output = b""
    while output.count(b"\n") < 2:
        output += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    bars = output.decode().rstrip().split("\r\x1b[K")[1:]
    assert "#####] 100%" in bars[-1]
    assert all(len(bar) < columns for bar in bars)
