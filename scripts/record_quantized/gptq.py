"""GPTQ, by GPTQModel."""

import os
from contextlib import chdir
from pathlib import Path

import torch
from random_models import load_config
from tiny_models import Config

from record_quantized.fixture import Decoded, Recipe, Tensors, modules_with
from record_quantized.source import Source, decoder, opt, random_tokens

os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # Read on import; a small machine's default is too few.
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig  # noqa: E402

PACKAGES = ["gptqmodel"]
RECIPES = {
    "gptq_v1_g128": Recipe(
        Source(decoder("llama", heads=4, kv=2, ffn=384), torch.float16), {"group_size": 128}
    ),
    "gptq_v2_asymmetric_g32": Recipe(
        Source(decoder("qwen2", ffn=160)), {"group_size": 32, "sym": False, "format": "gptq_v2"}
    ),
    "gptq_8bit_g64": Recipe(
        Source(decoder("qwen3", ffn=128), torch.float16), {"bits": 8, "group_size": 64}
    ),
    "gptq_act_order_g64": Recipe(
        Source(decoder("mistral"), torch.float16), {"group_size": 64, "desc_act": True}
    ),
    "gptq_v1_asymmetric_per_channel_head24": Recipe(
        Source(decoder("llama", hidden=64, heads=4, kv=4, d=24, ffn=160), torch.float16),
        {"group_size": -1, "sym": False, "act_group_aware": False},
    ),
    "gptq_ragged_g128": Recipe(
        Source(decoder("mistral", hidden=160, ffn=224), torch.float16), {"group_size": 128}
    ),
    "gptq_act_order_g32_opt": Recipe(
        Source(opt(), torch.float16), {"group_size": 32, "desc_act": True}
    ),
    "gptq_dynamic_lm_head": Recipe(
        Source(
            decoder("qwen2", hidden=64, ffn=128, layers=2, tie_word_embeddings=False), torch.float16
        ),
        {
            "group_size": 64,
            "lm_head": True,
            "dynamic": {
                r"-:.*\.0\..*k_proj": {},
                r"+:.*\.0\..*(v_proj|up_proj)": {"bits": 8},
                r"+:.*\.1\..*(q_proj|down_proj)": {"bits": 8, "group_size": 32},
            },
        },
    ),
}


def pack(source: Path, options: Config, folder: Path) -> None:
    defaults = {"bits": 4, "desc_act": False, "device": "cpu", "offload_to_disk": False}
    samples = [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        for ids in random_tokens(16, 1, 64)
    ]
    dtype = load_config(source).dtype
    with chdir(source):  # It leaves logs behind.
        model = GPTQModel.load(str(source), QuantizeConfig(**(defaults | options)), dtype=dtype)
        model.quantize(samples, backend=BACKEND.GPTQ_TORCH)
        model.save(str(folder))


def decode(folder: Path, tensors: Tensors) -> dict[str, Decoded]:
    # Its loader applies `dynamic`, and turns the zero points of v1 into those of v2.
    model = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.GPTQ_TORCH).model
    decoded = {}
    for name, parts in modules_with("qweight", tensors).items():
        module = model.get_submodule(name)
        module.scales = parts["scales"].float()
        decoded[name] = Decoded(module.dequantize_weight().T)
    return decoded
