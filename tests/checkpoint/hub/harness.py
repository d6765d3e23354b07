"""A small model, and a user who fetches it from the mock hub."""

import json
import os
import random
import subprocess
import time
from pathlib import Path

from checkout import TEST_PROGRAMS

from tests.checkpoint.hub.mock_hub import REPO, blob_hash

PROGRAM = TEST_PROGRAMS / "locate_model"

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TEXT = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b'{"eos_token_id": 2}',
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b'{"bos_token": "<s>"}',
    "chat_template.jinja": b"{{ messages }}",
    "additional_chat_templates/tool use#2.jinja": b"{{ tools }}",
}
MODEL = TEXT | {WEIGHTS: random.Random(0).randbytes(300_000)}
UNREAD = {
    name: name.encode()
    for name in [
        "README.md",
        "added_tokens.json",
        "consolidated.safetensors",
        "merges.txt",
        "onnx/config.json",
        "original/model.safetensors",
        "pytorch_model.bin",
        "tokenizer.model",
        "vocab.json",
    ]
}


def index_of(shards):
    return json.dumps({"weight_map": {f"t{i}": name for i, name in enumerate(shards)}}).encode()


SHARDS = {f"model-{i}.safetensors": random.Random(i).randbytes(50_000) for i in range(1, 7)}
SHARDED = TEXT | SHARDS | {INDEX: index_of(SHARDS)}


def contents(folder):
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class User:
    """Runs the program in `home`, with none of the caller's variables."""

    def __init__(self, home, endpoint):
        self.home = home
        self.root = home / "hf/hub"
        self.repo = self.root / "models--acme--tiny"
        self.env = {"HOME": str(home), "HF_HOME": str(home / "hf"), "HF_ENDPOINT": endpoint}
        self.stderr = ""
        self.processes = []

    def start(self, action="all", model=REPO, revision="main", env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        command = [PROGRAM, action, model, revision]
        process = subprocess.Popen(command, env=self.env | (env or {}), cwd=self.home, **options)
        self.processes.append(process)
        return process

    def finish(self, process):
        stdout, self.stderr = process.communicate(timeout=60)
        assert process.returncode == 0, self.stderr
        return Path(stdout.removesuffix("\n"))

    def locate(self, *args, **options):
        return self.finish(self.start(*args, **options))

    def error(self, exit_code, *args, **options):
        """The message of a run that must fail, which must be one line."""
        process = self.start(*args, **options)
        stdout, stderr = process.communicate(timeout=60)
        assert (process.returncode, stdout) == (exit_code, ""), stderr
        message = stderr[stderr.index("error: ") :]
        assert len(message.splitlines()) == 1
        return message

    def blob(self, name, files=MODEL):
        return self.repo / "blobs" / blob_hash(name, files[name])

    def partial(self, name=WEIGHTS):
        return self.blob(name).with_suffix(".incomplete")

    def leave_partial(self, content, name=WEIGHTS):
        self.partial(name).parent.mkdir(parents=True, exist_ok=True)
        self.partial(name).write_bytes(content)

    def fill_like_python(self, commit, files, absent=(), listing=None):
        """Lays out the cache as huggingface_hub does, and returns the snapshot."""

        def write(path, content):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

        snapshot = self.repo / "snapshots" / commit
        write(self.repo / "refs/main", commit.encode())
        for name, content in files.items():
            blob, link = self.blob(name, files), snapshot / name
            write(blob, content)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(blob, link.parent))
        for name in absent:
            write(self.repo / ".no_exist" / commit / name, b"")
        if listing:
            entries = {name: {"size": len(content)} for name, content in listing.items()}
            tree = json.dumps({"format_version": 1, "files": entries})
            write(self.repo / "trees" / f"{commit}.json", tree.encode())
        return snapshot
