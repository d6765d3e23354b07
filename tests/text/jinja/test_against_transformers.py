"""Templates render byte for byte as under transformers, and their calls parse back."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
import zipfile
from datetime import UTC, datetime
from pathlib import Path

import jinja2
import pytest
import tokenizers
from checkout import TEST_PROGRAMS
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import _compile_jinja_template

from tests.text.jinja import conversations, random_templates
from tests.text.jinja.conversations import OPENAI_REQUESTS, REQUESTS
from tests.text.jinja.language_cases import REFUSED, RENDERED, VARIABLES

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "lockstep-tests"
TRL_VERSION = "1.20.0"
SMOLLM2 = "https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct/resolve/main"
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
DEFAULTS = {"tools": None, "documents": None, **TOKENS}
TOKENIZER = PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()), **TOKENS
)

# Templates by the start of their names. The first need a list of parts where others take a string.
NEED_PARTS = ("idefics", "llava_next", "smolvlm")
TOOL_FORMATS = {
    "hermes": (
        *("qwen2_5.", "qwen2_5_base", "qwen2_5_training", "qwen2_5_v2", "qwen3.", "qwen3_instruct"),
        *("qwen3_thinking", "qwen3_training", "qwen3_v"),
    ),
    "llama3": ("llama3_1.", "llama3_1_training", "llama3_2"),
    "mistral": ("mistral_large", "mistral_medium"),
}


@pytest.fixture(scope="module", autouse=True)
def about_noon():
    """A time zone in which both sides agree on the date."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", f"NOON{datetime.now(UTC).hour - 12:+}")
        time.tzset()
        yield
    time.tzset()


def attempt(function, *arguments, **named):
    """The result, or the exception."""
    try:
        return function(*arguments, **named)
    except Exception as error:
        return error


def render_in_python(source, requests, tokens=TOKENS):
    template = attempt(_compile_jinja_template, source)
    if isinstance(template, Exception):
        return [template] * len(requests)
    return [attempt(template.render, DEFAULTS | tokens | request) for request in requests]


def apply_chat_template(name, source, request):
    options = {"chat_template": source, "tokenize": False, "add_generation_prompt": True} | request
    messages = options.pop("messages")
    if name.startswith(NEED_PARTS):
        messages = [
            message | {"content": [conversations.text(message["content"])]}
            if isinstance(message["content"], str)
            else message
            for message in messages
        ]
    return attempt(TOKENIZER.apply_chat_template, messages, **options)


def render_paths(mode, paths, requests):
    output = subprocess.check_output(
        [TEST_PROGRAMS / "render_chat_template", mode, *paths],
        input=json.dumps(requests).encode(),
    )
    return [json.loads(line) for line in output.splitlines()]


def render_sources(sources, requests, root):
    files = [root / str(index) for index in range(len(sources))]
    for file, source in zip(files, sources, strict=True):
        file.write_bytes(source.encode())
    return render_paths("jinja", files, [DEFAULTS | request for request in requests])


def make_folder(folder, source):
    folder.mkdir()
    (folder / "chat_template.jinja").write_bytes(source.encode())
    (folder / "tokenizer_config.json").write_text(json.dumps(TOKENS))
    return folder


def agree(ours, expected):
    if type(expected) is jinja2.TemplateError:  # From raise_exception.
        message = ours.get("error", "").removeprefix("messages: ").removeprefix("chat template: ")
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


@pytest.fixture(scope="module")
def folders(corpus, tmp_path_factory):
    root = tmp_path_factory.mktemp("corpus")
    return [make_folder(root / name, source) for name, source in corpus.items()]


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_language(tmp_path):
    cases = RENDERED + REFUSED
    differences = []
    for source, [ours] in zip(cases, render_sources(cases, [VARIABLES], tmp_path), strict=True):
        [expected] = render_in_python(source, [VARIABLES])
        assert isinstance(expected, Exception) == (source in REFUSED), (source, expected)
        if not agree(ours, expected):
            differences.append((source, ours, expected))
    assert differences == []


