#!/usr/bin/env python3
"""Writes tests/fixtures/pytorch: one small state dict, in each form that torch.save can give it.

  safetensors/  the reference: every tensor, dense
  zip/          as PyTorch writes it since 1.6
  legacy/       as it did before
  protocol4/    with a newer pickle protocol than the default
  shards/       in two files, one of each container, and an index
  zip64/        with the fields that only an archive of over 4 GiB needs
  refused/      files that are not plain state dicts

Needs torch and safetensors.
"""

import json
import shutil
import zipfile
from collections import OrderedDict
from fractions import Fraction
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from checkout import FIXTURES
from safetensors.torch import save_file

FOLDER = FIXTURES / "pytorch"
WEIGHTS = "pytorch_model.bin"
DTYPES = (
    "bfloat16 float16 float64 complex64 bool uint8 int8 int16 int32 int64 uint16 uint32 uint64"
    " float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
)


def make_state() -> dict[str, Any]:
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        OrderedDict(embedding=torch.nn.Embedding(5, 3), head=torch.nn.Linear(3, 5))
    )
    model.head.weight = model.embedding.weight
    state: dict[str, Any] = model.state_dict()
    fused = torch.randn(9, 4).half()
    state.update(
        parameter=torch.nn.Parameter(torch.randn(2, 2)),
        scalar=torch.tensor(7),
        empty=torch.zeros(3, 0),
        rows=fused[3:6],
        columns=fused[:, 1:3],
        column=fused[:, 2],
        transposed=fused.t(),
        expanded=torch.arange(4).expand(3, 4),
        permuted=torch.randn(2, 3, 4).permute(2, 0, 1),
        long=torch.randint(256, (300,), dtype=torch.uint8)[260:],
        late_view=torch.randint(999, (4, 3)).to(torch.uint16)[1:].t(),
        extra_state={"version": None},
    )
    state.update(
        (name, (torch.rand(2, 3) * 99).to(getattr(torch, name))) for name in DTYPES.split()
    )
    return state


def place(name: str) -> Path:
    (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
    return FOLDER / name


def save(value: Any, name: str, *, zipped: bool = True, protocol: int = 2) -> Path:
    torch.save(value, place(name), _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    return FOLDER / name


def repack(source: Path, name: str, compression: int = zipfile.ZIP_STORED) -> None:
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(place(name), "w") as new:
        new.comment = b"repacked"
        for member in old.namelist():
            new.writestr(zipfile.ZipInfo(member), old.read(member), compression)


def save_shards(tensors: dict[str, Any]) -> None:
    weight_map: dict[str, str] = {}
    for number in (1, 2):
        shard = f"pytorch_model-{number:05}-of-00002.bin"
        names = list(tensors)[number - 1 :: 2]
        save({name: tensors[name] for name in names}, f"shards/{shard}", zipped=number == 1)
        weight_map |= dict.fromkeys(names, shard)
    index = json.dumps({"weight_map": weight_map}, indent=2)
    place(f"shards/{WEIGHTS}.index.json").write_text(index + "\n")


def save_refused() -> None:
    tensor = torch.ones(2)
    save({"weight": tensor, "ratio": Fraction(1, 3)}, "refused/fraction.bin")
    save({"ratio": Fraction(1, 3)}, "refused/fraction_legacy.bin", zipped=False, protocol=4)
    save(torch.nn.Linear(1, 1), "refused/module.bin")
    save({"model": {"weight": tensor}, "epoch": 3}, "refused/nested.bin")
    save({"weight": torch.ones(2, dtype=torch.complex64).conj().imag}, "refused/negated.bin")
    repack(save(tensor, "refused/tensor.bin"), "refused/compressed.bin", zipfile.ZIP_DEFLATED)


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    state = make_state()
    tensors = {name: value for name, value in state.items() if torch.is_tensor(value)}
    dense = {name: value.detach().contiguous().clone() for name, value in tensors.items()}
    save_file(dense, place("safetensors/model.safetensors"))

    zipped = save(state, f"zip/{WEIGHTS}")
    save(state, f"legacy/{WEIGHTS}", zipped=False)
    save(state, f"protocol4/{WEIGHTS}", protocol=4)
    with mock.patch("zipfile.ZIP64_LIMIT", 16):
        repack(zipped, f"zip64/{WEIGHTS}")
    save_shards(tensors)
    save_refused()


if __name__ == "__main__":
    main()
