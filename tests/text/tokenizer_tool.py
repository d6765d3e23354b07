"""Our tokenizer, through the program that wraps it for tests."""

import subprocess

from checkout import TEST_PROGRAMS

TOOL = TEST_PROGRAMS / "tokenizer_tool"


def run_tool(folder, command, special, lines):
    arguments = [TOOL, folder, command, *(["--special"] if special else [])]
    stdin = "".join(line + "\n" for line in lines)
    result = subprocess.run(arguments, input=stdin, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def encode(folder, texts, special=False):
    lines = run_tool(folder, "encode", special, [text.encode().hex() for text in texts])
    return [list(map(int, line.split())) for line in lines]


def decode(folder, sequences, special=False):
    lines = run_tool(folder, "decode", special, [" ".join(map(str, ids)) for ids in sequences])
    return [bytes.fromhex(line).decode() for line in lines]
