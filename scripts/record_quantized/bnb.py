"""bitsandbytes, through transformers."""

from pathlib import Path
from typing import Any

import torch
import transformers
from bitsandbytes.backends.default.ops import _dequantize_4bit_compute
from bitsandbytes.functional import QuantState, dequantize_4bit, int8_vectorwise_dequant
from random_models import AUTO_MODEL
from tiny_models import Config

from record_quantized.fixture import Decoded, Recipe, Tensors, modules_with
from record_quantized.source import Source, decoder, gpt2, opt

BNB_CONFIG: Any = transformers.BitsAndBytesConfig

KEPT = Source(decoder("qwen3", ffn=192), zero_row=True, kept_as="bnb")
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "bfloat16"}

PACKAGES = ["bitsandbytes"]
RECIPES = {
    "bnb_nf4": Recipe(KEPT, NF4),
    "bnb_fp4": Recipe(KEPT, {"load_in_4bit": True}),
    "bnb_nf4_double": Recipe(Source(decoder("mistral")), NF4 | {"bnb_4bit_use_double_quant": True}),
    "bnb_nf4_width96_partial": Recipe(
        Source(decoder("qwen2", hidden=96, ffn=160)),
        NF4 | {"llm_int8_skip_modules": ["lm_head", "v_proj", "gate_proj"]},
    ),
    "bnb_nf4_width72_bf16_storage": Recipe(
        Source(decoder("llama", hidden=72, kv=3, ffn=100)),
        NF4 | {"bnb_4bit_quant_storage": "bfloat16"},
    ),
    "bnb_nf4_opt_post_norm": Recipe(
        Source(opt(do_layer_norm_before=False, word_embed_proj_dim=40), torch.float16), NF4
    ),
    "bnb_nf4_gpt2": Recipe(Source(gpt2(), torch.float16), NF4),
    "bnb_int8": Recipe(
        Source(decoder("qwen2", hidden=64, ffn=160), torch.float16), {"load_in_8bit": True}
    ),
}


def pack(source: Path, options: Config, folder: Path) -> None:
    config = BNB_CONFIG(**options)
    model = AUTO_MODEL.from_pretrained(source, quantization_config=config, device_map="cpu")
    model.save_pretrained(folder)


def decode_4bit(parts: Tensors) -> Decoded:
    saved = {name: tensor for name, tensor in parts.items() if name.startswith("weight.")}
    state = QuantState.from_dict(saved, device=torch.device("cpu"))
    state.dtype = torch.float32
    if state.shape[1] % state.blocksize == 0:
        return Decoded(dequantize_4bit(parts["weight"], state), rounded_once=not state.nested)
    # Their AVX-512 kernel takes the wrong scales at widths such as 96; the portable one is right.
    assert not state.nested
    codes = parts["weight"].view(torch.uint8).flatten()
    return Decoded(
        _dequantize_4bit_compute(
            codes, state.absmax, state.code, state.blocksize, state.shape, state.dtype
        )
    )


def decode_8bit(parts: Tensors) -> Decoded:
    return Decoded(int8_vectorwise_dequant(parts["weight"], parts["SCB"]), rounded_once=False)


def decode(folder: Path, tensors: Tensors) -> dict[str, Decoded]:
    return {
        module: decode_matrix(parts)
        for marker, decode_matrix in [("weight.absmax", decode_4bit), ("SCB", decode_8bit)]
        for module, parts in modules_with(marker, tensors).items()
    }
