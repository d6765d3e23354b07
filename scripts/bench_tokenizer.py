"""Measures the tokenizer's CPU time on one core. Exits with 1 if a promise is broken."""

import html
import importlib
import os
import random
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path

from checkout import ROOT, TEST_PROGRAMS
from promises import check_promises

TOOL = TEST_PROGRAMS / "tokenizer_tool"
vocabularies = importlib.import_module("tests.text.vocabularies")

PEER = "tokenizers==1.0.0"
PROMPT_CHARS = 4000
ROUNDS = 5


def cached(name: str, fill: Callable[[Path], None]) -> Path:
    folder: Path = vocabularies.CACHE / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            fill(Path(scratch, name))
            Path(scratch, name).rename(folder)
    return folder


def install_peer(folder: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", str(folder), PEER], check=True)


def unpack_handbook(folder: Path) -> None:
    subprocess.run(["apt-get", "-qq", "download", "debian-handbook"], cwd=folder.parent, check=True)
    subprocess.run(["dpkg-deb", "-x", *folder.parent.glob("*.deb"), folder], check=True)


def handbook(language: str) -> str:
    """The Debian Administrator's Handbook; of a translation, the paragraphs that are translated."""
    pages = cached("handbook", unpack_handbook) / "usr/share/doc/debian-handbook/html" / language
    paragraphs = [
        " ".join(html.unescape(re.sub("<[^>]*>", "", paragraph)).split())
        for page in sorted(pages.glob("*.html"))
        for paragraph in re.findall(r'<div\s+class="para">(.*?)</div>', page.read_text(), re.S)
    ]
    kept = [
        text for text in paragraphs if language == "en-US" or len(text.encode()) > 1.4 * len(text)
    ]
    return "\n\n".join(kept)


def real_texts() -> dict[str, list[str]]:
    """Each is a list of prompts, of half a megabyte to two in all."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = {
        "English": handbook("en-US"),
        "Python": "".join(module.read_text() for module in modules)[:2_000_000],
        "Russian": handbook("ru-RU"),
        "Arabic": handbook("ar-MA"),
        "Chinese": handbook("zh-CN"),
        "Japanese": handbook("ja-JP"),
    }
    return {
        name: [text[start : start + PROMPT_CHARS] for start in range(0, len(text), PROMPT_CHARS)]
        for name, text in texts.items()
    }


def time_batches(
    command: list[str | Path], batches: list[list[str]], **variables: str
) -> tuple[list[float], list[str]]:
    """From a new process: the seconds that each batch takes, and a checksum of its last text."""
    stdin = "".join(" ".join(text.encode().hex() for text in batch) + "\n" for batch in batches)
    output = subprocess.check_output(command, input=stdin, text=True, env=os.environ | variables)
    words = output.split()
    return [float(word) for word in words[0::2]], words[1::2]


def best(rounds: list[list[float]]) -> list[float]:
    return [min(times) for times in zip(*rounds, strict=True)]


def speed() -> bool:
    """MB/s, ours / the peer's, on text that a warm process has not seen, and on that text again."""
    texts = real_texts()
    halves = [
        (prompts[: len(prompts) // 2], prompts[len(prompts) // 2 :]) for prompts in texts.values()
    ]
    batches = [batch for warm_up, new in halves for batch in (warm_up, new, new)]
    peer_path = str(cached(PEER, install_peer))
    print(f"{PEER:17}" + "".join(f"{name:>12}" for name in texts))
    held = True
    for name in vocabularies.REAL:
        folder = vocabularies.real_folder(name)
        peer_command: list[str | Path] = [
            sys.executable,
            ROOT / "scripts/time_tokenizers.py",
            folder,
        ]
        our_rounds, peer_rounds = [], []
        for _ in range(ROUNDS):
            our_times, our_ids = time_batches([TOOL, folder, "time"], batches)
            peer_times, peer_ids = time_batches(peer_command, batches, PYTHONPATH=peer_path)
            assert our_ids == peer_ids, f"the ids of {name} differ"
            our_rounds.append(our_times)
            peer_rounds.append(peer_times)
        ours, peers = best(our_rounds), best(peer_rounds)
        for first, label in ((1, "new"), (2, "again")):
            row = f"{name:9}{label:8}"
            for index in range(first, len(batches), 3):
                megabytes = len("".join(batches[index]).encode()) / 1e6
                row += f"{megabytes / ours[index]:6.0f} /{megabytes / peers[index]:4.0f}"
                # A repeat measures the size of a cache: for Mistral the peer keeps whole prompts.
                held &= label == "again" or ours[index] <= peers[index]
            print(row, flush=True)
    return held


def hostile_texts(size: int) -> dict[str, str]:
    def drawn(units: str | list[str]) -> str:
        return "".join(random.Random(1).choices(units, k=size))[:size]

    return {
        "one word": drawn("etaoinshrdlu"),
        "one letter": "a" * size,
        "one Chinese word": drawn("的一是不了人我在有他这中大来上"),
        "spaces": " " * size + "x",
        "newlines": "\n" * size + "x",
        "spaces, newlines": drawn(" \n\t") + "x",
        "digits": drawn("0123456789"),
        "punctuation": drawn("=-*.'"),
        "near added tokens": drawn(
            ["<|endoftext|", "<|im_start|", "<|start_header_id|", "</s", "<"]
        ),
        "added tokens": drawn(["<|endoftext|>", "<|eot_id|>", "</s>", " "]),
        "combining marks": "a" + drawn("\u0301\u0323\u0327\u05b0"),
    }


def linear() -> bool:
    """The time for 2^20 characters over that for 2^16 (16 is linear, 256 quadratic), and MB/s."""
    small, large = hostile_texts(1 << 16), hostile_texts(1 << 20)
    batches = [[texts[shape]] for shape in small for texts in (small, large)]
    times = {
        name: best(
            [
                time_batches([TOOL, vocabularies.real_folder(name), "time"], batches)[0]
                for _ in range(2)
            ]
        )
        for name in vocabularies.REAL
    }
    print(" " * 17 + "".join(f"{name:>14}" for name in times))
    held = True
    for index, (shape, text) in enumerate(large.items()):
        row = f"{shape:17}"
        for seconds in times.values():
            growth = seconds[2 * index + 1] / seconds[2 * index]
            row += f"{growth:8.1f}x{len(text.encode()) / 1e6 / seconds[2 * index + 1]:5.0f}"
            held &= growth <= 32  # The larger text outgrows the processor's caches.
        print(row)
    return held


if __name__ == "__main__":
    sys.exit(check_promises("bench-tokenizer", __doc__, speed, linear))
