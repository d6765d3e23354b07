"""Where things are, and how our programs are started. A bundle is laid out like a checkout."""

import os
import shlex
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from checkout import BUILD, EMULATED, FIXTURES, LOCKSTEP, ROOT, TEST_PROGRAMS

Command = list[str | Path]

RUNTIME = ROOT / "runtime"  # Only a bundle has this: Open MPI, and the shared libraries.
IN_BUNDLE = RUNTIME.is_dir()

MODULE = BUILD / "lib/liblockstep_cuda.so"
DESCRIPTORS = BUILD / "tests/generate.binpb"

LARGE_MODEL = FIXTURES / "configs/llama-3.1-8b"
HUGE_MODEL = FIXTURES / "configs/gemma-3-27b-it"
TINY_MODEL = FIXTURES / "models/llama3"
QUANTIZED_MODELS = FIXTURES / "quantized"


@dataclass(frozen=True)
class Host:
    gpus: list[str]  # Their names.
    emulated: bool

    def describe(self) -> str:
        if self.emulated:
            return "A rehearsal on an emulated GPU: nothing ran on hardware"
        return ", ".join(f"{count} x {name}" for name, count in Counter(self.gpus).items())

    def shares_one_gpu(self, num_ranks: int) -> bool:
        """Whether that many ranks must all run on the first. A rehearsal takes the harder way."""
        return num_ranks > (1 if self.emulated else len(self.gpus))

    def environment(self) -> dict[str, str]:
        """For our programs only: a bundle's libraries must not get in the way of Python's own."""
        variables = dict(os.environ)
        programs = [LOCKSTEP.parent, TEST_PROGRAMS]
        libraries = [EMULATED] if self.emulated else []
        if self.emulated:
            variables.setdefault("LOCKSTEP_EMULATED_ARCH", "89")  # It has FP8 tensor cores.
        if IN_BUNDLE:
            foreign = ("OMPI_", "OPAL_", "PMIX_")  # They would describe another installation.
            variables = {k: v for k, v in variables.items() if not k.startswith(foreign)}
            variables |= {
                "OPAL_DESTDIR": str(RUNTIME),
                # PMIx looks for its plugins by way of both.
                "PMIX_PKGLIBDIR": str(RUNTIME / "pmix"),
                "PMIX_MCA_mca_base_component_path": str(RUNTIME / "pmix"),
                "HWLOC_PLUGINS_PATH": str(RUNTIME / "none"),
                "OMPI_MCA_plm": "isolated",  # The default looks for ssh, even on one host.
                "OMPI_MCA_btl_vader_single_copy_mechanism": "none",  # Containers forbid it.
            }
            programs.append(RUNTIME / "bin")
            # cuBLASLt and NCCL may be nowhere but in the packages that came with PyTorch.
            from_pip = [folder for site in sys.path for folder in Path(site).glob("nvidia/*/lib")]
            libraries += [RUNTIME / "lib", *from_pip]
        variables.setdefault("PATH", os.defpath)
        for name, folders in (("PATH", programs), ("LD_LIBRARY_PATH", libraries)):
            variables[name] = ":".join(filter(None, [*map(str, folders), variables.get(name)]))
        return variables

    def run(self, command: Command) -> tuple[int, str]:
        """The exit code and stdout. All output is also printed as it comes, for the log."""
        print("$", shlex.join(map(str, command)))
        lines = []
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, env=self.environment(), text=True, errors="replace"
        ) as process:
            for line in process.stdout or ():
                print(line, end="")
                lines.append(line)
        return process.returncode, "".join(lines)

    def output(self, command: Command) -> str:
        code, output = self.run(command)
        if code != 0:
            raise RuntimeError(f"{Path(command[0]).name} exited with {code}")
        return output
