"""The machine at hand, and the speed that its limits allow."""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from checkout import LOCKSTEP

from benchmark.entrants import engine_flags
from benchmark.processes import MACHINE_LIMITS, THREADS, output
from benchmark.race import Yardstick
from benchmark.work import Load, Shape, arithmetic_bound, bandwidth_bound


@dataclass(frozen=True)
class Machine:
    cpu: str
    kernels: str  # The set that lockstep chooses.

    @staticmethod
    def find(model: Path) -> "Machine":
        facts = dict(re.findall(r"^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
        # A virtual machine's name often leaves out the generation.
        cpu = "{model name} (family {cpu family}, model {model})".format_map(facts)
        command = [
            str(LOCKSTEP),
            "run",
            str(model),
            "--device=cpu",
            "--prompt=Hi",
            "--max-tokens=1",
        ]
        log = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        return Machine(cpu, re.findall(r": cpu, (\w+), ", log)[0])

    def __str__(self) -> str:
        return f"{THREADS} cores of {self.cpu}, `{self.kernels}` kernels"

    def yardstick(self, model: Path, bits: int, load: Load) -> Yardstick:
        shape = Shape.of(json.loads((model / "config.json").read_text()))
        plan = json.loads(output(LOCKSTEP, "plan", model, *engine_flags(bits), "--json"))
        weights_bytes = plan["ranks"][0]["weights_bytes"]

        def measure() -> tuple[dict[str, float], float]:
            if load.is_decode:
                limits = json.loads(output(MACHINE_LIMITS, "bandwidth"))
                return limits, bandwidth_bound(shape, load, weights_bytes, limits["read"])
            limits = json.loads(output(MACHINE_LIMITS, "arithmetic", self.kernels))
            attention_type = "bf16" if self.kernels == "amx" else "fp32"
            return limits, arithmetic_bound(shape, load, bits, limits, attention_type)

        return measure