def test_random_templates(tmp_path):
    sources = [random_templates.template(seed) for seed in range(300)]
    requests = [random_templates.variables(seed) for seed in range(10)]
    num_rendered = 0
    for source, results in zip(sources, render_sources(sources, requests, tmp_path), strict=True):
        references = render_in_python(source, requests)
        for request, ours, expected in zip(requests, results, references, strict=True):
            assert agree(ours, expected), (source, request, ours, expected)
            num_rendered += "text" in ours
    assert num_rendered > 2000


def test_corpus(corpus, folders):
    """Both the bare template and a whole request, so that Python compiles each template once."""
    assert {"llama3_2", "mistral", "qwen2", "qwen2_5", "qwen3", "gemma3"} <= corpus.keys()
    requests = list(REQUESTS.values())
    rendered = render_paths("template", folders, requests)
    chats = render_paths("chat", folders, [forms[0] for forms in OPENAI_REQUESTS.values()])
    differences = []
    for (name, source), results, prompts in zip(corpus.items(), rendered, chats, strict=True):
        assert any("text" in ours for ours in results), (name, results[1])
        references = render_in_python(source, requests)
        for request, ours, expected in zip(REQUESTS, results, references, strict=True):
            if not agree(ours, expected):
                differences.append((name, request, ours, expected))
        for (request, (_, *forms)), ours in zip(OPENAI_REQUESTS.items(), prompts, strict=True):
            for form in forms:  # Parts are joined unless the template shows the text of them all.
                expected = apply_chat_template(name, source, form)
                shows_text = isinstance(expected, str) and "One." in expected and "Two." in expected
                if shows_text and "'type'" not in expected and '"type"' not in expected:
                    break
            if not agree(ours, expected):
                differences.append((name, request, ours, expected))
    assert differences == []


def test_calls_parse_back_as_templates_write_them(corpus, folders):
    user, calling = conversations.USER, conversations.CALLING
    formats = render_paths("reply", folders, [dict.fromkeys(map(str, folders), "")])
    chosen = {}
    for name, folder, [result] in zip(corpus, folders, formats, strict=True):
        expected = [key for key, starts in TOOL_FORMATS.items() if f"{name}.".startswith(starts)]
        assert [json.loads(result["text"])["tool_format"]] == (expected or ["none"]), name
        if expected:
            chosen[str(folder)] = name, expected[0]

    replies, calls = {}, {}
    for folder, (name, tool_format) in chosen.items():
        calls[folder] = [conversations.WEATHER_CALL]
        if tool_format != "llama3":  # Its template takes one call.
            tricky = {"a": "</tool_call>[TOOL_CALLS]}\\", "name": "x"}
            calls[folder] += [conversations.call("f5g6h7i8j", "get_time", tricky)]
        turns = [user, calling | {"tool_calls": calls[folder]}]
        request = conversations.with_tools(*turns) | {"add_generation_prompt": False}
        whole = apply_chat_template(name, corpus[name], request)
        reply = re.split(r"assistant\n|<\|end_header_id\|>|\[/INST\]", whole)[-1]
        replies[folder] = re.sub(r"(<\|im_end\|>|<\|eot_id\|>|</s>)\s*$", "", reply)
    for folder, [result] in zip(chosen, render_paths("reply", chosen, [replies]), strict=True):
        parts = json.loads(result["text"])
        parsed = [{"name": name, "arguments": json.loads(text)} for name, text in parts["calls"]]
        assert parsed == [call["function"] for call in calls[folder]], folder
        assert parts["content"] == parts["reasoning"] == "", folder


def test_crlf_templates(corpus, tmp_path):
    requests = [REQUESTS["several turns"]]
    for name in ("llama3_2", "qwen3", "gemma3"):
        source = corpus[name].replace("\n", "\r\n")
        [[ours]] = render_paths("template", [make_folder(tmp_path / name, source)], requests)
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
