#!/usr/bin/env python3
"""Writes tests/fixtures/smollm2_logprobs.json: what transformers makes of the real SmolLM2.

  texts[]   name, text, token_ids, and the logprobs of token_ids[1:], each given the tokens before
            it, as logprobs_fp32 and logprobs_bf16
  greedy    messages, prompt_token_ids, then the token_ids, text and logprobs of an fp32 greedy
            answer, and min_margin: the least lead of a chosen logit over the runner-up

Needs torch and transformers 5, and downloads the model.
"""

from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from checkout import FIXTURES
from huggingface_hub import hf_hub_download
from logprob_records import CODE, PROSE, greedy_answer, next_token_logprobs, to_json

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = FIXTURES / "smollm2_logprobs.json"

CHAT = [
    ("system", "You are a patient cook who answers in a few sentences."),
    ("user", "My bread comes out dense every time. I use 500 g of flour and 280 ml of water. Why?"),
    (
        "assistant",
        "That dough is rather dry, at 56% water. Try 340 ml, and let it rise until it has doubled "
        "rather than for a fixed time. In a cold kitchen that can take three hours or more.",
    ),
    ("user", "Thanks! 🙂 How can I tell whether the yeast is still alive? It expired in March."),
    (
        "assistant",
        "Test it before you waste the flour:\n\n1. Stir a teaspoon of sugar into 100 ml of warm "
        "water, at about 38 °C.\n2. Sprinkle the yeast on top.\n3. Wait ten minutes.\n\nIf a thick "
        "foam forms, the yeast is fine. If the water only turns cloudy, buy a new packet.",
    ),
    ("user", "And what do they call bread in French and in Japanese?"),
    ("assistant", 'In French it is "pain", and in Japanese it is パン, from the Portuguese "pão".'),
]

GREEDY_MESSAGES = [{"role": "user", "content": "Explain in a paragraph why the sky is blue."}]


def main() -> None:
    torch.set_grad_enabled(False)
    # tokenizer.json is the reference for ids: AutoTokenizer drops its Digits pre-tokenizer.
    tokenizer_path = Path(hf_hub_download(MODEL, "tokenizer.json"))
    commit = tokenizer_path.parent.name
    tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_path))
    templater: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    models = {
        name: transformers.AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=dtype, attn_implementation="eager"
        )
        for name, dtype in [("fp32", torch.float32), ("bf16", torch.bfloat16)]
    }

    turns = [{"role": role, "content": content} for role, content in CHAT]
    chat = templater.apply_chat_template(turns, tokenize=False)
    texts = []
    for name, text in [("prose", PROSE), ("code", CODE), ("chat", chat)]:
        token_ids = tokenizer.encode(text).ids
        logprobs = {
            f"logprobs_{key}": next_token_logprobs(m, token_ids) for key, m in models.items()
        }
        texts.append({"name": name, "text": text, "token_ids": token_ids} | logprobs)

    prompt = templater.apply_chat_template(
        GREEDY_MESSAGES, tokenize=False, add_generation_prompt=True
    )
    prompt_ids = tokenizer.encode(prompt, add_special_tokens=False).ids
    answer = greedy_answer(models["fp32"], prompt_ids)
    record = {
        "model": MODEL,
        "commit": commit,
        "versions": {m.__name__: m.__version__ for m in (torch, transformers, tokenizers)},
        "texts": texts,
        "greedy": {
            "messages": GREEDY_MESSAGES,
            "prompt_token_ids": prompt_ids,
            "text": tokenizer.decode(answer["token_ids"]),
            **answer,
        },
    }
    OUTPUT.write_text(to_json(record) + "\n")


if __name__ == "__main__":
    main()
