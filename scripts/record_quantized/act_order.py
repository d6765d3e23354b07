"""compressed-tensors with weight_g_idx, which LLM Compressor 0.15 neither writes nor reads."""

from pathlib import Path

from llmcompressor.modifiers.gptq import GPTQModifier
from tiny_models import Config

from record_quantized.compressed_tensors import PACKAGES, compress, decode, int4
from record_quantized.fixture import Recipe
from record_quantized.source import Source, decoder

__all__ = ["PACKAGES", "RECIPES", "decode", "pack"]

RECIPES = {"ct_w4a16_act_order_g64": Recipe(Source(decoder("qwen3", ffn=192)), int4(64))}


def pack(source: Path, options: Config, folder: Path) -> None:
    compress(source, GPTQModifier(actorder="group", ignore=["lm_head"], **options), folder)
