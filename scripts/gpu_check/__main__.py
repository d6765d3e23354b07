"""Checks lockstep on this host's GPUs, within 8 minutes, and prints one table.

Exits with 0 if nothing failed, 1 if something did, and 2 if there is no GPU or the usage is wrong.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from checkout import BUILD

from gpu_check import bundle, gpus, kernels
from gpu_check.host import MODULE, Host
from gpu_check.runner import Step, Verdict, imported_late, run_steps, table

BUDGET_SECONDS = 470  # The rest of the 8 minutes is for ending a last step that hangs.
REHEARSAL_SECONDS = 1800  # The shares suit a GPU, and the emulator's kernels are far slower.

# A step inherits the time that those before it did not use, so the least predictable come last.
STEPS = [
    Step("ptx", 5, kernels.compare_wrappers),
    Step("kernels", 20, kernels.run_tests),
    Step("grpc", 15, imported_late("serving", "round_trip")),
    Step("overlap", 15, imported_late("serving", "overlap")),
    Step("memory", 65, imported_late("memory", "check")),
    Step("families", 95, imported_late("families", "on_one_rank")),
    Step("nccl", 50, imported_late("families", "on_two_ranks")),
    Step("formats", 95, imported_late("formats", "check")),
    Step("determinism", 70, imported_late("determinism", "check")),
    Step("kernel-speed", 35, kernels.benchmark),
    Step("model-speed", 70, imported_late("serving", "benchmark")),
    Step("low-bit", 95, imported_late("low_bit", "against_bfloat16")),
    Step("two-gpus", 200, imported_late("targets", "on_two_gpus"), num_gpus=2),
    Step("targets", 300, imported_late("targets", "on_one_gpu"), by_default=False),
    Step("memcheck", 45, partial(kernels.run_sanitizer, "memcheck")),
    Step("synccheck", 30, partial(kernels.run_sanitizer, "synccheck")),
    Step("racecheck", 50, partial(kernels.run_sanitizer, "racecheck")),
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    names = [step.name for step in STEPS]
    parser.add_argument(
        "--only",
        action="append",
        choices=names,
        metavar="STEP",
        help=f"run this step, with all of the time; may be repeated. One of: {', '.join(names)}",
    )
    parser.add_argument(
        "--logs", type=Path, metavar="FOLDER", help="for each step's log; by default a new one"
    )
    parser.add_argument(
        "--emulated",
        action="store_true",
        help="rehearse on the tests' emulated GPU, at toy size and without timings",
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--bundle",
        nargs="?",
        type=Path,
        const=BUILD / f"{bundle.NAME}.tar.gz",
        metavar="FILE",
        help="instead, pack all of this for a host that has only CUDA, NCCL and Python's packages",
    )
    instead.add_argument(
        "--exec",
        nargs=argparse.REMAINDER,
        help="instead, run a command such as `lockstep serve` in the environment that steps get",
    )
    arguments = parser.parse_args()
    if arguments.exec == []:
        parser.error("--exec needs a command")
    return arguments


def check(host: Host, steps: list[Step], logs: Path, deadline: float) -> int:
    logs.mkdir(parents=True, exist_ok=True)
    rows = run_steps(steps, host, logs, deadline)
    counts = [f"{sum(row.verdict is kind for row in rows)} {kind.value}" for kind in Verdict]
    report = f"{host.describe()}\n\n{table(rows)}\n\n{', '.join(counts)}; logs are in {logs}\n"
    print(report, end="")
    (logs / "table.txt").write_text(report)
    return 1 if any(row.verdict is Verdict.FAILED for row in rows) else 0


def main() -> int:
    arguments = parse_arguments()
    deadline = time.monotonic() + (REHEARSAL_SECONDS if arguments.emulated else BUDGET_SECONDS)
    if arguments.exec:
        environment = Host([], arguments.emulated).environment()
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited.
        os.execvpe(arguments.exec[0], arguments.exec, environment)
    if not MODULE.exists():
        raise FileNotFoundError(f"{MODULE} is missing; build where there are nvcc and NCCL")
    if arguments.bundle:
        bundle.pack(arguments.bundle)
        return 0

    host = Host(["emulated"] * 2 if arguments.emulated else gpus.find(), arguments.emulated)
    usual = [step.name for step in STEPS if step.by_default and step.num_gpus <= len(host.gpus)]
    steps = [step for step in STEPS if step.name in (arguments.only or usual)]
    logs = arguments.logs or Path(tempfile.mkdtemp(prefix="gpu-check-"))
    # Unwinding is what ends the running step's processes.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    return check(host, steps, logs.resolve(), deadline)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, gpus.NoGpu, bundle.CannotPack) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        sys.exit(2)
