"""An installation, after it has been moved; and the scripts' choice of a toolchain."""

import json
import re
import shutil
import subprocess

import pytest

from tests.e2e.harness import BUILD, LOCKSTEP, MODELS, ROOT, TIMEOUT, WORKER, lockstep


def output(*command, **options):
    return subprocess.check_output([*map(str, command)], text=True, timeout=TIMEOUT, **options)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    [cmake] = re.findall("CMAKE_COMMAND:INTERNAL=(.*)", (BUILD / "CMakeCache.txt").read_text())
    output(cmake, "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "my tools")


def test_a_link_to_it_runs_two_ranks_with_no_environment(prefix, tmp_path):
    (tmp_path / "link").symlink_to(prefix / "bin" / "lockstep")
    job = ["run", MODELS / "qwen3", "-np", 2, "--prompt", "Hi", "--max-tokens", 4, "--seed", 1]
    job += ["--device", "cpu", "--json"]
    bare = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)}
    answer = output("./link", *job, cwd=tmp_path, env=bare)
    assert json.loads(answer) == json.loads(lockstep(*job).stdout)
    assert f"{prefix}/bin/lockstep-worker" in output("./link", *job, "--dry-run", cwd=tmp_path)


def test_no_library_is_taken_from_the_working_directory(tmp_path):
    (tmp_path / "libstdc++.so.6").write_text("not a library")
    for program in LOCKSTEP, WORKER:
        assert output(program, "--version", cwd=tmp_path).startswith("lockstep ")


def test_it_ships_what_clients_and_clusters_need(prefix):
    proto = "proto/lockstep/v1/generate.proto"
    assert (prefix / "share/lockstep" / proto).read_text() == (ROOT / proto).read_text()
    scripts = {path.name for path in (prefix / "share/lockstep/slurm").iterdir()}
    assert scripts == {path.name for path in (ROOT / "scripts/slurm").iterdir()}
    assert (prefix / "share/doc/lockstep/LICENSE").exists()


def test_version_describes_the_installation(prefix):
    report = output(prefix / "bin/lockstep", "--version")
    assert output(prefix / "bin/lockstep-worker", "--version") == report
    release, *lines = report.splitlines()
    facts = dict(line.split(": ", 1) for line in lines)
    assert re.fullmatch(r"lockstep \d+\.\d+\.\d+", release)
    assert re.fullmatch("[0-9a-f]{12}(-dirty)?|unknown", facts["commit"])
    assert output("mpirun", "--version").split()[3] == facts["MPI"].removeprefix("Open MPI ")
    if (BUILD / "lib/liblockstep_cuda.so").exists():
        assert facts["back ends"] == "cpu, cuda"
        assert re.fullmatch(r"1\d\.\d+ 2\.\d+\.\d+", f"{facts['CUDA']} {facts['NCCL']}")
    else:
        assert (facts["back ends"], facts["NCCL"]) == ("cpu", "none")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["d"], ["doctor", "download"]),
        (["serve", "--tensor-s"], ["--tensor-split"]),
        (["batch", "--input"], ["--input-file"]),
        (["serve", "--device", "c"], ["cpu", "cuda"]),
        (["run", "--launcher", "=", "s"], ["srun"]),
        (["plan", "--head-quantization", ""], ["none"]),
        (["serve", "--config", ""], []),
    ],
)
def test_completion(prefix, words, expected):
    script = (
        'source "$0"; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _lockstep; echo ${COMPREPLY[@]}'
    )
    completion = prefix / "share/bash-completion/completions/lockstep"
    offered = output("bash", "-c", script, completion, prefix / "bin/lockstep", *words)
    assert sorted(offered.split()) == expected


@pytest.fixture
def checkout(tmp_path):
    """The scripts alone, so that nothing is installed or built."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "environment.yml", tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("lacks", "expected"),
    [
        ([], "system"),
        (["has_recent_apt"], "conda"),
        (["scripts/install-packages"], "conda"),
        (["has_recent_nvcc"], "conda"),
        (["has_recent_nvcc", "nvidia-smi"], "system"),
    ],
)
def test_conda_is_chosen_where_the_system_cannot_serve(checkout, lacks, expected):
    facts = ["has_recent_apt", "scripts/install-packages", "has_recent_nvcc", "nvidia-smi"]
    host = [f"{fact}() {{ return {int(fact in lacks)}; }}" for fact in facts]
    script = ["source scripts/toolchain", *host, "LOCKSTEP_TOOLCHAIN= choose_toolchain"]
    assert output("bash", "-c", "\n".join(script), cwd=checkout) == expected + "\n"


def test_without_a_conda_tool_the_build_says_how_to_get_one(checkout):
    (checkout / "bin").mkdir()
    for tool in "bash", "cat", "dirname", "sed":
        (checkout / "bin" / tool).symlink_to(shutil.which(tool))
    environment = {"PATH": str(checkout / "bin"), "LOCKSTEP_TOOLCHAIN": "conda"}
    result = subprocess.run(
        [checkout / "scripts/build"], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "install micromamba" in result.stderr


def test_a_failed_update_leaves_the_old_environment(checkout):
    tool = checkout / "bin/micromamba"
    tool.parent.mkdir()
    tool.write_text('#!/bin/sh\nmkdir .conda && echo "$*" >.conda/asked && exit $OUTCOME\n')
    tool.chmod(0o755)

    def install(outcome):
        environment = {"PATH": f"{tool.parent}:/usr/bin:/bin", "OUTCOME": str(outcome)}
        return subprocess.call([checkout / "scripts/install-conda-packages"], env=environment)

    def asked():
        return (checkout / ".conda/asked").read_text().split()

    assert install(0) == 0 and "nccl" in asked() and "nodefaults" not in asked()
    assert install(1) == 0  # Nothing has changed, so the tool is not run.
    with (checkout / "environment.yml").open("a") as file:
        file.write("  - jq  # One more.\r\n")
    assert install(1) == 1 and "jq" not in asked()
    assert install(0) == 0 and asked()[-1] == "jq"
