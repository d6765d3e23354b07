"""Runs clang-tidy on each source of a finished build, except those that have passed as they are.

A pass is remembered under a hash of the source, the headers of ours that it includes, its flags,
the checks and clang-tidy's version, so it holds for every checkout on the machine. Kernels for the
GPU are checked as the emulator compiles them, since clang cannot read CUDA 13.
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from checkout import ROOT

CLANG_TIDY = "clang-tidy-22"  # Older ones also search system headers, and take three times as long.
PASSES = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "lockstep-tidy"


def read_dependencies(build: Path) -> dict[Path, set[Path]]:
    """For each source, the files of the checkout that the compiler read, itself included."""
    listing = subprocess.check_output(["ninja", "-C", build, "-t", "deps"], text=True)
    dependencies: dict[Path, set[Path]] = {}
    for record in listing.strip().split("\n\n"):
        paths = [Path(os.path.normpath(build / line.strip())) for line in record.splitlines()[1:]]
        ours = {path for path in paths if path.is_relative_to(ROOT)}
        if paths:
            dependencies.setdefault(paths[0], set()).update(ours)
    return dependencies


def read_flags(build: Path) -> dict[Path, list[str]]:
    """For each source of ours, the flags of its first compilation as C++."""
    flags: dict[Path, list[str]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        compiler, *words = shlex.split(entry["command"])
        if not source.is_relative_to(build) and Path(compiler).name != "nvcc":
            flags.setdefault(source, words[: words.index("-o")])
    return flags


def check(source: Path, flags: list[str], dependencies: set[Path], version: str) -> bool:
    digest = hashlib.sha256(" ".join([version, *flags]).replace(str(ROOT), "").encode())
    for path in [ROOT / ".clang-tidy", *sorted(dependencies)]:
        digest.update(path.read_bytes())
    record = PASSES / digest.hexdigest()
    if record.exists():
        return True
    command = [CLANG_TIDY, "--quiet", str(source), "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    record.touch()
    return True


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    PASSES.mkdir(parents=True, exist_ok=True)
    version = subprocess.check_output([CLANG_TIDY, "--version"], text=True).splitlines()[0]
    dependencies = read_dependencies(build)
    flags = read_flags(build)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(lambda s: check(s, flags[s], dependencies[s], version), flags))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} sources are clean")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
