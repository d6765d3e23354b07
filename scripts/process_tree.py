"""What /proc says of a job's processes, for tests and benchmarks."""

from contextlib import suppress
from pathlib import Path


def is_alive(pid: int) -> bool:
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def descendants(pid: int) -> list[int]:
    """Each child, followed by its own descendants."""
    found = []
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(FileNotFoundError, ProcessLookupError):  # The thread has just ended.
            for child in map(int, children.read_text().split()):
                found += [child, *descendants(child)]
    return found
