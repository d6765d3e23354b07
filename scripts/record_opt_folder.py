#!/usr/bin/env python3
"""Writes tests/fixtures/opt_folder, a tiny random model in the files of facebook/opt-125m, and
tests/fixtures/opt_folder.json, transformers' greedy continuation of a prompt from that folder.

Needs torch and transformers 5.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from checkout import FIXTURES
from logprob_records import record_continuation, to_json
from random_models import AUTO_MODEL, byte_pairs, load, load_config, randomize, set_up, write_json

PROMPT = "Hello world, and the caf\u00e9 is  open.\n"
TOKEN_IDS = {"bos_token_id": 2, "eos_token_id": 2, "pad_token_id": 1}

CONFIG = {
    "_name_or_path": "opt_folder",
    "activation_dropout": 0.0,
    "activation_function": "relu",
    "architectures": ["OPTForCausalLM"],
    "attention_dropout": 0.0,
    "do_layer_norm_before": True,
    "dropout": 0.1,
    "ffn_dim": 96,
    "hidden_size": 24,
    "init_std": 0.02,
    "layerdrop": 0.0,
    "max_position_embeddings": 128,
    "model_type": "opt",
    "num_attention_heads": 3,
    "num_hidden_layers": 2,
    "prefix": "</s>",
    "torch_dtype": "float16",
    "transformers_version": "4.21.0.dev0",
    "use_cache": True,
    "vocab_size": 320,  # The tokenizer has 292.
    "word_embed_proj_dim": 24,
    **TOKEN_IDS,
}


def write_tokenizer(folder: Path) -> None:
    vocabulary, merges = byte_pairs(["<s>", "<pad>", "</s>", "<unk>"])
    (folder / "vocab.json").write_text(json.dumps(vocabulary, ensure_ascii=False))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges))

    names = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}
    options = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": True}
    tokens = {key: {"content": text, **options} for key, text in names.items()}
    write_json(folder / "special_tokens_map.json", tokens)
    # It names no class, so the model's type chooses one.
    write_json(
        folder / "tokenizer_config.json",
        {"errors": "replace", "add_prefix_space": False, "add_bos_token": True}
        | {key: token | {"__type": "AddedToken"} for key, token in tokens.items()},
    )


def main() -> None:
    set_up(num_threads=1)
    torch.manual_seed(1)
    folder = FIXTURES / "opt_folder"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    write_json(folder / "config.json", dict(sorted(CONFIG.items())))
    write_json(folder / "generation_config.json", {"_from_model_config": True, **TOKEN_IDS})
    write_tokenizer(folder)
    model = AUTO_MODEL.from_config(load_config(folder))
    randomize(model)
    # The head is there too, as a second view of the embedding's storage.
    torch.save(model.half().state_dict(), folder / "pytorch_model.bin")

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    record = record_continuation(tokenizer, load(folder), PROMPT)
    folder.with_suffix(".json").write_text(to_json(record) + "\n")


if __name__ == "__main__":
    main()
