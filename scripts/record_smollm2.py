#!/usr/bin/env python3
"""Writes tests/fixtures/smollm2_logprobs.json: what transformers makes of the real SmolLM2.

  texts[]   name, text, token_ids, and the logprobs of token_ids[1:], each given the tokens before
            it, as logprobs_fp32 and logprobs_bf16
  greedy    messages, prompt_token_ids, then the token_ids, text and logprobs of an fp32 greedy
            answer, and min_margin: the least lead of a chosen logit over the runner-up

Needs torch and transformers 5, and downloads the model.
"""

import json
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from checkout import FIXTURES
from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = FIXTURES / "smollm2_logprobs.json"
NUM_GREEDY_TOKENS = 32

PROSE = """\
The ferry to the outer island leaves at 6:40 in the morning, weather permitting, and in November \
the weather seldom permits. On the days that it runs, the same dozen people wait on the quay: a \
nurse, two teachers, the man who reads the water meters, and a few others who have never said what \
they do. Nobody speaks until the engine starts.

The crossing takes fifty minutes. For the first twenty the boat keeps close to the cliffs, where \
the sea is calm and almost black; then it rounds the lighthouse, and the swell arrives all at \
once. Regular passengers have learned to finish their coffee before that moment. Visitors, who \
come mostly in July to photograph the puffins, learn it the hard way.

In 1987 the council proposed a bridge. It would have been 3.2 kilometres long and cost more than \
the island had paid in taxes since records began. Engineers came, drilled holes in the seabed, and \
left again. The islanders voted against it by 114 to 97, and the two sides still sit at different \
tables in the café. "A bridge goes both ways," the harbour master likes to say, though it has \
never been clear whether she means this as a promise or a warning.
"""

CODE = '''\
import heapq
from collections import defaultdict


def shortest_paths(edges, source):
    """Return the distance from source to every node that it can reach."""
    neighbours = defaultdict(list)
    for start, end, length in edges:
        if length < 0:
            raise ValueError(f"edge {start}->{end} has negative length {length}")
        neighbours[start].append((end, length))

    distances = {}
    frontier = [(0, source)]
    while frontier:
        distance, node = heapq.heappop(frontier)
        if node in distances:
            continue  # A shorter route got here first.
        distances[node] = distance
        for end, length in neighbours[node]:
            heapq.heappush(frontier, (distance + length, end))
    return distances


if __name__ == "__main__":
    roads = [("a", "b", 7), ("a", "c", 9), ("b", "d", 15), ("c", "d", 11), ("d", "e", 6)]
    for town, miles in sorted(shortest_paths(roads, "a").items()):
        print(f"{town}: {miles:>3d}")
'''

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


def rounded(values: torch.Tensor) -> list[float]:
    return [round(value, 6) for value in values.tolist()]


def next_token_logprobs(model: Any, token_ids: list[int]) -> list[float]:
    ids = torch.tensor(token_ids)
    logits = model(ids[None], use_cache=False).logits[0, :-1].float()
    return rounded(logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0])


def greedy_answer(model: Any, prompt_ids: list[int]) -> dict[str, Any]:
    output = model.generate(
        torch.tensor([prompt_ids]),
        do_sample=False,
        max_new_tokens=NUM_GREEDY_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(output.logits).log_softmax(-1).topk(2).values
    if len(best) < NUM_GREEDY_TOKENS:
        raise SystemExit(f"the answer ended after {len(best)} tokens: ask for a longer one")
    return {
        "token_ids": output.sequences[0, len(prompt_ids) :].tolist(),
        "logprobs": rounded(best[:, 0]),
        "min_margin": min(rounded(best[:, 0] - best[:, 1])),
    }


def to_json(value: Any, indent: str = "") -> str:
    """Indented, but with each list of numbers on one line."""
    inner = indent + "  "
    if isinstance(value, dict):
        items = [f"{inner}{json.dumps(key)}: {to_json(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if isinstance(value, list) and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + to_json(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value)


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
