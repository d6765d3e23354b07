"""What 4-bit weights save a large model, in the driver's count of memory and in time."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from gpu_check.host import Command, Host
from gpu_check.memory import DRIFT_BYTES, charged_to, size_text
from gpu_check.runner import Row, Verdict, judge
from gpu_check.server import serve
from gpu_check.serving import has_speed_targets, model_to_time, time_streams

TARGET_SPEEDUP = 2
TARGET_TOKENS_PER_SECOND = 380


@dataclass(frozen=True)
class Reading:
    ledger_bytes: int  # At ready, without the overhead.
    charged_bytes: int | None
    tokens_per_second: float


def _read(host: Host, flags: Command) -> Reading:
    with serve(host, [*model_to_time(host), *flags]) as client:
        rank = client.call("GetStatus").ranks[0]
        return Reading(
            rank.planned.weights_bytes + rank.planned.workspace_bytes + rank.kv_committed_bytes,
            charged_to(host, rank.pid),
            time_streams(host, client, streams=1)["decode_tokens_per_second"]["median"],
        )


def _saving(floats: Reading, int4: Reading) -> Row:
    """Either reading may drift, and the two jobs load different kernels."""
    if floats.charged_bytes is None or int4.charged_bytes is None:
        return Row("int4 memory", Verdict.SKIPPED, "the driver does not show this process")
    fall = floats.charged_bytes - int4.charged_bytes
    expected = floats.ledger_bytes - int4.ledger_bytes
    detail = f"the driver's count falls by {size_text(fall)}, the ledger by {size_text(expected)}"
    return judge("int4 memory", expected > 0 and abs(fall - expected) <= 2 * DRIFT_BYTES, detail)


def _speed(host: Host, floats: Reading, int4: Reading) -> Row:
    if host.emulated:
        return judge("int4 decode", True, "one stream of each at toy size")
    speedup = int4.tokens_per_second / floats.tokens_per_second
    detail = f"{int4.tokens_per_second:.1f} tokens/s, {speedup:.2f} times bf16's"
    if not has_speed_targets(host):
        return judge("int4 decode", True, detail)
    detail += f"; the target is {TARGET_TOKENS_PER_SECOND}, and {TARGET_SPEEDUP} times"
    met = int4.tokens_per_second >= TARGET_TOKENS_PER_SECOND and speedup >= TARGET_SPEEDUP
    return judge("int4 decode", met, detail)


def against_bfloat16(host: Host) -> Iterator[Row]:
    if host.emulated:
        os.environ["LOCKSTEP_EMULATED_CARDS"] = os.getcwd()
    floats, int4 = _read(host, []), _read(host, ["--quantization=int4"])
    yield _saving(floats, int4)
    yield _speed(host, floats, int4)
