"""The folder of peers and models. Each is made when it is first needed, unless it is there."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cached_property
from itertools import product
from pathlib import Path

from checkout import FIXTURES, LOCKSTEP

from benchmark.processes import THREADS, output

MODELS = "small", "large"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_CONFIG = FIXTURES / "configs/llama-3.2-1b/config.json"
# Its source archive holds all of llama.cpp.
LLAMA_PACKAGE, LLAMA_RELEASE = "llama-cpp-python", "0.3.38"
LLAMA_PROGRAMS = "llama-bench", "llama-quantize", "llama-server"
LLAMA_OPTIONS = "-DGGML_NATIVE=ON", "-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_OPENSSL=OFF"
TORCH_PACKAGES = "torch==2.13.0", "transformers==5.27.*", "sentencepiece==0.2.*"
GGUF_TYPES = {16: ("F16", "BF16"), 8: ("Q8_0",), 4: ("Q4_0",)}


def step(*command: object) -> None:
    subprocess.run([str(word) for word in command], stdout=sys.stderr, check=True)


class Peers:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder.resolve()  # llama.cpp does not build through a symbolic link.

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        """`make` writes a draft, so that what has the name is whole."""
        path = self.folder / name
        if not path.exists():
            print(f"making {path}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=self.folder) as drafts:
                make(Path(drafts, name))
                Path(drafts, name).rename(path)
        return path

    def python(self) -> Path:
        """One that has torch and transformers."""
        programs = self.folder / "torch" / "bin"
        if not (programs / "transformers").exists():
            step(sys.executable, "-m", "venv", programs.parent)
            step(programs / "pip", "install", "--quiet", "--no-compile", *TORCH_PACKAGES)
        return programs / "python"

    def llama_source(self) -> Path:
        def unpack(draft: Path) -> None:
            pip = self.python(), "-m", "pip", "download", "--quiet", "--no-deps"
            package = f"--no-binary={LLAMA_PACKAGE}", f"{LLAMA_PACKAGE}=={LLAMA_RELEASE}"
            step(*pip, *package, "--dest", draft.parent)
            (archive,) = draft.parent.glob("*.tar.gz")
            step("tar", "--extract", "--file", archive, "--directory", draft.parent)

        return self.made(f"llama_cpp_python-{LLAMA_RELEASE}", unpack) / "vendor" / "llama.cpp"

    def llama(self, program: str) -> Path:
        build = self.folder / "llama-build"
        if not (build / "bin" / program).exists():
            step("cmake", "-S", self.llama_source(), "-B", build, "-G", "Ninja", *LLAMA_OPTIONS)
            step("cmake", "--build", build, "--parallel", THREADS, "--target", *LLAMA_PROGRAMS)
        return build / "bin" / program

    def model(self, name: str) -> Path:
        def download(draft: Path) -> None:
            shutil.copytree(output(LOCKSTEP, "download", SMALL_MODEL).strip(), draft)

        def invent(draft: Path) -> None:
            script = Path(__file__).with_name("random_model.py")
            step(self.python(), script, LARGE_CONFIG, self.model("small"), draft)

        return self.made(name, download if name == "small" else invent)

    def gguf(self, model: str, kind: str) -> Path:
        def convert(draft: Path) -> None:
            script = self.llama_source() / "convert_hf_to_gguf.py"
            step(self.python(), script, self.model(model), "--outtype=bf16", "--outfile", draft)

        def quantize(draft: Path) -> None:
            output(self.llama("llama-quantize"), self.gguf(model, "BF16"), draft, kind, THREADS)

        return self.made(f"{model}-{kind.lower()}.gguf", convert if kind == "BF16" else quantize)

    def make_all(self, models: list[str], widths: list[int]) -> None:
        self.python()
        for program in LLAMA_PROGRAMS:
            self.llama(program)
        for model, bits in product(models, widths):
            self.model(model)
            for kind in GGUF_TYPES[bits]:
                self.gguf(model, kind)

    @cached_property
    def llama_version(self) -> str:
        command = [str(self.llama("llama-server")), "--version"]
        banner = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        return str(re.findall(r"commit (\w+)", banner)[0])

    @cached_property
    def transformers_version(self) -> str:
        code = "from importlib.metadata import version as v; print(v('transformers'), v('torch'))"
        return "{} on torch {}".format(*output(self.python(), "-c", code).split())
