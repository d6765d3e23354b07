#!/usr/bin/env python3
"""Writes the tiny models in tests/fixtures/models, and what transformers makes of them.

Each folder can be served as it is. Its reference.safetensors holds:

  token_ids        I32  [T]     a prompt
  logits           F32  [T, V]  from the saved weights, in fp32 with eager attention
  bfloat16_logits  BF16 [T, V]  from transformers' own run in bf16

Also writes tests/fixtures/configs/resolved.jsonl: how transformers reads each config.json beside
it and each entry of variants.json.

Needs torch and transformers 5.
"""

import argparse
import json
import math
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

Config = dict[str, Any]
AUTO_MODEL: Any = transformers.AutoModelForCausalLM

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
NUM_TOKENS = 100
MIN_EFFECT = 0.1  # Every mistake that `mistakes` lists must move some logit this far.

SPECIAL_TOKENS = ["<|pad|>", "<|bos|>", "<|eos|>", "<|turn|>", "<|end|>"]
PAD, BOS, EOS, TURN, END = range(len(SPECIAL_TOKENS))
MERGES = (
    "Ġ t,h e,Ġ a,i n,e r,o n,r e,a t,e n,o r,e s,Ġt he,Ġ w,Ġ s,i s,Ġ o,n d,Ġa nd,in g,i t,l l,"
    "o u,Ġo f,Ġt o,H e,He ll,Hell o,l d,Ġw or,Ġwor ld,Ġ Ġ,Ċ Ċ"
)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn|>{{ message['role'] }}\n{{ message['content'] | trim }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class TinyModel:
    config: Config
    dtype: torch.dtype = torch.bfloat16
    old_spelling: bool = False  # config.json stays as written here, in transformers 4's keys.
    max_shard_size: str = "1GB"


def sizes(*, layers: int, hidden: int, heads: int, kv: int, d: int, ffn: int, vocab: int) -> Config:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "head_dim": d,
        "intermediate_size": ffn,
        "vocab_size": vocab,
        "max_position_embeddings": 2048,
        "pad_token_id": PAD,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }


MODELS = {
    "llama2": TinyModel(
        {
            "model_type": "llama",
            **sizes(layers=2, hidden=32, heads=4, kv=4, d=128, ffn=88, vocab=293),
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000.0,
            "rope_scaling": None,
        },
        dtype=torch.float16,
        old_spelling=True,
    ),
    "llama3": TinyModel(
        {
            "model_type": "llama",
            **sizes(layers=2, hidden=64, heads=8, kv=2, d=64, ffn=128, vocab=300),
            "rope_theta": 500000.0,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
            "tie_word_embeddings": True,
        },
        max_shard_size="180KB",
    ),
    "llama_bias": TinyModel(
        {
            "model_type": "llama",
            **sizes(layers=3, hidden=42, heads=6, kv=3, d=24, ffn=75, vocab=297),
            "attention_bias": True,
            "mlp_bias": True,
            "rms_norm_eps": 1e-2,
        },
        dtype=torch.float32,
    ),
    "smollm2": TinyModel(
        {
            "model_type": "llama",
            **sizes(layers=2, hidden=36, heads=9, kv=3, d=64, ffn=96, vocab=293),
            "rope_theta": 100000.0,
            "tie_word_embeddings": True,
        }
    ),
    "mistral": TinyModel(
        {
            "model_type": "mistral",
            **sizes(layers=2, hidden=32, heads=8, kv=2, d=128, ffn=80, vocab=295),
            "sliding_window": 24,
        }
    ),
    "qwen2": TinyModel(
        {
            "model_type": "qwen2",
            **sizes(layers=3, hidden=40, heads=7, kv=1, d=64, ffn=72, vocab=307),
            "max_position_embeddings": 512,
            "rope_theta": 1000000.0,
            "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 512},
            "use_sliding_window": True,
            "sliding_window": 40,
            "max_window_layers": 1,
        },
        old_spelling=True,
    ),
    "qwen3": TinyModel(
        {
            "model_type": "qwen3",
            **sizes(layers=2, hidden=40, heads=6, kv=2, d=128, ffn=64, vocab=301),
            "rope_theta": 1000000.0,
            "tie_word_embeddings": True,
        }
    ),
    "gemma3_text": TinyModel(
        {
            "model_type": "gemma3_text",
            **sizes(layers=3, hidden=32, heads=4, kv=1, d=256, ffn=56, vocab=293),
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
            "sliding_window": 20,
            "final_logit_softcapping": 10.0,
        }
    ),
    "gemma3": TinyModel(
        {
            "model_type": "gemma3",
            "eos_token_id": [EOS, END],
            "mm_tokens_per_image": 4,
            "text_config": {
                "model_type": "gemma3_text",
                **sizes(layers=2, hidden=48, heads=8, kv=4, d=64, ffn=80, vocab=303),
                "query_pre_attn_scalar": 84,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "sliding_window": 41,
                "sliding_window_pattern": 2,
            },
            "vision_config": {
                "model_type": "siglip_vision_model",
                "hidden_size": 8,
                "intermediate_size": 16,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "image_size": 8,
                "patch_size": 4,
                "vision_use_head": False,
            },
        },
        old_spelling=True,
    ),
}


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_text_files(folder: Path) -> None:
    merges = [(left, right) for left, right in map(str.split, MERGES.split(","))]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = SPECIAL_TOKENS + alphabet + [left + right for left, right in merges]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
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
    final_gain = 3 / (embedding_deviation * math.sqrt(config.hidden_size))
    for name, parameter in model.named_parameters():
        *_, module, kind = name.split(".")
        noise = torch.randn(parameter.shape)
        gain = 1.4 if module in ("q_proj", "k_proj", "q_norm", "k_norm") else 1.0
        if kind == "bias":
            value = 0.5 * noise
        elif module in ("embed_tokens", "lm_head"):
            value = embedding_deviation * noise
        elif parameter.dim() == 1:
            multiplier = (final_gain if module == "norm" else gain) * (1 + 0.25 * noise)
            value = multiplier - 1 if is_gemma else multiplier
        else:
            value = gain * noise / math.sqrt(parameter.shape[-1])
        parameter.copy_(value)


