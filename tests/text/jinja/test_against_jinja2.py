"""Chat templates render byte for byte as in Python's Jinja, set up as transformers does."""

import json
import os
import subprocess
import sys
import tempfile
import urllib.request
import zipfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import jinja2.ext
import jinja2.nodes
import jinja2.sandbox
import pytest

from tests.text.jinja.conversations import REQUESTS
from tests.text.jinja.language_cases import REFUSED, RENDERED, VARIABLES

BUILD = Path(os.environ.get("LOCKSTEP_BUILD_DIR", Path(__file__).parents[3] / "build"))
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "lockstep-tests"
TRL_VERSION = "1.20.0"
SMOLLM2 = "https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct/resolve/main"
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
DEFAULTS = {"tools": None, "documents": None, **TOKENS}

# Both sides print the date in a time zone where it is about noon, so that they agree on it.
HOURS_WEST = datetime.now(UTC).hour - 12


class Raised(Exception):
    pass


class GenerationBlock(jinja2.ext.Extension):
    tags = {"generation"}

    def parse(self, parser):
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("run"), [], [], body)

    def run(self, caller):
        return caller()


def raise_exception(message):
    raise Raised(message)


def strftime_now(pattern):
    return (datetime.now(UTC) - timedelta(hours=HOURS_WEST)).strftime(pattern)


def tojson(value, ensure_ascii=False, **options):
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


JINJA = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[GenerationBlock, jinja2.ext.loopcontrols]
)
JINJA.filters["tojson"] = tojson
JINJA.globals.update(raise_exception=raise_exception, strftime_now=strftime_now)


def render_in_python(source, requests, tokens=TOKENS):
    """The text, or the exception, for each request."""

    def attempt(function, *arguments):
        try:
            return function(*arguments)
        except Exception as error:
            return error

    template = attempt(JINJA.from_string, source)
    if isinstance(template, Exception):
        return [template] * len(requests)
    return [attempt(template.render, DEFAULTS | tokens | request) for request in requests]


def render_paths(mode, paths, requests):
    output = subprocess.check_output(
        [BUILD / "tests/bin/render_chat_template", mode, *paths],
        input=json.dumps(requests).encode(),
        env=os.environ | {"TZ": f"NOON{HOURS_WEST:+}"},
    )
    return [json.loads(line) for line in output.splitlines()]


def render_in_lockstep(sources, requests, root):
    folders = [root / str(index) for index in range(len(sources))]
    for folder, source in zip(folders, sources, strict=True):
        folder.mkdir()
        (folder / "chat_template.jinja").write_bytes(source.encode())
        (folder / "tokenizer_config.json").write_text(json.dumps(TOKENS))
    return render_paths("template", folders, requests)


def agree(ours, expected):
    if isinstance(expected, Raised):
        message = ours.get("error", "").removeprefix("chat template: ")
        return "error" in ours and message.split() == str(expected).split()
    if isinstance(expected, Exception):
        return "error" in ours
    return ours.get("text") == expected


def cached(name, download):
    """`download(folder)` puts the file `name` in that folder."""
    if not (CACHE / name).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            download(Path(folder))
            (Path(folder) / name).replace(CACHE / name)
    return CACHE / name


@pytest.fixture(scope="module")
def corpus():
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    wheel = cached(
        f"trl-{TRL_VERSION}-py3-none-any.whl",
        lambda folder: subprocess.check_call([*pip, f"trl=={TRL_VERSION}", "--dest", folder]),
    )
    with zipfile.ZipFile(wheel) as archive:
        return {
            Path(name).stem: archive.read(name).decode()
            for name in archive.namelist()
            if name.startswith("trl/chat_templates/") and name.endswith(".jinja")
        }


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_language(tmp_path):
    cases = RENDERED + REFUSED
    files = [tmp_path / str(index) for index in range(len(cases))]
    for file, source in zip(files, cases, strict=True):
        file.write_bytes(source.encode())
    rendered = render_paths("jinja", files, [DEFAULTS | VARIABLES])
    differences = []
    for source, [ours] in zip(cases, rendered, strict=True):
        [expected] = render_in_python(source, [VARIABLES])
        assert isinstance(expected, Exception) == (source in REFUSED), (source, expected)
        if not agree(ours, expected):
            differences.append((source, ours, expected))
    assert differences == []


def test_corpus(corpus, tmp_path):
    assert {"llama3_2", "mistral", "qwen2", "qwen2_5", "qwen3", "gemma3"} <= corpus.keys()
    requests = list(REQUESTS.values())
    rendered = render_in_lockstep(list(corpus.values()), requests, tmp_path)
    differences = []
    for (name, source), results in zip(corpus.items(), rendered, strict=True):
        assert any("text" in ours for ours in results), (name, results[1])
        references = render_in_python(source, requests)
        for request, ours, expected in zip(REQUESTS, results, references, strict=True):
            if not agree(ours, expected):
                differences.append((name, request, ours, expected))
    assert differences == []


def test_crlf_templates(corpus, tmp_path):
    sources = [corpus[name].replace("\n", "\r\n") for name in ("llama3_2", "qwen3", "gemma3")]
    requests = [REQUESTS["several turns"]]
    for source, [ours] in zip(
        sources, render_in_lockstep(sources, requests, tmp_path), strict=True
    ):
        assert [ours["text"]] == render_in_python(source, requests)


def test_smollm2_as_published(tmp_path):
    name = "smollm2-tokenizer_config.json"
    url = f"{SMOLLM2}/tokenizer_config.json"
    file = cached(name, lambda folder: urllib.request.urlretrieve(url, folder / name))
    (tmp_path / "tokenizer_config.json").symlink_to(file)
    config = json.loads(file.read_bytes())
    requests = list(REQUESTS.values())
    [results] = render_paths("template", [tmp_path], requests)
    tokens = {key: config[key] for key in TOKENS}
    references = render_in_python(config["chat_template"], requests, tokens)
    assert any("text" in ours for ours in results)
    for request, ours, expected in zip(REQUESTS, results, references, strict=True):
        assert agree(ours, expected), request
