"""Texts on which tokenizers tend to disagree."""

import functools
import random
import unicodedata
from pathlib import Path

from checkout import ROOT

PROSE = [
    "",
    " ",
    "Hello world",
    " Hello  world!\n",
    "I'm sure they'LL say it'ſ 'twas 3.14159, or 1234567 ½ ²³ Ⅷ ٣٤٥.",
    "def f(x):\n\tif x <= 0:\r\n        return {'a': [1, 2]}  # done\n\n\n",
    "北京是中国的首都。日本語のテキスト、カタカナ。한국어 문장입니다. 𠮷野家",
    "Привет, мир! Γειά σου. مرحبا بالعالم שָׁלוֹם नमस्ते दुनिया สวัสดีครับ",
    "👩‍👩‍👧‍👦 🇯🇵 👍🏽 ❤️ 🫠🦜",
    "cafe\u0301 café \u212b \u1100\u1161\u11a8 \uac00\u11a7 q\u0307\u0323 \u0958 \u0344",
    "a\u00a0b \u180e\u180e c\u2028\u3000\u0085 d\u200b\ufeff\x1c\x1f e\x00\x04\x7f \ufffd",
    "▁ marks ▁▁of▁ its own Ġ Ċ <0x41>",
    "sing ing, ing_ 1ing éing ing\u0301 Ⓐing a word  word. sword two words <ab>c <a b>c",
]
# Words too long to merge by scanning.
RUNS = [unit * 3000 + "x" for unit in (" ", "\n", " \n", "a", "9", "的", "=", "\u0301\u0323")]
FRAGMENTS = [*" \n\t\r'._-1aZé▁中🦜\u0301\u00a0\u3000", "  ", "'s", "'RE", "the", " the", "123"]


@functools.cache
def characters():
    """By category, the characters that both sides' versions of Unicode know: see tokenizer.h."""

    def is_settled(character):
        is_normalized = unicodedata.combining(character) or unicodedata.decomposition(character)
        if is_normalized or unicodedata.unidata_version != "14.0.0":
            return unicodedata.ucd_3_2_0.category(character) != "Cn"
        return True

    groups = {}
    for character in map(chr, range(0x30000)):
        category = unicodedata.category(character)
        if category not in ("Cn", "Cs") and is_settled(character):
            groups.setdefault(category, []).append(character)
    return list(groups.values())


def varied_texts(added_tokens):
    rng = random.Random(1)
    source = (ROOT / "worker/text/bpe.cc").read_text()
    texts = [*PROSE, *RUNS, source, Path(__file__).read_text()]
    draws = [
        lambda: rng.choice(FRAGMENTS),
        lambda: rng.choice(added_tokens),
        lambda: rng.choice(added_tokens)[: rng.randrange(1, 5)],
        lambda: rng.choice(rng.choice(characters())),
        lambda: rng.choice(PROSE)[rng.randrange(20) :][:12],
    ]
    for _ in range(600):
        mix = rng.choices(draws, [rng.random() ** 2 for _ in draws], k=rng.randrange(1, 30))
        texts.append("".join(draw() for draw in mix))
    return texts
