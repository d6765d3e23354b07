"""Runs a tool on a float model, and records what tests compare with."""

import hashlib
import json
import shutil
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import random_models
import torch
from checkout import FIXTURES
from safetensors.torch import load_file, save_file
from tiny_models import BOS, Config

from record_quantized.source import VOCAB_SIZE, Source, random_tokens, write_source, write_tokenizer

Tensors = dict[str, torch.Tensor]

NUM_TOKENS = 80
NUM_SAMPLES = 200
KEPT_FILES = ["config.json", "quantize_config.json", "model.safetensors"]
# Of the logits' deviation. Rounding to 4 bits stays under it; a misread matrix does not.
MAX_DRIFT = 0.5


@dataclass(frozen=True)
class Recipe:
    source: Source
    options: Config  # The tool's own.


@dataclass(frozen=True)
class Decoded:
    weight: torch.Tensor
    rounded_once: bool = True


class Tool(Protocol):
    PACKAGES: list[str]

    def pack(self, source: Path, options: Config, folder: Path) -> None: ...

    def decode(self, folder: Path, tensors: Tensors) -> dict[str, Decoded]: ...


def modules_with(suffix: str, tensors: Tensors) -> dict[str, Tensors]:
    """The modules that have a tensor of this name, each with all of its tensors."""
    modules = [name.removesuffix(f".{suffix}") for name in tensors if name.endswith(f".{suffix}")]
    return {
        module: {
            name.removeprefix(f"{module}."): tensor
            for name, tensor in tensors.items()
            if name.startswith(f"{module}.")
        }
        for module in sorted(modules)
    }


def quantization_config(folder: Path) -> Config:
    config: Config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return config


def shortest(values: torch.Tensor) -> list[float]:
    return [float(str(value)) for value in values.float().numpy()]


def describe(decoded: Decoded) -> Config:
    assert decoded.weight.dtype == torch.float32 and decoded.weight.isfinite().all()
    weight = decoded.weight + 0.0  # Turns -0.0 into +0.0.
    if decoded.rounded_once:
        digest = hashlib.sha256(weight.numpy().astype("<f4").tobytes()).hexdigest()
        return {"shape": weight.shape, "sha256": digest}
    positions = torch.randperm(weight.numel())[:NUM_SAMPLES].sort().values
    return {
        "shape": weight.shape,
        "positions": positions.tolist(),
        "values": shortest(weight.flatten()[positions]),
        "row_sums": shortest(weight.double().sum(1)),
    }


def write_decoded_json(folder: Path, decoded: dict[str, Decoded]) -> None:
    lines = [
        f'"{module}":{json.dumps(describe(matrix), separators=(",", ":"))}'
        for module, matrix in decoded.items()
    ]
    (folder / "decoded.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_float_twin(twin: Path, folder: Path, decoded: dict[str, Decoded]) -> None:
    """The checkpoint with its decoded matrices in place of the packed ones."""
    twin.mkdir()
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    random_models.write_json(twin / "config.json", config)
    packed = tuple(f"{module}." for module in decoded)
    tensors = {
        name: tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
        if name.endswith(".bias") or not name.startswith(packed)
    }
    for module, each in decoded.items():
        # Tools turn GPT-2's Conv1D modules into linear ones.
        weight = each.weight.T if config["model_type"] == "gpt2" else each.weight
        tensors[f"{module}.weight"] = weight.contiguous()
    save_file(tensors, twin / "model.safetensors")


def run(folder: Path, token_ids: torch.Tensor, dtype: torch.dtype = torch.float32) -> Any:
    model, report = random_models.AUTO_MODEL.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model(token_ids[None], use_cache=False).logits[0]


def keep(written: Path, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name in KEPT_FILES:
        if (written / name).exists():
            shutil.copyfile(written / name, folder / name)
    write_tokenizer(folder)


def record(name: str, recipe: Recipe, tool: Tool) -> None:
    folder = FIXTURES / "quantized" / name
    with tempfile.TemporaryDirectory() as scratch:
        source, packed, twin = (Path(scratch, part) for part in ("source", "packed", "twin"))
        write_source(source, recipe.source, seed=name)
        token_ids = random_tokens(NUM_TOKENS)
        token_ids[:3] = torch.tensor([BOS, VOCAB_SIZE - 1, 0])
        if recipe.source.kept_as:
            keep(source, FIXTURES / "quantized_sources" / recipe.source.kept_as)

        tool.pack(source, recipe.options, packed)
        keep(packed, folder)
        decoded = tool.decode(folder, load_file(folder / "model.safetensors"))
        write_decoded_json(folder, decoded)

        write_float_twin(twin, folder, decoded)
        logits = run(twin, token_ids)
        reference = {
            "token_ids": token_ids.int(),
            "logits": logits,
            "bfloat16_logits": run(twin, token_ids, torch.bfloat16),
        }
        packages = [*tool.PACKAGES, "transformers", "torch"]
        versions = ", ".join(f"{package} {version(package)}" for package in packages)
        save_file(reference, folder / "reference.safetensors", metadata={"recorded_with": versions})
        drift = (logits - run(source, token_ids)).std() / logits.std()

    print(f"{name}: {len(decoded)} quantized matrices move the logits by {drift:.1%}")
    if not drift < MAX_DRIFT:
        raise SystemExit(f"{name} is too far from its float model to have been decoded rightly")
