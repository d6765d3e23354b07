#!/usr/bin/env python3
"""Writes the tiny models in tests/fixtures/models, and what transformers makes of them.

Each folder can be served as it is. Its reference.safetensors holds:

  token_ids        I32  [T]     a prompt
  logits           F32  [T, V]  from the saved weights, in fp32 with eager attention
  bfloat16_logits  BF16 [T, V]  from transformers' own run in bf16

Needs torch and transformers 5.
"""

import argparse
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from checkout import FIXTURES
from random_models import POSITION_TABLES, load, load_config, save_model, set_up, write_text_files
from safetensors.torch import save_file
from tiny_models import BOS, MODELS, SPECIAL_TOKENS, Config

NUM_TOKENS = 100
MIN_EFFECT = 0.1  # Every mistake that `mistakes` lists must move some logit this far.


def rope_objects(config: Any) -> dict[str, Config]:
    rope = getattr(config.get_text_config(), "rope_parameters", None)
    if rope is None:
        return {}
    return dict(rope) if "full_attention" in rope else {"all layers": rope}


def mistakes(folder: Path) -> Iterator[tuple[str, Any]]:
    """The saved model, each time with one thing wrong that a decoder could get wrong."""
    for kind, rope in rope_objects(load_config(folder)).items():
        config = load_config(folder)
        rope_objects(config)[kind]["rope_theta"] *= 2
        yield f"RoPE base of {kind}", load(folder, config)
        if rope["rope_type"] != "default":
            config = load_config(folder)
            rope_objects(config)[kind]["rope_type"] = "default"
            yield f"RoPE scaling of {kind}", load(folder, config)
    config = load_config(folder)
    if getattr(config.get_text_config(), "sliding_window", None):
        config.get_text_config().sliding_window += 1
        yield "window", load(folder, config)
    model = load(folder)
    for name, parameter in model.get_decoder().named_parameters():
        *_, module, kind = name.split(".")
        saved = parameter.clone()
        if module in POSITION_TABLES:
            parameter.copy_(saved.roll(1, 0))
        # Unless it is turned, a key's bias moves all of a query's scores alike.
        elif kind == "bias" and (module != "k_proj" or rope_objects(config)):
            parameter.zero_()
        else:
            continue
        yield name, model
        parameter.copy_(saved)


def record_model(name: str) -> None:
    folder = FIXTURES / "models" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    torch.manual_seed(zlib.crc32(name.encode()))
    save_model(folder, MODELS[name])
    write_text_files(folder)

    vocab_size = load_config(folder).get_text_config().vocab_size
    token_ids = torch.randint(len(SPECIAL_TOKENS), vocab_size, (NUM_TOKENS,))
    token_ids[:3] = torch.tensor([BOS, vocab_size - 1, 0])

    def run(model: Any) -> torch.Tensor:
        logits: torch.Tensor = model(token_ids[None], use_cache=False).logits[0]
        return logits.float()

    logits = run(load(folder))
    bfloat16_logits = run(load(folder, dtype=torch.bfloat16))
    bfloat16_error = (bfloat16_logits - logits).abs().max()
    reference = {
        "token_ids": token_ids.int(),
        "logits": logits,
        "bfloat16_logits": bfloat16_logits.bfloat16(),
    }
    versions = f"transformers {transformers.__version__}, torch {torch.__version__}"
    save_file(reference, folder / "reference.safetensors", metadata={"recorded_with": versions})

    effect, mistake = min(
        (float((run(model) - logits).abs().max()), mistake) for mistake, model in mistakes(folder)
    )
    print(
        f"{name}: logits deviate by {logits.std():.2f}, bf16 moves one by {bfloat16_error:.2f}, "
        f"the mildest mistake ({mistake}) by {effect:.2f}"
    )
    if effect < MIN_EFFECT:
        raise SystemExit(f"{name} is too forgiving: that must be at least {MIN_EFFECT}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=MODELS, help="record just this")
    only = parser.parse_args().only
    set_up(num_threads=1)
    for name in MODELS:
        if only in (None, name):
            record_model(name)


if __name__ == "__main__":
    main()
