"""The texts that recorders score, and how they take logprobs and greedy answers. Needs torch."""

import json
from typing import Any

import torch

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


def record_continuation(tokenizer: Any, model: Any, prompt: str) -> dict[str, Any]:
    prompt_ids = tokenizer.encode(prompt)
    answer = greedy_answer(model, prompt_ids)
    text = tokenizer.decode(answer["token_ids"], skip_special_tokens=True)
    return {"prompt": prompt, "prompt_token_ids": prompt_ids, "text": text, **answer}


def to_json(value: Any, indent: str = "") -> str:
    """Indented, but with each list of numbers on one line."""
    inner = indent + "  "
    if isinstance(value, dict):
        items = [f"{inner}{json.dumps(key)}: {to_json(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if isinstance(value, list) and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + to_json(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value)
