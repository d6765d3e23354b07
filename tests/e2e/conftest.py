import importlib
import sys
from contextlib import ExitStack

import pytest
from grpc_tools import protoc

from tests.e2e.harness import LOCKSTEP, ROOT, Server

pytest.register_assert_rewrite("tests.e2e.recorded_answers")  # So failures show their values.


@pytest.fixture(scope="session", autouse=True)
def no_gpus():
    """These tests start more ranks than a host may have GPUs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="session", autouse=True)
def no_launch_variables():
    """Those that a developer's shell or a CI runner may well have, for ends of its own."""
    with pytest.MonkeyPatch.context() as patch:
        for name in "PORT", "REVISION", "DTYPE", "API_KEY", "VLLM_API_KEY", "LOCKSTEP_API_KEY":
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def pb(tmp_path_factory):
    """The messages, generated from the published .proto as a user would."""
    out = tmp_path_factory.mktemp("stubs")
    proto = ROOT / "proto"
    arguments = [f"-I{proto}", f"--python_out={out}", f"--grpc_python_out={out}"]
    assert protoc.main(["protoc", *arguments, f"{proto}/lockstep/v1/generate.proto"]) == 0
    sys.path.insert(0, str(out))
    return importlib.import_module("lockstep.v1.generate_pb2")


def _launcher(tmp_path_factory):
    def serve(*arguments, program=(LOCKSTEP, "serve"), env=None, wait=True):
        stubs = importlib.import_module("lockstep.v1.generate_pb2_grpc")
        server = Server([*program, *arguments], tmp_path_factory.mktemp("server"), stubs, env)
        stops.callback(server.stop)
        return server.wait_until_ready() if wait else server

    with ExitStack() as stops:  # It goes on past one that fails.
        yield serve


@pytest.fixture
def serve(pb, tmp_path_factory):
    """serve(MODEL, *flags) starts a Server that lasts for the test."""
    yield from _launcher(tmp_path_factory)


@pytest.fixture(scope="module")
def serve_for_module(pb, tmp_path_factory):
    """The same, for fixtures that last for the module."""
    yield from _launcher(tmp_path_factory)
