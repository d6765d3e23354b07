"""How scripts/gpu-check gets past steps that go wrong."""

import os
import signal
import subprocess
import time

from gpu_check.host import Host
from gpu_check.runner import Step, Verdict, imported_late, judge, run_steps

from tests.e2e.harness import TIMEOUT, is_alive


def run(logs, *functions, shares=None):
    shares = shares or [1] * len(functions)
    steps = [Step(f.__name__, share, f) for f, share in zip(functions, shares, strict=True)]
    return run_steps(steps, Host([], emulated=True), logs, time.monotonic() + TIMEOUT)


def passes(host):
    yield judge("echo", True, host.output(["echo", "hello"]).strip())


def test_keeps_earlier_rows_and_goes_on_past_an_error(tmp_path):
    def raises(host):
        yield from passes(host)
        host.output(["sh", "-c", "echo why >&2; exit 3"])

    rows = run(tmp_path, raises, imported_late("absent", "step"), passes)
    assert [(row.verdict, row.detail) for row in rows] == [
        (Verdict.OK, "hello"),
        (Verdict.FAILED, "sh exited with 3"),
        (Verdict.FAILED, "No module named 'gpu_check.absent'"),
        (Verdict.OK, "hello"),
    ]
    assert "\nwhy\n" in (tmp_path / "raises.log").read_text()


def test_a_crash_leaves_no_process_even_in_another_group(tmp_path):
    def crashes(host):
        yield judge("pid", True, str(subprocess.Popen(["sleep", "600"], process_group=0).pid))
        os.kill(os.getpid(), signal.SIGKILL)

    started, died = run(tmp_path, crashes)
    assert died.verdict is Verdict.FAILED
    assert not is_alive(int(started.detail))


def test_a_hang_takes_only_its_own_share_of_the_time(tmp_path):
    def hangs(host):
        yield judge("sleep", True, host.output(["sleep", "600"]))

    stopped, later = run(tmp_path, hangs, passes, shares=[1, 500])
    assert stopped.verdict is Verdict.FAILED
    assert stopped.detail.startswith("stopped at its limit")
    assert later.verdict is Verdict.OK
