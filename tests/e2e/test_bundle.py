"""The bundle of scripts/gpu-check, as a host that has none of our dependencies would use it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e.harness import BUILD, ROOT, TIMEOUT, descendants, lockstep

pytestmark = pytest.mark.skipif(
    not (BUILD / "lib/liblockstep_cuda.so").exists()
    or "Open MPI 4" not in lockstep("--version").stdout,
    reason="built without CUDA or Open MPI 4",
)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("packed") / "bundle.tar.gz"
    environment = os.environ | {"LOCKSTEP_BUILD_DIR": str(BUILD), "PYTHON": sys.executable}
    command = [ROOT / "scripts/gpu-check", "--bundle", path]
    subprocess.run(command, env=environment, check=True, timeout=TIMEOUT)
    return path


@pytest.fixture(scope="module")
def bundle(archive, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)
    return folder / "lockstep-gpu-check"


def gpu_check(bundle, *variables):
    """Its command line, with none of this process's environment."""
    variables = ["PATH=/usr/bin:/bin", f"PYTHON={sys.executable}", *variables]
    return ["env", "--ignore-environment", *variables, bundle / "scripts/gpu-check"]


def test_is_under_the_limit(archive):
    assert archive.stat().st_size < 50 << 20


def test_two_ranks_serve_on_nothing_but_the_bundle_and_the_c_libraries(bundle, serve, pb):
    program = [*gpu_check(bundle), "--exec", "lockstep", "serve"]
    model = bundle / "tests/fixtures/models/llama3"
    server = serve(model, "-np", 2, "--device", "cpu", program=program)
    request = pb.GenerateRequest(prompt="Hello", sampling={"max_tokens": 4, "ignore_eos": True})
    assert len(server.stub.Generate(request).token_ids) == 4

    processes = [server.process.pid, *descendants(server.process.pid)]
    assert len(processes) == 4  # The launcher, mpirun and the ranks.
    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in processes)
    code = {Path(name) for name in re.findall(r" r-xp .*? (/.*)", maps)}
    borrowed = {path.name.partition(".so")[0] for path in code if bundle not in path.parents}
    glibc = {"ld-linux-x86-64", "libc", "libdl", "libm", "libpthread", "libresolv", "librt"}
    assert borrowed <= glibc | {"libgcc_s", "libstdc++"}


def test_says_that_there_is_no_gpu(bundle):
    command = gpu_check(bundle, "CUDA_VISIBLE_DEVICES=")
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("gpu-check: no GPU, so nothing was checked: ")
