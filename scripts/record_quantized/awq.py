"""AWQ, by AutoAWQ."""

from pathlib import Path

import torch
from awq import AutoAWQForCausalLM
from awq.utils.packing_utils import dequantize_gemm
from tiny_models import Config

from record_quantized.fixture import Decoded, Recipe, Tensors, modules_with, quantization_config
from record_quantized.source import Source, decoder, random_tokens

PACKAGES = ["autoawq"]
RECIPES = {
    "awq_g128": Recipe(
        Source(decoder("llama", heads=4, kv=2, ffn=384), torch.float16), {"q_group_size": 128}
    ),
    "awq_g64_partial_qwen2": Recipe(
        Source(decoder("qwen2", ffn=192), torch.float16),
        {"q_group_size": 64, "modules_to_not_convert": ["k_proj", "up_proj"]},
    ),
    "awq_g32_head40": Recipe(
        Source(
            decoder("llama", hidden=64, heads=4, kv=4, d=40, ffn=160)
            | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
            torch.float16,
        ),
        {"q_group_size": 32},
    ),
}


def pack(source: Path, options: Config, folder: Path) -> None:
    model = AutoAWQForCausalLM.from_pretrained(str(source), device_map="cpu")
    model.quantize(
        quant_config={"w_bit": 4, "zero_point": True, "version": "GEMM", **options},
        calib_data=random_tokens(4, 32).tolist(),
        max_calib_seq_len=32,
        apply_clip=False,  # Its search needs a multiple of 64 rows.
    )
    model.save_quantized(str(folder))


def decode(folder: Path, tensors: Tensors) -> dict[str, Decoded]:
    config = quantization_config(folder)
    return {
        module: Decoded(
            dequantize_gemm(
                parts["qweight"],
                parts["qzeros"],
                parts["scales"].float(),
                config["bits"],
                config["group_size"],
            ).T
        )
        for module, parts in modules_with("qweight", tensors).items()
    }
