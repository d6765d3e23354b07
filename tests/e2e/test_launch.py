"""Jobs start, run as real processes, and leave nothing behind however they end."""

import json
import os
import re
import resource
import shutil
import signal
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from tests.e2e.harness import (
    LOCKSTEP,
    MODELS,
    MPIRUN,
    TIMEOUT,
    WORKER,
    as_json,
    assert_refused,
    copy_config,
    copy_model,
    descendants,
    is_alive,
    lockstep,
    wait_until,
)

MODEL = MODELS / "smollm2"
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}


def run_json(model, *flags):
    request = ("--prompt", "Hello", "--max-tokens", 12, "--temperature", 0, "--ignore-eos")
    return as_json("run", model, "--dtype", "float32", *request, *flags)


@pytest.fixture(scope="module")
def on_one_rank():
    return run_json(MODEL)


@pytest.fixture
def slow_model(tmp_path):
    """Has room for a stream that lasts for minutes. It needs --load-format dummy."""
    folder = copy_model(MODEL, tmp_path / "slow", max_position_embeddings=200_000)
    for weights in folder.glob("*.safetensors"):
        weights.unlink()
    return folder


def open_stream(server, pb, **sampling):
    request = pb.GenerateRequest(prompt="Hi", sampling={"ignore_eos": True, **sampling})
    stream = server.stub.GenerateStream(request, timeout=TIMEOUT)
    next(stream)
    return stream


def assert_unavailable(stream):
    with pytest.raises(grpc.RpcError) as error:
        list(stream)
    assert error.value.code() == grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize("flag", ["-np 2", "-tp 3", "--num-shard 4", "--tensor-parallel-size 5"])
def test_any_number_of_ranks_gives_the_answer_of_one(on_one_rank, flag):
    answer = run_json(MODEL, *flag.split())
    assert answer == on_one_rank | {"logprobs": pytest.approx(on_one_rank["logprobs"], abs=2e-4)}


def cores(pid=0):
    lists = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({Path(lists.format(cpu)).read_text() for cpu in os.sched_getaffinity(pid)})


@pytest.mark.parametrize("program", [(WORKER,), (*MPIRUN, "-np", 2, WORKER)], ids=["alone", "mpi"])
def test_workers_serve_without_the_launcher(serve, pb, on_one_rank, program):
    server = serve(MODEL, "--dtype", "float32", program=program)
    request = pb.GenerateRequest(messages=[{"role": "user", "content": "Hello"}], sampling=GREEDY)
    assert server.stub.Generate(request).token_ids == on_one_rank["token_ids"]
    # mpirun has bound the ranks, as it does unless it is told not to.
    pinned = [cores(rank["pid"]) == 1 < cores() for rank in server.endpoint["ranks"]]
    warning = r"pinned to one core.*; give mpirun --bind-to none"
    assert len(re.findall(warning, server.log)) == any(pinned)


def test_a_request_is_the_same_alone_among_31_others_and_after_preemption(serve, pb):
    server = serve(MODEL, "-np", 2, "--max-model-len", 256, "--kv-cache-memory-bytes", "1MiB")

    def generate(seed):
        sampling = {"max_tokens": 150, "seed": seed, "ignore_eos": True, "logprobs": 0}
        request = pb.GenerateRequest(prompt="Once upon a time " * (1 + seed % 4), sampling=sampling)
        return list(server.stub.Generate(request, timeout=TIMEOUT).logprobs)

    alone = [generate(seed) for seed in range(32)]
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(generate, range(32))) == alone
    status = server.stub.GetStatus(pb.GetStatusRequest())
    assert status.num_preemptions > 0
    assert status.num_kv_pages_used == 0


def test_each_rank_has_its_own_device_and_is_listed(serve):
    server = serve(MODEL, "-np", 2, env={"CUDA_VISIBLE_DEVICES": "GPU-aa,GPU-bb"})
    assert re.findall(r"rank (\d) .*CUDA_VISIBLE_DEVICES=(\S*)\)", server.log) == [
        ("0", "GPU-aa"),
        ("1", "GPU-bb"),
    ]
    assert stat.S_IMODE(server.endpoint_file.stat().st_mode) == 0o600
    assert [rank["rank"] for rank in server.endpoint["ranks"]] == [0, 1]
    assert {rank["pid"] for rank in server.endpoint["ranks"]} < set(descendants(server.process.pid))


@pytest.mark.parametrize(
    ("victim", "how", "exit_code"),
    [
        ("launcher", signal.SIGINT, 0),
        ("launcher", signal.SIGKILL, -signal.SIGKILL),
        ("mpirun", signal.SIGKILL, 1),
        ("rank 0", signal.SIGKILL, 1),
        ("rank 1", signal.SIGKILL, 1),
    ],
)
def test_nothing_is_left_behind(serve, pb, slow_model, victim, how, exit_code):
    server = serve(slow_model, "-np", 2, "--load-format", "dummy")
    stream = open_stream(server, pb)
    job = descendants(server.process.pid)
    pids = {f"rank {rank['rank']}": rank["pid"] for rank in server.endpoint["ranks"]}
    os.kill((pids | {"launcher": server.process.pid, "mpirun": job[0]})[victim], how)

    assert_unavailable(stream)
    assert server.process.wait(TIMEOUT) == exit_code
    if exit_code < 0:
        wait_until(lambda: not any(map(is_alive, job)), "the orphans to exit")
    else:
        assert not any(map(is_alive, job))
        assert not server.endpoint_file.exists()
    if victim in pids:
        assert victim in server.log.partition("ready:")[2]


