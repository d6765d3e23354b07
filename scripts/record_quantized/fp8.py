"""Native FP8, by the conversions that transformers applies as it loads.

Its loader refuses to quantize without a GPU, so this walks the matrices itself. FBGEMM's packer is
a GPU kernel: the fbgemm_fp8 fixture has transformers' rounding, with a block for each row, under
the name that FbgemmFp8Linear gives its scales.
"""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from random_models import AUTO_MODEL
from tiny_models import Config
from transformers.integrations import finegrained_fp8

from record_quantized.fixture import Decoded, Recipe, Tensors, modules_with
from record_quantized.source import Source, decoder

FP8_CONFIG: Any = transformers.FineGrainedFP8Config
FBGEMM_CONFIG: Any = transformers.FbgemmFp8Config
CONVERSIONS: Any = finegrained_fp8

PACKAGES: list[str] = []
RECIPES = {
    "fp8_block": Recipe(Source(decoder("qwen3", heads=4, kv=2)), {"weight_block_size": [128, 128]}),
    "fp8_per_tensor": Recipe(
        Source(decoder("qwen2", hidden=64, ffn=128)), {"weight_block_size": None}
    ),
    "fbgemm_fp8": Recipe(
        Source(decoder("llama", hidden=64, heads=4, kv=2, d=40, ffn=128)),
        {"activation_scale_ub": 1200.0},
    ),
}


def quantize(weight: torch.Tensor, block: list[int] | None) -> tuple[torch.Tensor, torch.Tensor]:
    quantizer = SimpleNamespace(quantization_config=FP8_CONFIG(weight_block_size=block))
    codes, scales = CONVERSIONS.Fp8Quantize(quantizer).convert({"weight": weight}).values()
    return codes, scales


def pack(source: Path, options: Config, folder: Path) -> None:
    is_fbgemm = "weight_block_size" not in options
    model = AUTO_MODEL.from_pretrained(source)
    for module in model.get_decoder().modules():
        if isinstance(module, torch.nn.Linear):
            block = [1, module.in_features] if is_fbgemm else options["weight_block_size"]
            codes, scales = quantize(module.weight, block)
            module.weight = torch.nn.Parameter(codes, requires_grad=False)
            module.register_buffer("weight_scale" if is_fbgemm else "weight_scale_inv", scales)
    config_class = FBGEMM_CONFIG if is_fbgemm else FP8_CONFIG
    model.config.quantization_config = config_class(modules_to_not_convert=["lm_head"], **options)
    model.save_pretrained(folder)


def decode(folder: Path, tensors: Tensors) -> dict[str, Decoded]:
    dequantize = CONVERSIONS.Fp8Dequantize(None).convert
    return {
        module: Decoded(
            dequantize({"weight": parts["weight"], "weight_scale_inv": parts[scales]})["weight"]
        )
        for scales in ("weight_scale_inv", "weight_scale")
        for module, parts in modules_with(scales, tensors).items()
    }
