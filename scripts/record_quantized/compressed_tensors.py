"""compressed-tensors, by LLM Compressor."""

from pathlib import Path
from typing import Any

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from random_models import AUTO_MODEL
from tiny_models import MODELS, Config

from record_quantized.fixture import Decoded, Recipe, Tensors, modules_with, quantization_config
from record_quantized.source import Source, decoder, random_tokens

AUTO_TOKENIZER: Any = transformers.AutoTokenizer

GEMMA3 = MODELS["gemma3"].config | {
    "eos_token_id": 2,
    "text_config": decoder(
        "gemma3_text",
        hidden=64,
        heads=4,
        ffn=128,
        layers=2,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=20,
    ),
}


def int4(group_size: int, target: str = "Linear", **others: Any) -> Config:
    weights = {"num_bits": 4, "strategy": "group", "group_size": group_size, **others}
    return {"config_groups": {"group_0": {"targets": [target], "weights": weights}}}


PACKAGES = ["llmcompressor", "compressed-tensors"]
RECIPES = {
    "ct_w4a16": Recipe(Source(decoder("llama", heads=4, kv=2)), {"scheme": "W4A16"}),
    "ct_w4a16_asymmetric_g32_head40": Recipe(
        Source(decoder("qwen2", hidden=96, heads=4, d=40, ffn=160), torch.float16),
        int4(32, symmetric=False),
    ),
    "ct_w4a16_gemma3_partial": Recipe(
        Source(GEMMA3),
        # The tool spells out the regexes of `ignore` as it saves, and keeps those of `targets`.
        int4(64, target="re:.*_proj$")
        | {"ignore": ["lm_head", "re:.*vision_tower.*", r"re:.*\.1\.self_attn\.[kv]_proj"]},
    ),
    "ct_w8a16": Recipe(Source(decoder("qwen3", heads=4)), {"scheme": "W8A16"}),
    "ct_w8a8": Recipe(Source(decoder("qwen2", hidden=72, ffn=100)), {"scheme": "W8A8"}),
    "ct_fp8_static": Recipe(Source(decoder("mistral", hidden=64, ffn=128)), {"scheme": "FP8"}),
    "ct_fp8_dynamic": Recipe(
        Source(decoder("llama", hidden=72, kv=3, d=24, ffn=100)), {"scheme": "FP8_DYNAMIC"}
    ),
    "ct_fp8_block": Recipe(Source(decoder("qwen3", hidden=160, ffn=192)), {"scheme": "FP8_BLOCK"}),
}


def compress(source: Path, modifier: Any, folder: Path) -> None:
    token_ids = random_tokens(8, 64)
    samples = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
    model = AUTO_MODEL.from_pretrained(source, dtype="auto")
    oneshot(
        model=model,
        processor=AUTO_TOKENIZER.from_pretrained(source),
        recipe=modifier,
        dataset=Dataset.from_dict(samples),
        num_calibration_samples=len(token_ids),
    )
    model.save_pretrained(folder, save_compressed=True)


def pack(source: Path, options: Config, folder: Path) -> None:
    compress(source, QuantizationModifier(**({"ignore": ["lm_head"]} | options)), folder)


def decode(folder: Path, tensors: Tensors) -> dict[str, Decoded]:
    config = QuantizationConfig.model_validate(quantization_config(folder))
    (scheme,) = config.config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(config.format)
    decoded = {}
    for module, parts in modules_with("weight_scale", tensors).items():
        widened = parts | {"weight_scale": parts["weight_scale"].float()}
        decoded[module] = Decoded(compressor.decompress(widened, scheme)["weight"])
    return decoded