@pytest.mark.parametrize(
    ("victim", "how", "exit_code"),
    [
        ("launcher", signal.SIGINT, 0),
        ("launcher", signal.SIGKILL, -signal.SIGKILL),
        ("rank", signal.SIGKILL, 1),
        ("rank", signal.SIGTERM, 1),
    ],
)
def test_an_only_rank_needs_no_mpirun_and_leaves_nothing(
    serve, pb, slow_model, victim, how, exit_code
):
    # The launcher may itself be a task of some job, which the rank must not join.
    task = {"PMIX_RANK": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "1", "SLURM_STEP_NUM_TASKS": "2"}
    server = serve(slow_model, "--load-format", "dummy", env={"PATH": str(slow_model), **task})
    stream = open_stream(server, pb)
    (rank,) = descendants(server.process.pid)
    os.kill(rank if victim == "rank" else server.process.pid, how)

    assert_unavailable(stream)
    assert server.process.wait(TIMEOUT) == exit_code
    wait_until(lambda: not is_alive(rank), "the rank to exit")
    if exit_code >= 0:  # An orphan may be killed first, on a busy machine.
        assert not server.endpoint_file.exists()
    if victim == "rank":
        assert re.search(rf"while serving: rank 0 on \S+ was killed by signal {how}\n", server.log)


def test_an_only_rank_that_is_stuck_does_not_outlive_the_launcher(serve, tmp_path):
    folder = shutil.copytree(MODEL, tmp_path / "model")
    (folder / "generation_config.json").unlink(missing_ok=True)
    os.mkfifo(folder / "generation_config.json")
    server = serve(folder, wait=False)
    with open(folder / "generation_config.json", "w"):  # The rank now waits for its text.
        (rank,) = descendants(server.process.pid)
        os.kill(rank, signal.SIGSTOP)
        server.process.kill()
        wait_until(lambda: not is_alive(rank), "the rank to exit")


