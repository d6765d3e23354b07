#!/usr/bin/env python3
"""Writes tests/fixtures/gpt2_logprobs.json: what transformers makes of the real GPT-2.

It has the form of record_smollm2.py's file, with a plain prompt in place of the messages.

Needs torch and transformers 5, and downloads the model.
"""

from pathlib import Path
from typing import Any

import torch
import transformers
from checkout import FIXTURES
from huggingface_hub import hf_hub_download
from logprob_records import CODE, PROSE, next_token_logprobs, record_continuation, to_json
from random_models import load

MODEL = "openai-community/gpt2"
PROMPT = "The ferry to the outer island leaves at"


def main() -> None:
    torch.set_grad_enabled(False)
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        folder = Path(hf_hub_download(MODEL, name)).parent
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    models = {"fp32": load(folder), "bf16": load(folder, dtype=torch.bfloat16)}

    texts = []
    for name, text in [("prose", PROSE), ("code", CODE)]:
        token_ids = tokenizer.encode(text)
        logprobs = {
            f"logprobs_{key}": next_token_logprobs(m, token_ids) for key, m in models.items()
        }
        texts.append({"name": name, "text": text, "token_ids": token_ids} | logprobs)
    record = {
        "model": MODEL,
        "commit": folder.name,
        "versions": {m.__name__: m.__version__ for m in (torch, transformers)},
        "texts": texts,
        "greedy": record_continuation(tokenizer, models["fp32"], PROMPT),
    }
    (FIXTURES / "gpt2_logprobs.json").write_text(to_json(record) + "\n")


if __name__ == "__main__":
    main()
