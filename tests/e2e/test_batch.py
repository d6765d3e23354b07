"""`lockstep batch`, on the tiny Llama 3."""

import json
import os
import pty
import resource
import select
import signal
import subprocess
import time
from pathlib import Path

import pytest
from memory_loads import planned_peak
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.e2e.harness import (
    LOCKSTEP,
    TIMEOUT,
    as_json,
    assert_refused,
    descendants,
    is_alive,
    lockstep,
    wait_until,
)
from tests.e2e.tiny_model import CONTEXT, LOGITS, MODEL, PROMPT, copy_with_long_context

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"
# A command that names it can succeed only by loading nothing.
NO_MODEL = "/no/such/model"


def request(custom_id, url=COMPLETION, **body):
    text = {"messages": [{"role": "user", "content": "Hi"}]} if url == CHAT else {"prompt": "Hi"}
    body = text | {"max_tokens": 4} | body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def endless(custom_id):
    return request(custom_id, max_tokens=CONTEXT - 100, ignore_eos=True)


class Batch:
    def __init__(self, folder, lines, *flags, model=MODEL):
        self.input, self.output = folder / "requests.jsonl", folder / "results.jsonl"
        self.log = folder / "log"
        self.input.write_text("".join(f"{line}\n" for line in lines))
        self.model = model
        self.flags = ["-i", self.input, "-o", self.output, "--threads", 1, *flags]
        self.process = None

    def run(self, model=None, **options):
        return lockstep("batch", model or self.model, *self.flags, **options)

    def start(self, **options):
        command = [LOCKSTEP, "batch", self.model, *map(str, self.flags)]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, **{"stderr": log} | options)
        return self.process

    def wait_for_results(self, count):
        def enough():
            assert self.process.poll() is None, self.log.read_text()
            return self.output.exists() and self.output.read_bytes().count(b"\n") >= count

        wait_until(enough, f"{count} results")

    def results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def choices(self):
        """By id, each of which must appear once."""
        results = self.results()
        choices = {r["custom_id"]: r["response"]["body"]["choices"] for r in results}
        assert len(choices) == len(results)
        return choices


@pytest.fixture
def batch(tmp_path_factory):
    batches = []

    def make(*arguments, **options):
        batches.append(Batch(tmp_path_factory.mktemp("batch"), *arguments, **options))
        return batches[-1]

    yield make
    for process in (b.process for b in batches if b.process):
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return copy_with_long_context(tmp_path_factory.mktemp("long"))


def test_a_thousand_requests_killed_three_times_get_each_result_once(batch):
    # All are sampled, and many alike, so only their ids tell their seeds apart.
    lines = [
        request(f"r{i}", CHAT if i % 8 == 0 else COMPLETION, temperature=5, max_tokens=16)
        for i in range(1000)
    ]
    flags = "--seed", 1, "--max-num-seqs", 16
    whole, killed = batch(lines[::-1], *flags), batch(lines, *flags)
    whole.start()

    count = 0
    for mid_line in False, True, False:
        launcher = killed.start()
        killed.wait_for_results(count + 100)
        job = descendants(launcher.pid)
        launcher.kill()
        assert launcher.wait() == -signal.SIGKILL
        count = killed.output.read_bytes().count(b"\n")
        if mid_line:  # A line is one write, which a signal seldom manages to cut.
            os.truncate(killed.output, killed.output.stat().st_size - 100)
    kept = killed.output.read_bytes().rpartition(b"\n")[0]
    assert count < 1000
    last = killed.run()

    assert last.returncode == 0, last.stderr
    assert last.stderr.endswith(" 1000 succeeded, 0 failed\n")
    assert killed.output.read_bytes().startswith(kept)
    assert whole.process.wait(TIMEOUT) == 0
    assert killed.choices() == whole.choices()
    assert len(killed.choices()) == 1000
    assert len({json.dumps(choices) for choices in killed.choices().values()}) > 900
    wait_until(lambda: not any(map(is_alive, job)), "the killed job to end")


