"""Every format of weights and of the KV cache, in bf16 and with graphs, on recorded tokens."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from safetensors.torch import load_file

from gpu_check.host import QUANTIZED_MODELS, TINY_MODEL, Command, Host
from gpu_check.runner import Row, Verdict, failure, judge
from gpu_check.server import SMALL_BATCH, NoFp8, job_pool, serve

ON_LOAD = [f"--quantization={name}" for name in ("int8", "fp8", "int4", "nf4", "fp4")]
FP8_INPUTS = "--quantization=fp8_w8a8"
KV_TYPES = [f"--kv-cache-dtype={name}" for name in ("int8", "fp8")]
# Its order of columns spans the ranks, so they must gather each other's inputs.
ON_TWO_RANKS = "gptq_act_order_g64"

# One for each of the low-bit matmul's shapes, and one for the way through cuBLASLt.
PROMPT_LENGTHS = (5, 13, 30, 50, 78)
NUM_TOP = 20
MARGIN = 1.25

Place = tuple[int, int]  # A position, and a token that may follow it.
Scores = list[tuple[Place, float]]


class Recording:
    """The logprobs that transformers gave a model's tokens, in fp32 and in bf16."""

    def __init__(self, folder: Path) -> None:
        tensors = load_file(folder / "reference.safetensors")
        self.tokens: list[int] = tensors["token_ids"].tolist()
        self.exact, self._in_bfloat16 = (
            {
                (position, token): logprob
                for position, row in enumerate(tensors[name].double().log_softmax(-1).tolist())
                for token, logprob in enumerate(row)
            }
            for name in ("logits", "bfloat16_logits")
        )

    def their_error(self, scores: Scores) -> float:
        return _rms_error([(place, self._in_bfloat16[place]) for place, _ in scores], self.exact)


def _rms_error(scores: Scores, expected: Mapping[Place, float]) -> float:
    errors = [logprob - expected[place] for place, logprob in scores if place in expected]
    return math.hypot(*errors) / math.sqrt(len(errors))


def _score(
    host: Host, flags: Command, tokens: list[int], num_ranks: int = 1, device: str = "cuda"
) -> Scores:
    """A bias makes each prompt's first output the recorded token, so a decode step counts too."""
    scores: Scores = []
    flags = [*flags, *SMALL_BATCH, "--max-model-len=100", "--max-num-batched-tokens=80"]
    with serve(host, flags, num_ranks=num_ranks, device=device) as client:
        for length in PROMPT_LENGTHS:
            sampling = {"max_tokens": 2, "ignore_eos": True, "logit_bias": {tokens[length]: 100}}
            sampling |= {"temperature": 0, "logprobs": NUM_TOP, "prompt_logprobs": NUM_TOP}
            answer = client.call("Generate", prompt_token_ids=tokens[:length], sampling=sampling)
            if answer.token_ids[0] != tokens[length]:
                raise RuntimeError("the bias did not choose the recorded token")
            for position, place in enumerate([*answer.prompt_logprobs, *answer.logprobs]):
                scores += [((position, top.token_id), top.logprob) for top in place.top_logprobs]
    return scores


def _checkpoint(host: Host, folder: Path, num_ranks: int, check: str) -> Row:
    recording = Recording(folder)
    scores = _score(host, [folder], recording.tokens, num_ranks)
    ours, theirs = _rms_error(scores, recording.exact), recording.their_error(scores)
    return judge(check, ours <= theirs, f"RMS error {ours:.3f}, transformers' {theirs:.3f}")


def _against_cpu(host: Host, flag: str) -> Row:
    """The CPU in fp32 has the same weights, so what is left is the rounding of bf16.

    What that costs transformers is known only for the float model, hence a margin. A quantized
    cache adds its own error, since a key that bf16 has moved may get the next code.
    """
    recording = Recording(TINY_MODEL)
    flags: Command = [TINY_MODEL, flag]
    scores = _score(host, flags, recording.tokens)
    on_cpu = _score(
        host, [*flags, "--dtype=float32", "--threads=1"], recording.tokens, device="cpu"
    )
    ours, bound = _rms_error(scores, dict(on_cpu)), MARGIN * recording.their_error(scores)
    if flag in KV_TYPES:
        bound += _rms_error(on_cpu, recording.exact)
    if flag == FP8_INPUTS:  # They round as the weights do, and the CPU's do not.
        bound += MARGIN * _rms_error(on_cpu, recording.exact)
    return judge(flag, ours <= bound, f"RMS {ours:.3f} from the CPU's; the bound is {bound:.3f}")


def check(host: Host) -> Iterator[Row]:
    folders = sorted(QUANTIZED_MODELS.iterdir())
    checks: dict[str, Callable[[str], Row]] = {
        **{folder.name: partial(_checkpoint, host, folder, 1) for folder in folders},
        f"{ON_TWO_RANKS}, 2 ranks": partial(_checkpoint, host, QUANTIZED_MODELS / ON_TWO_RANKS, 2),
        **dict.fromkeys([*ON_LOAD, FP8_INPUTS, *KV_TYPES], partial(_against_cpu, host)),
    }
    with job_pool() as pool:
        for name, job in [(name, pool.submit(run, name)) for name, run in checks.items()]:
            try:
                yield job.result()
            except NoFp8 as reason:
                yield Row(name, Verdict.SKIPPED, str(reason))
            except Exception as error:
                yield failure(name, error)
