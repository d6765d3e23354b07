"""Writes the tiny quantized checkpoints in tests/fixtures/quantized, each by its format's own tool.

A folder holds the tool's config.json and model.safetensors, a tokenizer for lower-case text, and:

reference.safetensors
  As in tests/fixtures/models, from plain transformers on the decoded weights. Activations are never
  quantized, whatever the config asks for.

decoded.json
  Maps each quantized module, named as in the checkpoint, to its [N, K] matrix as the tool's own
  code decodes it, with the scales widened to fp32 first. An entry has "shape", and either

    sha256     of the matrix as row-major, little-endian fp32, with +0.0 for -0.0. Each weight is
               fp32(value of the code - zero point) * fp32(scale), rounded once.

  or, where the tool rounds more than once (bitsandbytes' int8 and its double quantization),

    positions  some indices n * K + k
    values     the fp32 weights there
    row_sums   of all N rows, added in fp64 and rounded to fp32

tests/fixtures/quantized_sources/bnb is the float model that bnb_nf4 and bnb_fp4 were packed from.

The tools' pins clash, so each needs a virtual environment with torch==2.13.0 and:

  awq, bnb, fp8       transformers==5.27.1 bitsandbytes==0.50.2 accelerate datasets zstandard,
                      then --no-deps autoawq==0.2.9
  compressed_tensors  llmcompressor==0.15.0
  act_order           llmcompressor==0.13.0
  gptq                transformers==5.27.1 accelerate datasets defuser device-smi logbar ninja
                      pillow pypcre threadpoolctl tokenicer torchao, then --no-deps gptqmodel==7.7.0

None needs a GPU. From scripts/, run: python -m record_quantized TOOL
"""

import argparse
import importlib

import torch
from random_models import set_up

from record_quantized.fixture import record

TOOLS = ["awq", "bnb", "compressed_tensors", "act_order", "fp8", "gptq"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tool", choices=TOOLS)
    parser.add_argument("--only", metavar="NAME", help="record just this fixture")
    arguments = parser.parse_args()
    set_up(num_threads=1)
    torch.compiler.set_stance("force_eager")
    tool = importlib.import_module(f"record_quantized.{arguments.tool}")
    if arguments.only not in (None, *tool.RECIPES):
        parser.error(f"--only must be one of {', '.join(tool.RECIPES)}")
    for name, recipe in tool.RECIPES.items():
        if arguments.only in (None, name):
            record(name, recipe, tool)


if __name__ == "__main__":
    main()
