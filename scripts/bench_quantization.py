"""Measures each weight format on the CPU: memory, quality and speed. Prints a Markdown table."""

import argparse
import json
import statistics
import subprocess
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from checkout import LOCKSTEP, TEST_PROGRAMS
from cpu_server import SMOLLM2, plan, serve
from memory_loads import MIB, process_bytes

FORMATS = ["none", "int8", "fp8", "int4", "nf4", "fp4"]
NUM_WINDOWS = 8


@dataclass
class Round:
    resident_bytes: int
    load_peak_bytes: int
    prefill: float
    decode: float


def quality(model: str, formats: list[str]) -> dict[str, Any]:
    """On Python's own manual, which every machine that runs this has."""
    folder = model
    if not Path(model).is_dir():
        folder = subprocess.check_output([LOCKSTEP, "download", model], text=True).strip()
    lines = subprocess.check_output(
        [TEST_PROGRAMS / "quality_benchmark", folder, str(NUM_WINDOWS), *formats],
        input="".join(text for _, text in sorted(topics.items())),
        text=True,
    )
    return {result["format"]: result for result in map(json.loads, lines.splitlines())}


def speed(address: str, phase: str, prompt_tokens: int, output_tokens: int) -> float:
    command = [str(LOCKSTEP), "bench", f"--server={address}", "--requests=3", "--json"]
    command += [f"--prompt-tokens={prompt_tokens}", f"--output-tokens={output_tokens}"]
    return float(
        json.loads(subprocess.check_output(command))[f"{phase}_tokens_per_second"]["median"]
    )


def flags(name: str) -> list[str]:
    names = ("quantization", "head-quantization", "kv-cache-dtype")
    return [f"--{flag}={word}" for flag, word in zip(names, name.split(","), strict=False)]


def measure(model: str, name: str) -> Round:
    with serve(model, *flags(name)) as server:
        (pid,) = server.pids
        return Round(
            resident_bytes=process_bytes(pid, "VmRSS"),
            load_peak_bytes=process_bytes(pid, "VmHWM"),
            prefill=speed(server.address, "prefill", 512, 1),
            decode=speed(server.address, "decode", 1, 128),
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench-quantization", description=__doc__)
    parser.add_argument("--model", default=SMOLLM2, help="with float weights (default: SmolLM2)")
    parser.add_argument("--rounds", type=int, default=3, help="of timing, interleaved")
    parser.add_argument("formats", nargs="*", default=FORMATS, metavar="FORMAT[,HEAD[,KV]]")
    options = parser.parse_args()
    model, formats = options.model, options.formats

    scores = quality(model, formats)
    rounds = [{name: measure(model, name) for name in formats} for _ in range(options.rounds)]
    print(
        "| Format | Weights | On two ranks | Resident | Peak | Perplexity | KL | Prefill | Decode |"
    )
    print("|---" * 9 + "|")
    for name in formats:
        own = [results[name] for results in rounds]
        weights = [
            " + ".join(
                f"{rank['weights_bytes'] / MIB:.1f}" for rank in plan(model, "-np", n, *flags(name))
            )
            for n in (1, 2)
        ]
        cells = [
            f"`{name}`",
            *weights,
            f"{statistics.median(one.resident_bytes for one in own) / MIB:.0f}",
            f"{max(one.load_peak_bytes for one in own) / MIB:.0f}",
            f"{scores[name]['perplexity']:.2f}",
            f"{scores[name]['kl']:.4f}",
            f"{statistics.median(one.prefill for one in own):.0f}",
            f"{statistics.median(one.decode for one in own):.1f}",
        ]
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
