"""Writes models with random weights, and loads them in transformers. Needs torch."""

import json
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from tiny_models import BOS, END, EOS, PAD, SPECIAL_TOKENS, TinyModel
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

AUTO_MODEL: Any = transformers.AutoModelForCausalLM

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


def save_model(folder: Path, tiny: TinyModel) -> None:
    write_json(folder / "config.json", tiny.config)
    model = AUTO_MODEL.from_config(load_config(folder))
    randomize(model)
    model.to(tiny.dtype).save_pretrained(folder, max_shard_size=tiny.max_shard_size)
    if tiny.old_spelling:
        dtype = str(tiny.dtype).removeprefix("torch.")
        header = {"architectures": [type(model).__name__], "torch_dtype": dtype}
        write_json(folder / "config.json", header | tiny.config)


def set_up(num_threads: int) -> None:
    logging: Any = transformers.logging
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_num_threads(num_threads)
