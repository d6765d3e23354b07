#!/usr/bin/env python3
"""Writes tests/fixtures/configs/resolved.jsonl: how transformers reads each config.json beside it
and each entry of variants.json. The score scale is the last layer's.

Needs torch and transformers 5.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from checkout import FIXTURES
from random_models import AUTO_MODEL, load_config, write_json
from tiny_models import Config


def ropes_of(decoder: Any, head_dim: int) -> list[Config]:
    if not hasattr(decoder, "rotary_emb"):
        return [{"scale": 1, "frequencies": [0] * (head_dim // 2)}]
    text = decoder.config
    rotary = type(decoder.rotary_emb)(text)
    kinds = ["full_attention_", "sliding_attention_"] if "gemma3" in text.model_type else [""]
    return [
        {
            "scale": getattr(rotary, f"{kind}attention_scaling"),
            "frequencies": [float(f"{f:.9g}") for f in getattr(rotary, f"{kind}inv_freq")],
        }
        for kind in kinds
    ]


def resolve(config_json: Config) -> Config:
    """What a config means, read off the modules that transformers builds from it."""
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder) / "config.json", config_json)
        config = load_config(Path(folder))
    with torch.device("meta"):
        model = AUTO_MODEL.from_config(config)
    decoder = model.get_decoder()
    text = decoder.config
    attentions = (
        [layer.attn for layer in decoder.h]
        if text.model_type == "gpt2"
        else [layer.self_attn for layer in decoder.layers]
    )
    # Mistral's layers have no window of their own, and take the config's.
    shared_window = text.sliding_window if text.model_type == "mistral" else None
    windows = [getattr(attention, "sliding_window", shared_window) or 0 for attention in attentions]
    head_dim = attentions[0].head_dim
    layer_norm = next((m for m in decoder.modules() if isinstance(m, torch.nn.LayerNorm)), None)
    parameters = {*decoder.parameters(), model.lm_head.weight}
    return {
        "parameters": sum(parameter.numel() for parameter in parameters),
        "num_heads": text.num_attention_heads,
        "num_kv_heads": text.num_attention_heads
        // getattr(attentions[0], "num_key_value_groups", 1),
        "head_dim": head_dim,
        "windows": windows,
        "score_scale": attentions[-1].scaling,
        "norm_epsilon": layer_norm.eps if layer_norm else text.rms_norm_eps,
        "embedding_scale": getattr(model.get_input_embeddings(), "scalar_embed_scale", 1),
        "logit_cap": getattr(text, "final_logit_softcapping", None) or 0,
        "rope": ropes_of(decoder, head_dim),
    }


def main() -> None:
    folder = FIXTURES / "configs"
    configs = json.loads((folder / "variants.json").read_text())
    for path in sorted(folder.glob("*/config.json")):
        configs[path.parent.name] = json.loads(path.read_text())
    lines = [json.dumps({"name": name} | resolve(config)) for name, config in configs.items()]
    (folder / "resolved.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