def test_it_goes_on_by_itself_after_a_restart(batch):
    lines = [request(i, max_tokens=32, ignore_eos=True) for i in range(300)]
    job = batch(lines, "--max-restarts", 1, "--max-num-seqs", 4)
    launcher = job.start()
    job.wait_for_results(1)
    os.kill(descendants(launcher.pid)[-1], signal.SIGKILL)
    assert launcher.wait(TIMEOUT) == 0, job.log.read_text()
    assert "restart 1 of 1" in job.log.read_text()
    assert sorted(job.choices()) == list(range(300))


def test_a_dry_run_writes_nothing(batch):
    job = batch([request("a"), "bad"], "--dry-run")
    result = job.run()
    assert (result.returncode, job.output.exists()) == (0, False), result.stderr
    assert "lockstep-worker" in result.stdout


def test_every_kind_of_line_gets_its_result_once(batch):
    bad = {
        '{"custom_id": "cut", "url"': "invalid_json_line",
        "[1, 2]": "invalid_json_line",
        request("nul") + "\0 and more": "invalid_json_line",
        request("latin-1").replace("Hi", "\udce9"): "invalid_json_line",
        request("long", prompt="x" * (16 << 20)): "line_too_long",
        request(None): "missing_custom_id",
        request("get").replace("POST", "GET"): "invalid_method",
        request("embed", "/v1/embeddings"): "invalid_url",
        request("stream", stream=True): "invalid_body",
        json.dumps({"custom_id": "empty", "url": CHAT}): "invalid_body",
        request("refused", top_p=7): "BadRequestError",
    }
    greedy = {"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
    good = [request(7, **greedy), request('line 3 "é"\n', CHAT, model="gpt-4o")]
    job = batch([], "--served-model-name", "tiny", "--dtype", "float32")
    text = "\ufeff" + "\r\n".join([good[0], " ", *bad, "", good[1]])
    job.input.write_bytes(text.encode(errors="surrogateescape"))
    # None of these is meant for a batch.
    first = job.run(env=os.environ | {"PORT": "junk", "API_KEY": "k", "http_proxy": "junk://"})

    assert (first.returncode, first.stdout) == (0, ""), first.stderr
    assert 'asks for the model "gpt-4o", but tiny answers' in first.stderr
    results = job.results()
    assert all(list(r) == ["id", "custom_id", "response", "error"] for r in results)
    assert len({r["id"] for r in results}) == len(results) == len(bad) + len(good)
    errors = sorted((r["error"]["line"], r["error"]["code"]) for r in results if r["error"])
    assert errors == list(enumerate(bad.values(), start=3))
    responses = {r["custom_id"]: r["response"] for r in results}
    assert responses["stream"] is None
    assert responses["refused"]["status_code"] == 400
    assert responses["refused"]["body"]["error"]["param"] == "top_p"
    completion = Completion.model_validate(responses[7]["body"])
    assert completion.choices[0].token_ids == [LOGITS[-1].argmax()]
    assert responses[7]["request_id"] in completion.id
    assert ChatCompletion.model_validate(responses['line 3 "é"\n']["body"]).model == "tiny"

    again = job.run(NO_MODEL)
    assert again.returncode == 0, again.stderr
    assert job.results() == results
    for run in first, again:
        assert run.stderr.endswith(f" 2 succeeded, {len(bad)} failed\n")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (f"{request('a')}\n{request('b')}\n\n{request('a')}".encode(), "lines 1 and 4 of"),
        (request("a").encode("utf-16"), "save it as UTF-8"),
        (f"[\n{request('a')},\n{request('b')}\n]\n".encode(), "is a JSON array"),
        (b"id,prompt\n1,Hi\n", "is a JSON object with a custom_id: line 1 is not valid JSON"),
    ],
    ids=["repeated", "utf-16", "array", "csv"],
)
def test_an_input_is_refused_as_a_whole(batch, contents, message):
    job = batch([])
    job.input.write_bytes(contents)
    assert_refused(job.run(NO_MODEL), 2, message)
    assert not job.output.exists()


def test_a_pipe_is_refused(batch):
    job = batch([])
    result = lockstep("batch", NO_MODEL, "-i", "-", "-o", job.output, input=request("a"))
    assert_refused(result, 2, "save them to one")


