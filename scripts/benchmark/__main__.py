"""Measures lockstep on the CPU beside its peers and the machine's limits, and rewrites the table
and the chart of docs/performance.md. Everything runs on the cores that this command may use.

Exits with 0 if every line that it measured met its target, 1 if not, and 2 if the usage is wrong.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from checkout import LOCKSTEP, ROOT

from benchmark import chart, page
from benchmark.machine import Machine
from benchmark.peers import GGUF_TYPES, MODELS, Peers
from benchmark.processes import MACHINE_LIMITS, Failure, output
from benchmark.race import race
from benchmark.results import OURS, Result
from benchmark.rows import ROWS, Heat, Row, shrunk

PAGE = ROOT / "docs" / "performance.md"
ROUNDS = 5


def named_url(word: str) -> tuple[str, str]:
    match = re.fullmatch(r"(\w[\w .+-]*)=(https?://.+)", word)
    if not match or match[1] == OURS:
        raise argparse.ArgumentTypeError(
            f"{word!r} is not like vLLM=http://127.0.0.1:8000, with a name other than {OURS}"
        )
    return match[1], match[2]


def make_parser() -> argparse.ArgumentParser:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    names = list(dict.fromkeys(row.name for row in ROWS))
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("--only", action="append", choices=names, metavar="ROW", help=", ".join(names))
    add("--bits", action="append", type=int, choices=GGUF_TYPES)
    add("--model", action="append", choices=MODELS, help="these three may be repeated")
    add("--rounds", type=int, default=ROUNDS, metavar="N", help="default: %(default)s")
    add(
        "--url",
        action="append",
        type=named_url,
        default=[],
        metavar="NAME=URL",
        help="one more peer: a running OpenAI-style server that has the first --model at the "
        "first --bits (default: small, 16); may be repeated",
    )
    add(
        "--peers-dir",
        type=Path,
        default=cache / "lockstep" / "peers",
        metavar="FOLDER",
        help="where peers and models are set up (default: %(default)s)",
    )
    add("--set-up", action="store_true", help="only set them up")
    add("--output", type=Path, metavar="FOLDER", help="write the page there, not in docs/")
    add("--rehearse", action="store_true", help="run a sixteenth of each load; needs --output")
    return parser


def parse_arguments() -> argparse.Namespace:
    parser = make_parser()
    arguments = parser.parse_args()
    arguments.bits = list(dict.fromkeys(arguments.bits or GGUF_TYPES))
    arguments.model = list(dict.fromkeys(arguments.model or MODELS))
    arguments.heats = [
        (row, model, bits)
        for row in ROWS
        for model in arguments.model
        for bits in arguments.bits
        if (row.name in arguments.only if arguments.only else row.by_default) and model in row.loads
    ]
    if not arguments.heats:
        parser.error("no row of --only is measured on that --model")
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}; the least is 1")
    if (arguments.rehearse or arguments.rounds < ROUNDS) and not arguments.output:
        parser.error(f"a rehearsal, or under {ROUNDS} rounds, is not for docs/; add --output")
    for program in LOCKSTEP, MACHINE_LIMITS:
        if not program.exists():
            parser.error(f"{program} is missing; on x86-64, scripts/build --tests makes it")

    arguments.page = arguments.output / PAGE.name if arguments.output else PAGE
    try:
        if not arguments.page.exists():
            arguments.page.parent.mkdir(parents=True, exist_ok=True)
            replace_text(arguments.page, page.BLANK)
        page.read(arguments.page.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        parser.error(f"cannot keep results in {arguments.page}: {error}")
    return arguments


def measure(
    row: Row, model: str, bits: int, machine: Machine, peers: Peers, arguments: argparse.Namespace
) -> Result:
    result = Result(row.title, model, bits, row.target)
    result.versions[OURS] = output(LOCKSTEP, "--version").split()[1]
    load = shrunk(row.loads[model]) if arguments.rehearse else row.loads[model]
    urls = dict(arguments.url) if (model, bits) == (arguments.model[0], arguments.bits[0]) else {}
    with ExitStack() as stack:
        heat = Heat(result, load, peers, urls, stack)
        row.prepare(heat)
        yardstick = machine.yardstick(heat.model, bits, load) if row.target.share else None
        race(result, heat.entrants, yardstick, arguments.rounds, row.turns_per_round)
    return result


def replace_text(file: Path, text: str) -> None:
    """An interruption leaves the old text or the new."""
    draft = file.with_name(f".{file.name}.draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(file)


def publish(results: list[Result], machine: Machine, file: Path) -> None:
    text = file.read_text(encoding="utf-8")
    measured = page.Table(str(machine), page.notes_of(results), list(map(page.line_of, results)))
    tables = page.merged(page.read(text), measured, [row.title for row in ROWS])
    replace_text(file, page.rewritten(text, tables))
    lines = [line for table in tables for line in table.lines]
    replace_text(file.with_name(page.CHART), chart.draw(lines))


def show(result: Result) -> None:
    for name, figures in {**result.figures, "the bound": result.bounds}.items():
        if figures:
            print(f"  {name}: {'  '.join(map(page.number, figures))}")
    line = page.line_of(result)
    cells = line.ours, line.rivals, line.ratio and f"{line.ratio}×", line.share, line.verdict
    print(f"  => {' | '.join(filter(None, cells))}", flush=True)


def main() -> int:
    arguments = parse_arguments()
    peers = Peers(arguments.peers_dir)
    if arguments.set_up:
        peers.make_all(arguments.model, arguments.bits)
        return 0

    machine = Machine.find(peers.model("small"))
    print(machine)
    start, results = time.monotonic(), []
    for row, model, bits in arguments.heats:
        minutes = (time.monotonic() - start) / 60
        print(f"[{minutes:4.1f} min] {row.title}; {model}, {bits} bits", flush=True)
        try:
            results.append(measure(row, model, bits, machine, peers, arguments))
        except (Failure, ConnectionError, TimeoutError, subprocess.TimeoutExpired) as error:
            print(f"  not measured: {error}", file=sys.stderr)
            continue
        show(results[-1])
        publish(results, machine, arguments.page)
    met, wanted = sum(not result.miss for result in results), len(arguments.heats)
    print(f"{met} met, {len(results) - met} missed, {wanted - len(results)} not measured")
    return 0 if met == wanted else 1


if __name__ == "__main__":
    # These unwind like Ctrl-C, which ends every server.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        sys.exit(main())
    except (Failure, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"scripts/bench: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted; the lines that ended are saved")
