"""Where things are in the checkout and its build, which $LOCKSTEP_BUILD_DIR may name."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests/fixtures"

BUILD = Path(os.environ.get("LOCKSTEP_BUILD_DIR") or ROOT / "build").resolve()
LOCKSTEP = BUILD / "bin/lockstep"
WORKER = BUILD / "bin/lockstep-worker"
TEST_PROGRAMS = BUILD / "tests/bin"
EMULATED = BUILD / "tests/emulated"  # NVIDIA's libraries, for a host with no GPU.