def test_an_output_that_is_not_whole_results_is_left_alone(batch):
    job = batch([request("a", "/"), request("b", "/")])
    assert job.run(NO_MODEL).returncode == 0
    first, second = job.output.read_text().splitlines(keepends=True)
    for contents, message in [
        ("my notes", "other than a batch's results"),
        (request("a"), "other than a batch's results"),
        (first[:40] + "\n" + second, "line 1 of"),
        (first + "my notes", "line 2 of"),
    ]:
        job.output.write_text(contents)
        assert_refused(job.run(NO_MODEL), 2, message)
        assert job.output.read_text() == contents
    job.output.unlink()
    job.output.symlink_to(job.input)
    assert_refused(job.run(NO_MODEL), 2, "is also the input")


def test_a_second_job_is_refused_and_an_end_records_nothing(batch, long_model):
    lines = [endless("endless"), request("short")]
    terminated, interrupted, bereft = jobs = [batch(lines, model=long_model) for _ in range(3)]
    for job in jobs:
        job.start()
    terminated.wait_for_results(1)
    assert_refused(terminated.run(), 1, "another job is writing")
    terminated.process.terminate()
    interrupted.wait_for_results(1)
    interrupted.process.send_signal(signal.SIGINT)
    bereft.wait_for_results(1)
    children = descendants(bereft.process.pid)
    for pid in children:
        assert bereft.output not in [fd.resolve() for fd in Path(f"/proc/{pid}/fd").iterdir()]
    os.kill(children[-1], signal.SIGKILL)

    for job in jobs:
        assert job.process.wait(TIMEOUT) == 1
        assert list(job.choices()) == ["short"]
        *_, count, error = job.log.read_text().splitlines()
        assert count.endswith("1 succeeded, 0 failed, 1 to do")
        assert error.endswith("the same command does what is missing")


def test_a_full_disk_loses_nothing(batch):
    job = batch(request(i) for i in range(100))
    # Open MPI's own files must fit under the limit too, so blank lines use up most of it.
    limit = 8 << 20
    padding = b" " * (limit - 10_000) + b"\n"
    job.output.write_bytes(padding)
    full = job.run(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    assert full.returncode == 1
    assert f"cannot write {job.output}: File too large" in full.stderr.splitlines()[-1]
    kept = job.output.read_bytes().removeprefix(padding)
    job.output.write_bytes(kept)
    assert f" {len(job.results())} succeeded, 0 failed, " in full.stderr

    assert job.run().returncode == 0
    assert kept and job.output.read_bytes().startswith(kept)
    assert sorted(job.choices()) == list(range(100))


def test_a_small_server_and_few_files_only_slow_it_down(batch):
    flags = ["--max-num-seqs", 64, "--kv-cache-policy", "fixed"]
    [rank] = as_json("plan", MODEL, *flags, "--threads", 1)["ranks"]
    limit = planned_peak(rank)
    # Together, they need more memory than there is for requests.
    lines = [request(i, user="x" * 1_500_000) for i in range(10)]
    job = batch([request("huge", user="x" * (4 << 20)), *lines], *flags, "--memory-limit", limit)
    result = job.run(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)))
    assert result.returncode == 0, result.stderr
    assert "allows only 48 requests at once" in result.stderr
    statuses = {r["custom_id"]: r["response"]["status_code"] for r in job.results()}
    assert statuses == {"huge": 429} | dict.fromkeys(range(10), 200)


def test_a_terminal_gets_a_bar(batch, long_model):
    job = batch([endless("endless"), request("short")], model=long_model)
    screen, terminal = pty.openpty()
    job.start(stderr=terminal)
    os.close(terminal)
    shown, deadline = b"", time.monotonic() + TIMEOUT
    while b"#-" not in shown or b"] 1 of 2, " not in shown:
        assert time.monotonic() < deadline, shown
        if select.select([screen], [], [], 1)[0]:
            shown += os.read(screen, 4096)
    job.process.terminate()
    assert job.process.wait(TIMEOUT) == 1
    os.close(screen)
