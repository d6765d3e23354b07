"""The configs of the tiny models that record_fixtures.py writes."""

from dataclasses import dataclass
from typing import Any

import torch

Config = dict[str, Any]

LEARNED_POSITIONS = 384  # As many as any test needs, since each is a row of weights.

SPECIAL_TOKENS = ["<|pad|>", "<|bos|>", "<|eos|>", "<|turn|>", "<|end|>"]
PAD, BOS, EOS, TURN, END = range(len(SPECIAL_TOKENS))
TOKEN_IDS = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}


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
        **TOKEN_IDS,
    }


def opt_sizes(*, layers: int, hidden: int, heads: int, ffn: int, vocab: int) -> Config:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "ffn_dim": ffn,
        "vocab_size": vocab,
        "max_position_embeddings": LEARNED_POSITIONS,
        **TOKEN_IDS,
    }


def gpt2_sizes(*, layers: int, hidden: int, heads: int, vocab: int) -> Config:
    return {
        "n_layer": layers,
        "n_embd": hidden,
        "n_head": heads,
        "vocab_size": vocab,
        "n_positions": LEARNED_POSITIONS,
        **TOKEN_IDS,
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
    "gpt2": TinyModel(
        {
            "model_type": "gpt2",
            **gpt2_sizes(layers=2, hidden=50, heads=5, vocab=293),
            "scale_attn_by_inverse_layer_idx": True,
        },
        dtype=torch.float32,
    ),
    "opt": TinyModel(
        {"model_type": "opt", **opt_sizes(layers=2, hidden=48, heads=4, ffn=104, vocab=296)},
        dtype=torch.float16,
    ),
    # The shape of opt-350m, with the activation of Galactica.
    "opt_post_norm": TinyModel(
        {
            "model_type": "opt",
            **opt_sizes(layers=2, hidden=72, heads=4, ffn=80, vocab=299),
            "do_layer_norm_before": False,
            "word_embed_proj_dim": 40,
            "activation_function": "gelu",
        },
        dtype=torch.float16,
    ),
}
