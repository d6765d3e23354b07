"""The tiny Llama 3 that the tests of the APIs serve, with what transformers recorded of it."""

import numpy as np
from memory_loads import planned_peak
from safetensors import safe_open
from tokenizers import Tokenizer

from tests.e2e.harness import MODELS, as_json, copy_model

MODEL = MODELS / "llama3"
CONTEXT = 131072  # Far more than a test waits for, so only a cancellation ends a request.
VOCAB_SIZE = 300
BOS, EOS, END = 1, 2, 4

TOKENIZER = Tokenizer.from_file(str(MODEL / "tokenizer.json"))
with safe_open(MODEL / "reference.safetensors", "numpy") as recorded:
    PROMPT = recorded.get_tensor("token_ids").tolist()
    LOGITS = recorded.get_tensor("logits").astype(np.float64)
LOGPROBS = LOGITS - np.log(np.exp(LOGITS).sum(axis=-1, keepdims=True))  # After each of PROMPT.
TOLERANCE = 2e-4  # With --dtype float32.
# Leaves the sampler nothing but letters, so that text can be cut anywhere.
LETTERS = {TOKENIZER.token_to_id(letter): 100 for letter in "abcdefghijklmnopqrstuvwxyz"}


def copy_with_long_context(parent):
    return copy_model(MODEL, parent / "model", max_position_embeddings=CONTEXT)


def serve_tightly(serve, folder):
    """Runs two requests at a time, and has not a byte more than its plan needs."""
    flags = [folder, "--max-num-seqs", 2, "--kv-cache-policy", "fixed", "--threads", 1]
    [rank] = as_json("plan", *flags)["ranks"]
    return serve(*flags, "--memory-limit", planned_peak(rank))
