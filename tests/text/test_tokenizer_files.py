"""Folders without tokenizer.json, against what transformers and SentencePiece make of them."""

import json
import random

import pytest
import sentencepiece
from sentencepiece import sentencepiece_model_pb2
from transformers import GPT2Tokenizer, Qwen2Tokenizer, TokenizersBackend

from tests.text import vocabularies
from tests.text.hard_texts import PROSE, varied_texts
from tests.text.tokenizer_tool import decode, encode


def flagged(content, **flags):
    return {"content": content, "lstrip": False, "rstrip": False, "normalized": True} | flags


def write(folder, files):
    for name, content in files.items():
        is_bytes = isinstance(content, bytes)
        (folder / name).write_bytes(content if is_bytes else json.dumps(content).encode())
    return folder


def real_files(name, *files):
    return {file: (vocabularies.real_folder(name) / file).read_bytes() for file in files}


def assert_same(folder, reference):
    added = sorted(map(str, reference.added_tokens_decoder.values()))
    texts = [text for text in varied_texts(added) if len(text) < 500][:300]
    expected = reference(texts).input_ids
    for text, ids, expected_ids in zip(texts, encode(folder, texts, True), expected, strict=True):
        assert ids == expected_ids, ascii(text)
    assert decode(folder, expected) == reference.backend_tokenizer.decode_batch(expected)


def gpt2_files():
    return real_files("gpt2", "vocab.json", "merges.txt")


def opt_files():
    """GPT-2's vocabulary, dressed as facebook/opt-125m's: four tokens in front, and no class."""
    files = gpt2_files()
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *json.loads(files["vocab.json"])]
    roles = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}
    typed = {role: flagged(token, __type="AddedToken") for role, token in roles.items()}
    return files | {
        "vocab.json": {token: index for index, token in enumerate(tokens)},
        "config.json": {"model_type": "opt"},
        "special_tokens_map.json": {role: flagged(token) for role, token in roles.items()},
        "tokenizer_config.json": typed | {"add_prefix_space": False, "add_bos_token": True},
    }


def test_gpt2(tmp_path):
    write(tmp_path, gpt2_files())
    assert encode(tmp_path, ["Hello world"], special=True) == [[15496, 995]]
    assert_same(tmp_path, GPT2Tokenizer.from_pretrained(tmp_path))


def test_opt(tmp_path):
    write(tmp_path, opt_files())
    assert encode(tmp_path, ["Hello world"], special=True) == [[2, 15496 + 4, 995 + 4]]
    assert_same(tmp_path, GPT2Tokenizer.from_pretrained(tmp_path))


def test_gpt2_with_the_older_lists_of_tokens(tmp_path):
    files = {
        "tokenizer_config.json": {"add_prefix_space": True, "add_eos_token": True},
        "added_tokens.json": {"<end>": 50258, "two words": 50257},
        "special_tokens_map.json": {
            "eos_token": "<end>",
            "pad_token": flagged("<pad>", lstrip=True),
            "additional_special_tokens": ["<extra>"],
        },
    }
    write(tmp_path, gpt2_files() | files)
    assert_same(tmp_path, GPT2Tokenizer.from_pretrained(tmp_path))


def test_qwen_has_its_own_pattern_and_nfc(tmp_path):
    config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "model_max_length": int(1e30),
        "bos_token": None,
        "eos_token": "<|im_end|>",
        "added_tokens_decoder": {
            "50257": flagged("<|im_end|>", special=True, normalized=False),
            "50258": flagged("<think>", special=False, normalized=False, rstrip=True),
        },
    }
    write(tmp_path, gpt2_files() | {"tokenizer_config.json": config})
    assert_same(tmp_path, Qwen2Tokenizer.from_pretrained(tmp_path))


def test_merges_as_an_editor_saves_them(tmp_path):
    files = gpt2_files()
    files["merges.txt"] = "\ufeff".encode() + files["merges.txt"].replace(b"\n", b"\r\n\r\n")
    texts = [*PROSE, "## ### ####"]
    assert encode(write(tmp_path, files), texts) == encode(vocabularies.real_folder("gpt2"), texts)


def mistral_model():
    return real_files("mistral", "tokenizer.model")


def test_a_lone_model_splits_as_sentencepiece_does(tmp_path):
    write(tmp_path, mistral_model())
    assert encode(tmp_path, ["Hello world"], special=True) == [[1, 22557, 1526]]
    texts = [*varied_texts(["[x]"]), *("a" + " " * count + "b" for count in range(40))]
    texts = [text.replace("<unk>", "") for text in texts]  # Which SentencePiece never matches.
    reference = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert encode(tmp_path, texts) == reference.encode(texts)


# TokenizersBackend is what AutoTokenizer takes for Mistral. LlamaTokenizer ranks merges by id and
# not by score, so that it splits indented code otherwise than the model saw it in training.
@pytest.mark.parametrize("legacy", [False, True])
def test_a_model_with_added_tokens(legacy, tmp_path):
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": legacy}
    files = {
        "tokenizer_config.json": config | {"add_eos_token": legacy},
        "added_tokens.json": {"<|im_end|>": 32000, "<|im_start|>": 32001},
        "special_tokens_map.json": {"bos_token": "<s>", "eos_token": "<|im_end|>"},
    }
    write(tmp_path, mistral_model() | files)
    assert_same(tmp_path, TokenizersBackend.from_pretrained(tmp_path))


@pytest.mark.parametrize("add_dummy_prefix", [False, True])
def test_user_defined_pieces_stay_whole(add_dummy_prefix, tmp_path):
    model = sentencepiece_model_pb2.ModelProto.FromString(mistral_model()["tokenizer.model"])
    model.normalizer_spec.add_dummy_prefix = add_dummy_prefix
    for piece in ("[REF]", "\n\n", "▁a▁b"):
        model.pieces.add(piece=piece, type=model.SentencePiece.USER_DEFINED)
    write(tmp_path, {"tokenizer.model": model.SerializeToString()})
    reference = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    rng = random.Random(1)
    parts = ["[REF]", "[RE", "\n", " ", "a", " b", "the", "🦜"]
    texts = ["".join(rng.choices(parts, k=8)) for _ in range(200)]
    ids = encode(tmp_path, texts)
    assert ids == reference.encode(texts)
    assert decode(tmp_path, ids) == texts