def test_ctrl_c_ends_a_job_that_is_frozen(serve):
    server = serve(MODEL, "-np", 2)
    job = descendants(server.process.pid)
    os.kill(server.endpoint["ranks"][1]["pid"], signal.SIGSTOP)
    server.stop()
    assert not any(map(is_alive, job))


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_ctrl_c_during_start_up(serve, num_ranks):
    server = serve(MODEL, "-np", num_ranks, wait=False)
    job = wait_until(lambda: descendants(server.process.pid), "a child")
    assert server.stop() == 0
    assert not any(map(is_alive, job))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_interrupts_run(slow_model, how):
    command = [LOCKSTEP, "run", slow_model, "-np", "2", "--load-format", "dummy", "--ignore-eos"]
    with subprocess.Popen(
        [*command, "--prompt", "Hi"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.read(1)
        job = descendants(process.pid)
        worker = Path(f"/proc/{job[-1]}/cmdline").read_bytes()
        assert b"--shutdown-timeout=0\0" in worker
        process.send_signal(how)
        assert process.communicate(timeout=TIMEOUT)[1].endswith(b"lockstep: interrupted\n")
    assert process.returncode == 1
    assert not any(map(is_alive, job))


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_sigterm_lets_streams_finish(serve, pb, slow_model, num_ranks):
    flags = ("-np", num_ranks, "--load-format", "dummy", "--shutdown-timeout", 10 * TIMEOUT)
    server = serve(slow_model, *flags)
    endless = open_stream(server, pb)
    short = open_stream(server, pb, max_tokens=300)
    server.process.terminate()
    assert list(short)[-1].usage.completion_tokens == 300
    assert server.process.poll() is None
    endless.cancel()
    assert server.process.wait(TIMEOUT) == 0


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_the_shutdown_timeout_ends_what_is_left(serve, pb, slow_model, num_ranks):
    server = serve(slow_model, "-np", num_ranks, "--load-format", "dummy", "--shutdown-timeout", 1)
    endless = open_stream(server, pb)
    server.process.terminate()
    assert_unavailable(endless)
    assert server.process.wait(TIMEOUT) == 0


@pytest.mark.parametrize(
    "script",
    ['exec "$@" 2> >(cat >&2)', "trap '' CHLD; exec \"$@\"", 'exec "$@" <&- 2>&-'],
    ids=["a child of the shell's", "SIGCHLD ignored", "closed streams"],
)
def test_run_ends_whatever_it_inherits(script):
    command = [LOCKSTEP, "run", MODEL, "-np", "2", "--prompt", "Hi", "--max-tokens", "1", "--json"]
    output = subprocess.check_output(["bash", "-c", script, "-", *command], timeout=TIMEOUT)
    assert len(json.loads(output)["token_ids"]) == 1


def test_a_job_needs_no_room_on_disk():
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    result = lockstep(
        "run",
        MODEL,
        "--launcher=mpirun",
        "--prompt",
        "Hi",
        "--max-tokens",
        1,
        preexec_fn=limit_files,
    )
    assert result.returncode == 0, result.stderr


def test_the_ranks_listen_only_on_their_two_ports(serve):
    server = serve(MODEL, "-np", 2)
    folders = [Path(f"/proc/{rank['pid']}/fd") for rank in server.endpoint["ranks"]]
    sockets = {str(fd.readlink()) for folder in folders for fd in folder.iterdir()}
    ports = set()
    for table in Path("/proc/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, address, _, state, *_, inode = line.split()[:10]
            if state == "0A" and f"socket:[{inode}]" in sockets:  # 0A is LISTEN.
                ports.add(int(address.partition(":")[2], 16))
    assert ports == {int(server.endpoint[name].partition(":")[2]) for name in ("grpc", "http")}


def test_odd_paths_and_prompts_stay_text(tmp_path, on_one_rank):
    folder = shutil.copytree(MODEL, tmp_path / os.fsdecode(b"a b: $(c) 'd' caf\xe9"))
    assert run_json(folder, "-np", 1) == on_one_rank
    answer = as_json("run", MODEL, "--raw", "--prompt", "-np", "--max-tokens", 0)
    assert len(answer["prompt_token_ids"]) <= len("-np") + 1


def truncate(path):
    os.truncate(path, path.stat().st_size - 100)


DAMAGE = {
    "falcon": lambda f: copy_config(
        MODEL, f, model_type="falcon", architectures=["FalconForCausalLM"]
    ),
    "is missing": lambda f: copy_config(MODEL, f, num_hidden_layers=9),
    "gate_proj": lambda f: copy_config(MODEL, f, intermediate_size=64),
    "truncated": lambda f: truncate(f / "model.safetensors"),
    "tokenizer.json": lambda f: (f / "tokenizer.json").unlink(),
    "config.json": lambda f: truncate(f / "config.json"),
}


@pytest.mark.parametrize("text", DAMAGE)
def test_a_damaged_model_gets_one_line(tmp_path, text):
    folder = shutil.copytree(MODEL, tmp_path / "model")
    DAMAGE[text](folder)
    assert_refused(lockstep("serve", folder, "-np", 2, "--grpc-port", 0), 2, text)


@pytest.mark.parametrize(
    ("flags", "exit_code", "text"),
    [
        ("-np 10", 2, "9 attention heads"),
        ("-np 0", 2, "--tensor-parallel-size"),
        ("--dtype int3", 2, "float32"),
        ("--no-such-flag", 2, "--no-such-flag"),
        ("--max-model-len 1M", 2, "longer than the model's context"),
        ("--kv-cache-memory-bytes lots", 2, "512MiB"),
        ("--max-model-len 2k --kv-cache-memory-bytes 64KiB", 3, "2000 tokens"),
        ("--gpu-memory-utilization 0", 2, "above 0 and at most 1"),
        ("--gpu-memory-utilization nan", 2, "above 0 and at most 1"),
        ("--gpu-memory-utilization 90", 2, "above 0 and at most 1"),
        ("--kv-idle-seconds -1", 2, "--kv-idle-seconds"),
        ("--swap-space lots", 2, "a number of GiB"),
        ("--swap-space 1000000", 3, "--swap-space does not fit"),
        ("--memory-limit 1MiB", 3, "use --memory-limit"),
        ("--memory-limit 1GiB --gpu-memory-utilization 0.5", 2, "both set the budget"),
        ("--endpoint-file /no/such/folder/file", 2, "/no/such/folder/file"),
    ],
)
def test_bad_flags_get_one_line(flags, exit_code, text):
    assert_refused(lockstep("serve", MODEL, "--grpc-port", 0, *flags.split()), exit_code, text)


def test_an_endpoint_file_replaces_nothing_but_a_file(tmp_path):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    result = lockstep("serve", MODEL, "--grpc-port", 0, "--endpoint-file", fifo)
    assert_refused(result, 2, "not a regular file")
    assert fifo.is_fifo()


def test_an_empty_value_does_not_swallow_the_next_flag():
    assert_refused(lockstep("run", MODEL, "--prompt=", "--raw"), 2, "empty")


def test_a_port_in_use_gets_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_refused(lockstep("serve", MODEL, "-np", 2, "--grpc-port", port), 1, str(port))


def test_an_unreachable_hub_gets_one_line(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{closed.getsockname()[1]}"
        result = lockstep("serve", "a/b", env={"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path)})
    assert_refused(result, 1, hub)


@pytest.mark.parametrize("flag", ["-np=2", "--launcher=mpirun", "--launcher-args=-q"])
def test_a_missing_mpirun_gets_one_line(tmp_path, flag):
    env = {"PATH": str(tmp_path), "LOCKSTEP_MPIRUN": "mpirun"}
    result = lockstep("serve", MODEL, *flag.split("="), "--grpc-port", 0, env=env)
    assert_refused(result, 1, "install Open MPI")
