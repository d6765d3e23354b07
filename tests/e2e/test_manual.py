"""The manual: its examples run, and what it quotes of the programs is what they say."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.e2e.harness import FIXTURES, MODELS, ROOT, TIMEOUT, WORKER, lockstep

DOCS = ROOT / "docs"
PAGES = [*ROOT.glob("*.md"), *sorted(DOCS.rglob("*.md"))]
CONFIGS = {
    "google/gemma-3-27b-it": "gemma-3-27b-it",
    "meta-llama/Llama-3.1-8B": "llama-3.1-8b",
    "TheBloke/CodeLlama-13B-AWQ": "codellama-13b-awq",
}
QUESTION = [{"role": "user", "content": "Who are you?"}]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def command(page, start):
    """The one shell command on the page that starts so."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    [line] = [line for line in lines if line.startswith(start)]
    return line


@pytest.fixture(scope="module")
def server(serve_for_module):
    greedy = '{"temperature": 0, "max_new_tokens": 8}'
    return serve_for_module(MODELS / "llama3", "--override-generation-config", greedy)


@pytest.fixture
def run(server, tmp_path):
    """Runs an example as it is written, but for the ports."""
    (tmp_path / "proto").symlink_to(ROOT / "proto")
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"

    def run(interpreter, text):
        text = text.replace("127.0.0.1:50051", server.address)
        text = text.replace("127.0.0.1:8000", server.endpoint["http"])
        environment = os.environ | {"PATH": path, "no_proxy": "127.0.0.1"}
        return subprocess.check_output(
            [interpreter, "-c", text], cwd=tmp_path, env=environment, timeout=TIMEOUT
        ).decode()

    return run


@pytest.fixture(scope="module")
def answer(server, pb):
    text = server.stub.Generate(pb.GenerateRequest(messages=QUESTION)).text
    assert text
    return text


def test_the_grpc_client(run, answer):
    run("sh", command(DOCS / "api.md", "python -m grpc_tools"))
    [program] = blocks(DOCS / "api.md", "python")
    assert run(sys.executable, program) == answer


def test_the_openai_client(run, answer):
    [program] = blocks(DOCS / "http.md", "python")
    assert run(sys.executable, program) == answer


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_curl(run, answer):
    reply = json.loads(run("sh", command(ROOT / "README.md", "curl")))
    assert reply["choices"][0]["message"]["content"] == answer


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl(run, server, pb):
    reply = json.loads(run("sh", command(DOCS / "api.md", "grpcurl")))
    expected = server.stub.Generate(pb.GenerateRequest(prompt="The capital of France is"))
    assert reply["text"] == expected.text


@pytest.mark.parametrize(
    "transcript",
    [block for page in PAGES for block in blocks(page, "console")],
    ids=lambda transcript: transcript.splitlines()[0],
)
def test_a_transcript_holds_lines_of_the_real_output(transcript, tmp_path):
    for hub_id, name in CONFIGS.items():  # A folder wins over an id of the same name.
        shutil.copytree(FIXTURES / "configs" / name, tmp_path / hub_id)
    typed, *shown = transcript.splitlines()
    result = lockstep(*shlex.split(typed.removeprefix("$ lockstep ")), cwd=tmp_path)
    printed = (result.stdout + result.stderr).splitlines()
    assert [line for line in shown if line not in printed] == []


def test_every_flag_of_help_is_in_the_reference():
    overview = lockstep("--help").stdout
    commands = re.findall(r"^  ([a-z]+)  ", overview, re.M)
    assert "serve" in commands
    helps = [overview, subprocess.check_output([WORKER, "--help"], text=True)]
    helps += [lockstep(name, "--help").stdout for name in commands]

    flag = r"(?<![\w-])--?[a-zA-Z][\w-]*"
    reference = (DOCS / "command-line.md").read_text()
    assert set(re.findall(flag, "".join(helps))) - set(re.findall(flag, reference)) == set()
    assert [name for name in commands if f"| `lockstep {name}" not in reference] == []


def test_troubleshooting_quotes_messages_that_exist():
    paths = [*ROOT.glob("launcher/**/*.*"), *ROOT.glob("worker/**/*.*"), *ROOT.glob("cmake/*")]
    paths += ROOT.glob("scripts/install-*")
    # The compiler joins adjacent literals.
    sources = [re.sub(r'"\s+"', "", path.read_text()) for path in paths]
    messages = re.findall(r"^\| `(.+?)` \|", (DOCS / "troubleshooting.md").read_text(), re.M)
    assert messages

    def exists(message):
        return any(all(part in source for part in message.split("…")) for source in sources)

    assert [message for message in messages if not exists(message)] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
