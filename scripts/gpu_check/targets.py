"""The speed targets of models and loads that take long to time. Weights are random."""

from collections.abc import Iterator
from typing import Any

from checkout import LOCKSTEP

from gpu_check.host import HUGE_MODEL, LARGE_MODEL, TINY_MODEL, Command, Host
from gpu_check.runner import Row, Verdict, judge
from gpu_check.server import SMALL_JOB, NoFp8, serve
from gpu_check.serving import TOY_LOAD, has_speed_targets, run_bench

DOES_NOT_FIT = 3  # The exit code.

# Tokens a second.
GEMMA_ON_H100 = 48
GEMMA_ON_TWO_A100S = 45
SATURATED_FP8_ON_H100 = 12_000


def _bench(host: Host, model: Command, load: Command, flags: Command, num_ranks: int = 1) -> Any:
    if host.emulated:
        model, load = [TINY_MODEL, *SMALL_JOB], TOY_LOAD
    with serve(host, [*model, *flags, "--load-format=dummy"], num_ranks=num_ranks) as client:
        return run_bench(host, client, load)


def _judge(host: Host, check: str, rate: float, target: int, applies: bool) -> Row:
    if host.emulated:
        return judge(check, True, "at toy size")
    detail = f"{rate:.1f} tokens/s" + (f"; the target is {target}" if applies else "")
    return judge(check, rate >= target or not applies, detail)


def _gemma(host: Host, num_ranks: int, output_tokens: int, target: int, applies: bool) -> Row:
    check = f"Gemma-3-27B, {output_tokens:,} tokens"
    model: Command = [HUGE_MODEL, "--max-model-len=4K"]
    if not host.emulated and not _fits(host, model, num_ranks):
        return Row(check, Verdict.SKIPPED, "it does not fit")
    load: Command = ["--requests=1", f"--output-tokens={output_tokens}"]
    rate = _bench(host, model, load, [], num_ranks)["decode_tokens_per_second"]["median"]
    return _judge(host, check, rate, target, applies)


def _fits(host: Host, model: Command, num_ranks: int) -> bool:
    code, _ = host.run(
        [LOCKSTEP, "plan", *model, "--device=cuda", f"--tensor-parallel-size={num_ranks}"]
    )
    return code != DOES_NOT_FIT


def on_two_gpus(host: Host) -> Iterator[Row]:
    if len(host.gpus) < 2:
        yield Row("Gemma-3-27B", Verdict.SKIPPED, "there is one GPU")
        return
    applies = all("A100" in gpu and "40GB" in gpu for gpu in host.gpus[:2])
    yield _gemma(host, 2, 1500, GEMMA_ON_TWO_A100S, applies)


def on_one_gpu(host: Host) -> Iterator[Row]:
    applies = has_speed_targets(host)
    yield _gemma(host, 1, 256, GEMMA_ON_H100, applies)

    check = "Llama-3.1-8B, FP8, saturated"
    model: Command = [LARGE_MODEL, "--max-model-len=2K", "--max-num-batched-tokens=8K"]
    load: Command = ["--concurrency=256", "--requests=512"]
    load += ["--prompt-tokens=1000", "--output-tokens=1000"]
    flags: Command = ["--quantization=fp8_w8a8", "--head-quantization=fp8", "--kv-cache-dtype=fp8"]
    try:
        rate = _bench(host, model, load, flags)["output_tokens_per_second"]
        yield _judge(host, check, rate, SATURATED_FP8_ON_H100, applies)
    except NoFp8 as reason:
        yield Row(check, Verdict.SKIPPED, str(reason))
