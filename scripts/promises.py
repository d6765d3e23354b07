"""The command line of a benchmark that says whether promises hold."""

import argparse
from collections.abc import Callable


def check_promises(program: str, description: str | None, *benchmarks: Callable[[], bool]) -> int:
    """Runs each benchmark, or the one that --only names, and returns an exit code."""
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    parser = argparse.ArgumentParser(prog=program, description=description)
    parser.add_argument("--only", choices=by_name)
    only = parser.parse_args().only
    broken = []
    for name in [only] if only else by_name:
        print(f"{name}: {by_name[name].__doc__}", flush=True)
        if not by_name[name]():
            broken.append(name)
    print(f"broken: {', '.join(broken)}" if broken else "all promises hold")
    return 1 if broken else 0
