"""Our tokenizer against Hugging Face's `tokenizers`, on the same tokenizer.json."""

import itertools
import json
import random

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers.decoders import Fuse

from tests.text import vocabularies
from tests.text.hard_texts import PROSE, varied_texts
from tests.text.tokenizer_tool import decode, encode


def assert_same_ids(folder, reference, texts, special=False):
    for text, ids in zip(texts, encode(folder, texts, special), strict=True):
        assert ids == reference.encode(text, add_special_tokens=special).ids, ascii(text[:200])


@pytest.fixture(scope="module", params=[*vocabularies.REAL, *vocabularies.VARIANTS])
def vocabulary(request, tmp_path_factory):
    if request.param in vocabularies.REAL:
        folder = vocabularies.real_folder(request.param)
    else:
        base, edits = vocabularies.VARIANTS[request.param]
        folder = vocabularies.write_variant(base, edits, tmp_path_factory.mktemp(request.param))
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    added = sorted(token.content for token in reference.get_added_tokens_decoder().values())
    return folder, reference, varied_texts(added)


def test_ids_match(vocabulary):
    folder, reference, texts = vocabulary
    assert_same_ids(folder, reference, texts)
    assert_same_ids(folder, reference, PROSE, special=True)


def loses_whole_characters(reference, ids, special):
    """Whether a bad run of <0xNN> starts with a good character, which only we keep."""
    added = reference.get_added_tokens_decoder()
    kept = [i for i in ids if special or not (i in added and added[i].special)]
    tokens = [token for token in map(reference.id_to_token, kept) if token is not None]
    for is_byte, run in itertools.groupby(tokens, lambda token: token.startswith("<0x")):
        try:
            bytes(int(token[3:5], 16) for token in run if is_byte).decode()
        except UnicodeDecodeError as error:
            if error.start > 0:
                return True
    return False


@pytest.mark.parametrize("special", [False, True])
def test_decoded_text_matches(vocabulary, special):
    folder, reference, texts = vocabulary
    rng = random.Random(2)
    size = reference.get_vocab_size()
    sequences = encode(folder, texts, special=True)
    sequences += [ids[rng.randrange(len(ids)) :][:8] for ids in sequences if ids]
    # Single bytes have the lowest ids, and added tokens the lowest or the highest.
    pools = [range(300), range(size), range(size - 12, size + 3)]
    sequences += [[rng.choice(rng.choice(pools)) for _ in range(8)] for _ in range(500)]
    sequences += [list(range(start, start + 1000)) for start in range(300, size, 1000)]
    num_compared = 0
    for ids, text in zip(sequences, decode(folder, sequences, special), strict=True):
        expected = reference.decode(ids, skip_special_tokens=not special)
        if text != expected and loses_whole_characters(reference, ids, special):
            continue
        assert text == expected, ids
        num_compared += 1
    assert num_compared > 0.8 * len(sequences)


def test_published_ids():
    expected = {"mistral": [1, 22557, 1526], "llama3": [128000, 9906, 1917], "qwen": [9707, 1879]}
    for name, ids in expected.items():
        assert encode(vocabularies.real_folder(name), ["Hello world"], special=True) == [ids]


BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
PRE_TOKENIZERS = [
    *(
        pre_tokenizers.Split(pattern, behavior, invert)
        for pattern in (".", Regex(r"^a|[\s\d]|b+$"))
        for behavior in BEHAVIORS
        for invert in (False, True)
    ),
    *(
        pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split)
        for scheme in ("always", "first", "never")
        for split in (False, True)
    ),
    pre_tokenizers.Digits(individual_digits=False),
    pre_tokenizers.ByteLevel(add_prefix_space=True),
    pre_tokenizers.Sequence(
        [pre_tokenizers.Split(".", "removed"), pre_tokenizers.Metaspace(prepend_scheme="first")]
    ),
    pre_tokenizers.Sequence([pre_tokenizers.ByteLevel(), pre_tokenizers.Digits()]),
]


@pytest.mark.parametrize("index", range(len(PRE_TOKENIZERS)))
def test_options_that_no_real_vocabulary_here_uses(index, tmp_path):
    rng = random.Random(index)
    alphabet = [*"aab  .1\né", "<t>"]
    corpus = ["".join(rng.choices(alphabet, k=20)) for _ in range(100)]
    texts = ["".join(rng.choices([*alphabet, *"xyz▁"], k=rng.randrange(90))) for _ in range(100)]

    # Trained without the pre-tokenizer, its merges cross every boundary that a mistake could lose.
    tokenizer = Tokenizer(models.BPE())
    special = ["<unk>", "<t>", "<0x7A>"]
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=special, show_progress=False)
    marked = [text.replace(" ", mark) for text in corpus for mark in " ▁Ġ"]
    tokenizer.train_from_iterator(marked, trainer)
    tokenizer.normalizer = normalizers.Replace("é", "ab") if index % 2 else None
    tokenizer.pre_tokenizer = PRE_TOKENIZERS[index]
    tokenizer.post_processor = processors.TemplateProcessing(
        "<t> $A <unk> <t>", special_tokens=[("<unk>", 0), ("<t>", 1)]
    )
    tokenizer.decoder = Fuse()
    spec = json.loads(tokenizer.to_str())
    spec["model"]["unk_token"] = rng.choice(["<unk>", "<unk>", None])
    for flag in ("fuse_unk", "byte_fallback", "ignore_merges"):
        spec["model"][flag] = rng.random() < 0.5
    rng.shuffle(spec["model"]["merges"])
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    assert_same_ids(tmp_path, Tokenizer.from_str(json.dumps(spec)), texts, special=True)
