"""Every family's logprobs against those of transformers, which runs on the CPU."""

import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import random_models
import torch
from tiny_models import MODELS, SPECIAL_TOKENS, TinyModel, opt_sizes, sizes

from gpu_check.host import Command, Host
from gpu_check.runner import Row, failure, judge
from gpu_check.server import SMALL_JOB, job_pool, serve

FLOAT32_TOLERANCE = 2e-4
NUM_TOP = 20
PLAIN_TOKENS = range(len(SPECIAL_TOKENS), 293)  # Every model has these.

# The tiny models are too narrow for a warp to take a second turn, or for cuBLASLt to pick the
# kernels that real ones get.
WIDE_MODELS = {
    "wide": TinyModel(
        MODELS["llama3"].config
        | sizes(layers=2, hidden=1280, heads=8, kv=2, d=128, ffn=2816, vocab=8191)
    ),
    "wide_opt": TinyModel(
        MODELS["opt_post_norm"].config
        | opt_sizes(layers=2, hidden=1280, heads=20, ffn=2816, vocab=8191)
        | {"word_embed_proj_dim": 512, "activation_function": "relu"}
    ),
}


@dataclass(frozen=True)
class Mode:
    float32: bool
    eager: bool

    def __str__(self) -> str:
        return f"{'fp32' if self.float32 else 'bf16'} {'eager' if self.eager else 'graphs'}"

    def flags(self) -> list[str]:
        return ["--dtype=float32"] * self.float32 + ["--enforce-eager"] * self.eager


@dataclass(frozen=True)
class Outcome:
    passed: bool
    detail: str


class Model:
    """Saves random weights in `folder`. For one thread only, as transformers' loading is."""

    def __init__(self, name: str) -> None:
        self.folder = Path(name).resolve()
        self.folder.mkdir()
        torch.manual_seed(zlib.crc32(b"gpu " + name.encode()))
        random_models.save_model(self.folder, _with_room((MODELS | WIDE_MODELS)[name]))
        random_models.write_text_files(self.folder)
        self._float32 = random_models.load(self.folder)
        self._bfloat16 = random_models.load(self.folder, dtype=torch.bfloat16)

    def compare(self, answers: list[Any], mode: Mode) -> Outcome:
        exact = _logprobs_of(self._float32, answers)
        reported = [t.logprob for a in answers for place in _places(a) for t in _tokens(place)]
        error = torch.tensor(reported, dtype=torch.float64) - exact
        if mode.float32:
            largest = float(error.abs().max())
            return Outcome(largest <= FLOAT32_TOLERANCE, f"largest error {largest:.1e}")
        errors = (error, _logprobs_of(self._bfloat16, answers) - exact)
        ours, theirs = (float(e.square().mean().sqrt()) for e in errors)
        return Outcome(ours <= theirs, f"RMS error {ours:.3f}, transformers' {theirs:.3f}")


def _with_room(tiny: TinyModel) -> TinyModel:
    """A fixture's table of positions is too short for these requests."""
    key = {"gpt2": "n_positions", "opt": "max_position_embeddings"}.get(tiny.config["model_type"])
    return replace(tiny, config=tiny.config | {key: 2048}) if key else tiny


def _places(answer: Any) -> list[Any]:
    return [*answer.prompt_logprobs, *answer.logprobs]


def _tokens(place: Any) -> list[Any]:
    return [place, *place.top_logprobs]


def _logprobs_of(model: Any, answers: list[Any]) -> torch.Tensor:
    """What `model` gives each token whose logprob the answers report, in their order."""
    parts = []
    for answer in answers:
        sequence = torch.tensor([*answer.prompt_token_ids, *answer.token_ids])
        logits = model(sequence[None, :-1], use_cache=False).logits[0]
        ids = torch.tensor([[t.token_id for t in _tokens(place)] for place in _places(answer)])
        if ids.shape != (len(logits), 1 + NUM_TOP) or not ids[:, 0].equal(sequence[1:]):
            raise RuntimeError("the logprobs are not those of the prompt and the output")
        parts.append(logits.double().log_softmax(-1).gather(-1, ids).flatten())
    return torch.cat(parts)


def _ask(host: Host, model: Model, flags: Command, num_ranks: int = 1) -> list[Any]:
    """One long request alone; then a batch, which passes through every size as it drains."""
    draw = random.Random(0)
    alone, batch, chunk = ((50, 4), 3, 32) if host.emulated else ((450, 40), 20, 256)
    flags = [model.folder, *SMALL_JOB, f"--max-num-batched-tokens={chunk}", *flags]
    with serve(host, flags, num_ranks=num_ranks) as client:

        def start(prompt_tokens: int, output_tokens: int) -> Any:
            sampling = {"max_tokens": output_tokens, "ignore_eos": True, "seed": prompt_tokens}
            sampling |= {"logprobs": NUM_TOP, "prompt_logprobs": NUM_TOP}
            prompt = draw.choices(PLAIN_TOKENS, k=prompt_tokens)
            return client.start("Generate", prompt_token_ids=prompt, sampling=sampling)

        first = start(*alone).result()
        # The longest answers are asked for first, so that all are in the batch at once.
        calls = [start(1 + 4 * i, 3 * (batch - i) + batch // 2) for i in range(batch)]
        return [first, *(call.result() for call in calls)]


def on_one_rank(host: Host) -> Iterator[Row]:
    random_models.set_up(num_threads=1 if host.emulated else 4)
    modes = [Mode(float32, eager) for float32 in (True, False) for eager in (False, True)]
    names = [*MODELS, *([] if host.emulated else WIDE_MODELS)]
    with job_pool() as pool:
        jobs = [
            (name, model, mode, pool.submit(_ask, host, model, [*mode.flags()]))
            for name, model in ((name, Model(name)) for name in names)
            for mode in modes
        ]
        for name, model, mode, job in jobs:
            try:
                outcome = model.compare(job.result(), mode)
                yield judge(f"{name} {mode}", outcome.passed, outcome.detail)
            except Exception as error:
                yield failure(f"{name} {mode}", error)


def on_two_ranks(host: Host) -> Iterator[Row]:
    random_models.set_up(num_threads=1)
    # Heads that divide evenly, heads that do not, one KV head for both ranks, and a projected
    # embedding with biases to be added once.
    for name, mode in (
        ("llama3", Mode(float32=True, eager=True)),
        ("qwen2", Mode(float32=True, eager=False)),
        ("gemma3_text", Mode(float32=False, eager=False)),
        ("opt_post_norm", Mode(float32=True, eager=False)),
    ):
        try:
            model = Model(name)
            outcome = model.compare(_ask(host, model, [*mode.flags()], num_ranks=2), mode)
            where = "both on one GPU" if host.shares_one_gpu(2) else "on two GPUs"
            yield judge(f"{name} {mode}", outcome.passed, f"{outcome.detail}; {where}")
        except Exception as error:
            yield failure(f"{name} {mode}", error)
