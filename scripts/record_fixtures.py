#!/usr/bin/env python3
"""Writes the tiny models in tests/fixtures/models, and what transformers makes of them.

Each folder can be served as it is. Its reference.safetensors holds:

  token_ids        I32  [T]     a prompt
  logits           F32  [T, V]  from the saved weights, in fp32 with eager attention
  bfloat16_logits  BF16 [T, V]  from transformers' own run in bf16

Needs torch and transformers 5.
"""

import argparse
import json
import math
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from checkout import FIXTURES
from safetensors.torch import save_file
from tiny_models import BOS, END, EOS, MODELS, PAD, SPECIAL_TOKENS, Config, TinyModel
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

AUTO_MODEL: Any = transformers.AutoModelForCausalLM

NUM_TOKENS = 100
MIN_EFFECT = 0.1  # Every mistake that `mistakes` lists must move some logit this far.

MERGES = (
    "Ġ t,h e,Ġ a,i n,e r,o n,r e,a t,e n,o r,e s,Ġt he,Ġ w,Ġ s,i s,Ġ o,n d,Ġa nd,in g,i t,l l,"
    "o u,Ġo f,Ġt o,H e,He ll,Hell o,l d,Ġw or,Ġwor ld,Ġ Ġ,Ċ Ċ"
)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn|>{{ message['role'] }}\n{{ message['content'] | trim }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
POSITION_TABLES = ("embed_positions", "wpe")
# What comes just before the head.
LAST_WEIGHTS = (
    ".norm.weight",
    "ln_f.weight",
    "decoder.final_layer_norm.weight",
    "project_out.weight",
)


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def byte_pairs(special_tokens: list[str]) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """A vocabulary and its merges."""
    merges = [(left, right) for left, right in map(str.split, MERGES.split(","))]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = special_tokens + alphabet + [left + right for left, right in merges]
    return {token: i for i, token in enumerate(tokens)}, merges


def write_text_files(folder: Path) -> None:
    tokenizer = Tokenizer(models.BPE(*byte_pairs(SPECIAL_TOKENS)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|bos|> $A", special_tokens=[("<|bos|>", BOS)]
    )
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "pad_token": SPECIAL_TOKENS[PAD],
            "bos_token": SPECIAL_TOKENS[BOS],
            "eos_token": SPECIAL_TOKENS[EOS],
            "chat_template": CHAT_TEMPLATE,
        },
    )
    write_json(folder / "generation_config.json", {"bos_token_id": BOS, "eos_token_id": [EOS, END]})


def randomize(model: Any) -> None:
    """Scores get a deviation near 2 and logits near 3, and no norm or bias is neutral."""
    config = model.config.get_text_config()
    is_gemma = config.model_type == "gemma3_text"
    # A small embedding, made up for by the last norm, keeps a tied model from echoing its input.
    embedding_deviation = 0.4 / (math.sqrt(config.hidden_size) if is_gemma else 1)
    final_gain = 3 / (embedding_deviation * math.sqrt(model.lm_head.in_features))
    for name, parameter in model.named_parameters():
        *_, module, kind = name.split(".")
        noise = torch.randn(parameter.shape)
        gain = 1.4 if module in ("q_proj", "k_proj", "q_norm", "k_norm", "c_attn") else 1.0
        if name.endswith(LAST_WEIGHTS):
            gain = final_gain
        if kind == "bias":
            value = 0.5 * noise
        elif module in ("embed_tokens", "wte", "lm_head", *POSITION_TABLES):
            value = embedding_deviation * noise
        elif parameter.dim() == 1:
            multiplier = gain * (1 + 0.25 * noise)
            value = multiplier - 1 if is_gemma else multiplier
        else:
            is_conv1d = module.startswith("c_")
            value = gain * noise / math.sqrt(parameter.shape[0 if is_conv1d else -1])
        parameter.copy_(value)


def load_config(folder: Path) -> Any:
    return transformers.AutoConfig.from_pretrained(folder)


def load(folder: Path, config: Any = None, dtype: torch.dtype = torch.float32) -> Any:
    return AUTO_MODEL.from_pretrained(
        folder, config=config, dtype=dtype, attn_implementation="eager"
    )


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


def save_model(folder: Path, tiny: TinyModel) -> None:
    write_json(folder / "config.json", tiny.config)
    model = AUTO_MODEL.from_config(load_config(folder))
    randomize(model)
    model.to(tiny.dtype).save_pretrained(folder, max_shard_size=tiny.max_shard_size)
    if tiny.old_spelling:
        dtype = str(tiny.dtype).removeprefix("torch.")
        header = {"architectures": [type(model).__name__], "torch_dtype": dtype}
        write_json(folder / "config.json", header | tiny.config)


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


def set_up(num_threads: int) -> None:
    logging: Any = transformers.logging
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_num_threads(num_threads)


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