def load_config(folder: Path) -> Any:
    return transformers.AutoConfig.from_pretrained(folder)


def load(folder: Path, config: Any = None, dtype: torch.dtype = torch.float32) -> Any:
    return AUTO_MODEL.from_pretrained(
        folder, config=config, dtype=dtype, attn_implementation="eager"
    )


def rope_objects(config: Any) -> dict[str, Config]:
    rope = config.get_text_config().rope_parameters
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
        if name.endswith(".bias"):
            saved = parameter.clone()
            parameter.zero_()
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


def resolve(config_json: Config) -> Config:
    """What a config means, read off the modules that transformers builds from it."""
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder) / "config.json", config_json)
        config = load_config(Path(folder))
    with torch.device("meta"):
        model = AUTO_MODEL.from_config(config)
    decoder = model.get_decoder()
    text = decoder.config
    attentions = [layer.self_attn for layer in decoder.layers]
    # Mistral's layers have no window of their own, and take the config's.
    shared_window = text.sliding_window if text.model_type == "mistral" else None
    windows = [getattr(attention, "sliding_window", shared_window) or 0 for attention in attentions]

    rotary = type(decoder.rotary_emb)(text)
    kinds = ["full_attention_", "sliding_attention_"] if "gemma3" in text.model_type else [""]
    parameters = {*decoder.parameters(), model.lm_head.weight}
    return {
        "parameters": sum(parameter.numel() for parameter in parameters),
        "num_heads": text.num_attention_heads,
        "num_kv_heads": text.num_key_value_heads,
        "head_dim": attentions[0].head_dim,
        "windows": windows,
        "score_scale": attentions[0].scaling,
        "norm_epsilon": text.rms_norm_eps,
        "embedding_scale": getattr(decoder.embed_tokens, "scalar_embed_scale", 1),
        "logit_cap": getattr(text, "final_logit_softcapping", None) or 0,
        "rope": [
            {
                "scale": getattr(rotary, f"{kind}attention_scaling"),
                "frequencies": [float(f"{f:.9g}") for f in getattr(rotary, f"{kind}inv_freq")],
            }
            for kind in kinds
        ],
    }


def record_configs() -> None:
    folder = FIXTURES / "configs"
    configs = json.loads((folder / "variants.json").read_text())
    for path in sorted(folder.glob("*/config.json")):
        configs[path.parent.name] = json.loads(path.read_text())
    lines = [json.dumps({"name": name} | resolve(config)) for name, config in configs.items()]
    (folder / "resolved.jsonl").write_text("\n".join(lines) + "\n")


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
    parser.add_argument("--only", choices=[*MODELS, "configs"], help="record just this")
    only = parser.parse_args().only
    set_up(num_threads=1)
    for name in MODELS:
        if only in (None, name):
            record_model(name)
    if only in (None, "configs"):
        record_configs()


if __name__ == "__main__":
    main()
