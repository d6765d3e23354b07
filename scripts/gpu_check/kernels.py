"""The steps that run kernels with no server around them."""

import os
import re
import shutil
from collections.abc import Iterator

from checkout import TEST_PROGRAMS

from gpu_check.host import Host
from gpu_check.runner import Row, Verdict, judge

# Each program is built twice: for the GPU, and for the emulator.
WRAPPERS = (TEST_PROGRAMS / "ptx_wrappers_gpu", TEST_PROGRAMS / "ptx_wrappers")
TESTS = (TEST_PROGRAMS / "cuda_kernels_gpu_test", TEST_PROGRAMS / "cuda_kernels_test")
BENCHMARK = (TEST_PROGRAMS / "cuda_gpu_benchmark", TEST_PROGRAMS / "cuda_benchmark")


def compare_wrappers(host: Host) -> Iterator[Row]:
    def words_by_wrapper(output: str) -> dict[str, list[str]]:
        return {name: words for name, *words in map(str.split, output.splitlines())}

    on_gpu, emulated = WRAPPERS
    expected = words_by_wrapper(host.output([emulated]))
    if host.emulated:
        yield Row("wrappers", Verdict.SKIPPED, f"only the emulator's {len(expected)} results exist")
        return
    actual = words_by_wrapper(host.output([on_gpu]))
    for name, words in expected.items():
        pairs = enumerate(zip(actual[name], words, strict=True))
        wrong = [
            f"word {i} is {ours}, not {theirs}" for i, (ours, theirs) in pairs if ours != theirs
        ]
        if wrong:
            yield judge(name, False, f"{len(wrong)} of {len(words)} differ; {wrong[0]}")
        else:
            yield judge(name, True, f"{len(words)} words equal the emulator's")


def _judge_tests(check: str, code: int, output: str) -> Row:
    passed = re.search(r"\[  PASSED  \] ([1-9]\d*) test", output)
    failed = re.search(r"\[  FAILED  \] (\d+) test", output)
    notes = [f"{passed[1]} tests passed" if passed else "the tests did not finish"]
    notes += [f"{failed[1]} failed"] if failed else []
    notes += re.findall(r"^=+ \w+ SUMMARY: (.*)", output, re.MULTILINE)[-1:]
    notes += [f"exit code {code}"] if code != 0 else []
    return judge(check, code == 0 and passed is not None, "; ".join(notes))


def run_tests(host: Host) -> Iterator[Row]:
    yield _judge_tests("kernel tests", *host.run([TESTS[host.emulated]]))


def run_sanitizer(tool: str, host: Host) -> Iterator[Row]:
    check = "kernel tests"
    if host.emulated:
        yield Row(check, Verdict.SKIPPED, "compute-sanitizer needs a GPU")
        return
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(
        f"{toolkit}/bin/compute-sanitizer"
    )
    if sanitizer is None:
        yield judge(check, False, "compute-sanitizer is neither on PATH nor in $CUDA_HOME/bin")
        return
    flags = ["--tool", tool, "--error-exitcode", "9", "--print-limit", "20"]
    yield _judge_tests(check, *host.run([sanitizer, *flags, TESTS[0]]))


def benchmark(host: Host) -> Iterator[Row]:
    code, output = host.run([BENCHMARK[1], "--toy"] if host.emulated else [BENCHMARK[0]])
    for line in output.splitlines():
        name, verdict, detail = line.split("\t")
        yield judge(name, verdict == "ok", detail if verdict == "ok" else f"wrong values; {detail}")
    if code != 0:
        yield judge("", False, f"the benchmark exited with {code}")
