"""The float models that the tools quantize."""

import string
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import random_models
import torch
from tiny_models import BOS, EOS, PAD, SPECIAL_TOKENS, Config, gpt2_sizes, opt_sizes, sizes
from tokenizers import Tokenizer, decoders, models, processors

VOCAB_SIZE = 64
CONTEXT = 100  # Where positions are learned.
RUN = 32  # The smallest group that any of the formats uses.


@dataclass(frozen=True)
class Source:
    config: Config
    dtype: torch.dtype = torch.bfloat16
    zero_row: bool = False  # Row 5 of the first up_proj.
    kept_as: str | None = None  # A folder of tests/fixtures/quantized_sources.


def decoder(
    family: str,
    *,
    hidden: int = 128,
    heads: int = 3,
    kv: int = 1,
    d: int = 64,
    ffn: int = 256,
    layers: int = 1,
    **others: Any,
) -> Config:
    shape = sizes(layers=layers, hidden=hidden, heads=heads, kv=kv, d=d, ffn=ffn, vocab=VOCAB_SIZE)
    return {"model_type": family, **shape, "tie_word_embeddings": True, **others}


def opt(**others: Any) -> Config:
    shape = opt_sizes(layers=1, hidden=96, heads=3, ffn=128, vocab=VOCAB_SIZE)
    return {"model_type": "opt", **shape, "max_position_embeddings": CONTEXT, **others}


def gpt2() -> Config:
    shape = gpt2_sizes(layers=1, hidden=72, heads=3, vocab=VOCAB_SIZE)
    return {"model_type": "gpt2", **shape, "n_positions": CONTEXT}


def random_tokens(*shape: int) -> torch.Tensor:
    return torch.randint(len(SPECIAL_TOKENS), VOCAB_SIZE, shape)


def roughen(weight: torch.Tensor) -> None:
    """Gives neighbouring groups and blocks unlike scales and zero points, at the same norm."""
    rows, columns = weight.shape

    def noise(height: int, width: int) -> torch.Tensor:
        tiles = torch.randn(-(-rows // height), -(-columns // width))
        return tiles.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]

    rough = weight + 0.5 * weight.std() * noise(1, RUN)
    rough *= (0.3 * (noise(1, RUN) + noise(1, columns) + noise(128, 128))).exp()
    # Rows of one sign take the lowest and the highest zero point.
    rough[1] = rough[1].abs()
    rough[2] = -rough[2].abs()
    weight.copy_(rough * weight.norm() / rough.norm())


def write_tokenizer(folder: Path) -> None:
    characters = string.ascii_lowercase + string.digits + " \n" + string.punctuation
    tokens = [*SPECIAL_TOKENS, *characters][:VOCAB_SIZE]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|bos|> $A", special_tokens=[("<|bos|>", BOS)]
    )
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    random_models.write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "pad_token": SPECIAL_TOKENS[PAD],
            "bos_token": SPECIAL_TOKENS[BOS],
            "eos_token": SPECIAL_TOKENS[EOS],
        },
    )


def write_source(folder: Path, source: Source, seed: str) -> None:
    torch.manual_seed(zlib.crc32((source.kept_as or seed).encode()))
    folder.mkdir(parents=True, exist_ok=True)
    random_models.write_json(folder / "config.json", source.config)
    model = random_models.AUTO_MODEL.from_config(random_models.load_config(folder))
    random_models.randomize(model)
    layers = next(m for m in model.get_decoder().children() if isinstance(m, torch.nn.ModuleList))
    for module in layers.modules():
        if isinstance(module, torch.nn.Linear):
            roughen(module.weight)
    if source.zero_row:
        layers[0].mlp.up_proj.weight[5] = 0
    model.to(source.dtype).save_pretrained(folder)
    write_tokenizer(folder)
