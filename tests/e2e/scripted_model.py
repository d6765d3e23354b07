"""A real checkpoint that says what a test wants: each token's successor is written in its weights.

The layers add nothing, and the embedding is one-hot, so the head is a table of successors.
"""

import json
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

END = "<|end|>"
WIDTH = 320


def write_scripted_model(folder, scripts, special_tokens, chat_template):
    """A script is a cue, then the tokens that follow it. No token may have two successors."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END, *special_tokens])
    pieces = [piece for script in scripts for piece in script if piece not in special_tokens]
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in pieces])

    head = np.zeros((WIDTH, WIDTH), np.float32)
    for script in scripts:
        for before, after in pairwise(map(tokenizer.token_to_id, [*script, END])):
            assert not head[:, before].any()
            head[after, before] = 4

    ones, zeros = np.ones(WIDTH, np.float32), np.zeros((WIDTH, WIDTH), np.float32)
    matrices = [f"self_attn.{x}" for x in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    tensors = {f"model.layers.0.{name}_proj.weight": zeros for name in matrices} | {
        "model.embed_tokens.weight": np.eye(WIDTH, dtype=np.float32),
        "model.layers.0.input_layernorm.weight": ones,
        "model.layers.0.post_attention_layernorm.weight": ones,
        "model.norm.weight": ones,
        "lm_head.weight": head,
    }
    config = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "num_attention_heads": 5,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "vocab_size": WIDTH,
        "eos_token_id": tokenizer.token_to_id(END),
    }
    save_file(tensors, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(chat_template)
    return folder
