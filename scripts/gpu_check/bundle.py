"""Packs the check for a host with no network, compiler, gRPC or MPI.

The host supplies NVIDIA's libraries, and a glibc and a libstdc++ at least as new as this one's.
"""

import re
import subprocess
import tarfile
from collections.abc import Iterable
from pathlib import Path

from checkout import BUILD, EMULATED, LOCKSTEP, ROOT, WORKER

from gpu_check import host, kernels

NAME = "lockstep-gpu-check"
MAX_BYTES = 50 << 20

HOSTS_OWN = re.compile(
    r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|util|gcc_s|stdc\+\+|cuda|cudart|cublas.*|nccl))\.so"
)
# Plugins for fabrics, schedulers, files and OpenSHMEM: one host needs none, and they bring many
# more libraries.
UNUSED_PLUGINS = re.compile(
    r"ofi|psm|ucx|openib|slurm|gridengine|flux|jsm|rsh|netlink|treematch|monitoring|dbg"
    r"|mca_(atomic|memheap|scoll|spml|sshmem|io|fs|fbtl|fcoll|sharedfp)_"
)


class CannotPack(Exception):
    pass


def _files(folder: Path) -> list[Path]:
    return [p for p in folder.rglob("*") if p.is_file() and "__pycache__" not in p.parts]


def _libraries(binaries: Iterable[Path]) -> dict[str, Path]:
    """All that they load when they start, by name."""
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    found = re.findall(r"^\t(\S+) => (.+?)(?: \(0x\w+\))?$", listing, re.MULTILINE)
    libraries = {name: Path(path) for name, path in found if not HOSTS_OWN.match(name)}
    if missing := [name for name, path in libraries.items() if not path.is_file()]:
        raise CannotPack(f"this host itself lacks {', '.join(missing)}")
    return libraries


def _runtime(our_binaries: list[Path]) -> dict[Path, Path]:
    """Open MPI's own files keep their paths, below the folder that OPAL_DESTDIR names."""
    listing = subprocess.check_output(["ompi_info", "--path", "all", "--parsable"], text=True)
    folders = {name: Path(path) for name, path in re.findall(r"path:(\w+):(.*)", listing)}
    mpirun = folders["bindir"] / "mpirun"
    if not (folders["bindir"] / "orted").exists():
        raise CannotPack("only Open MPI 4 can be packed; build with Debian 12's packages")

    def plugins_in(folder: Path) -> list[Path]:
        return [path for path in folder.glob("*.so") if not UNUSED_PLUGINS.search(path.name)]

    plugins = plugins_in(folders["pkglibdir"])
    pmix = _libraries(plugins).get("libpmix.so.2")
    pmix_plugins = plugins_in(pmix.resolve().parent / "pmix") if pmix else []
    libraries = _libraries([*our_binaries, mpirun, *plugins, *pmix_plugins])
    return (
        {Path("bin/mpirun"): mpirun}
        | {Path("lib", name): path for name, path in libraries.items()}
        | {Path("pmix", path.name): path for path in pmix_plugins}
        | {path.relative_to("/"): path for path in plugins + _files(folders["pkgdatadir"])}
    )


def _contents() -> dict[Path, Path]:
    """The source of each path in the bundle."""
    binaries = [LOCKSTEP, WORKER, host.MODULE, *EMULATED.glob("*.so")]
    binaries += [*kernels.WRAPPERS, *kernels.TESTS, *kernels.BENCHMARK]
    if missing := [path for path in binaries if not path.exists()]:
        raise CannotPack(f"{missing[0]} is missing; run scripts/build --tests")
    scripts = ROOT / "scripts"
    sources = [
        scripts / "gpu-check",
        scripts / "checkout.py",
        scripts / "random_models.py",
        scripts / "tiny_models.py",
        *_files(scripts / "gpu_check"),
    ]
    for folder in host.TINY_MODEL, host.LARGE_MODEL, host.HUGE_MODEL, host.QUANTIZED_MODELS:
        sources += _files(folder)
    return (
        {path.relative_to(ROOT): path for path in sources}
        | {"build" / path.relative_to(BUILD): path for path in [*binaries, host.DESCRIPTORS]}
        | {host.RUNTIME.name / name: path for name, path in _runtime(binaries).items()}
    )


def pack(archive: Path) -> None:
    if host.IN_BUNDLE:
        raise CannotPack("this is a bundle already; make one in a checkout")
    contents = _contents()
    with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
        for name, path in sorted(contents.items()):
            tar.add(path, NAME / name)
        tar.dereference = False  # The emulated driver's libraries must stay links to the module.
        for link in EMULATED.glob("*.so.1"):
            tar.add(link, Path(NAME, "build", link.relative_to(BUILD)))
    size = archive.stat().st_size
    if size > MAX_BYTES:
        raise CannotPack(f"{archive} has {size / 2**20:.1f} MiB; the limit is {MAX_BYTES >> 20}")
    print(f"{archive} has {size / 2**20:.1f} MiB. Unpack it, and run {NAME}/scripts/gpu-check")
