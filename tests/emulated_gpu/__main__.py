"""Runs a command with emulated GPUs in each Python that it starts, and fails if they report a fault."""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from argparse import REMAINDER, ArgumentParser
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path

from tests.emulated_gpu import FAULTS, GPUS, LIBRARY, take_faults

HERE = Path(__file__).parent
TORCH = Path(find_spec("torch").origin).parent
HEADERS = Path(sysconfig.get_path("include"))
PINNED = "2.13."  # It stands on torch's C++ internals.


def obstacle():
    built = run_path(str(TORCH / "version.py"))
    if (
        sys.platform != "linux"
        or not built["__version__"].startswith(PINNED)
        or built["cuda"]
        or built["hip"]
    ):
        return f"it needs Linux and a CPU build of torch {PINNED}x, and this is {built['__version__']}"
    if not shutil.which("g++"):
        return "it needs g++"
    return None if (HEADERS / "Python.h").exists() else f"it needs Python's headers in {HEADERS}"


def build():
    sources = [TORCH / "version.py", Path(__file__), HERE / "kernels.cpp", *sorted(HERE.glob("*.h"))]
    digest = hashlib.sha256(b"".join([bytes(TORCH), *map(Path.read_bytes, sources)])).hexdigest()[:16]
    library = HERE.parent.parent / "build" / f"emulated-gpu-{digest}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", TORCH / "include", "-isystem", HEADERS]
        links = ["-L", TORCH / "lib", f"-Wl,-rpath,{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", *flags, HERE / "kernels.cpp", "-o", partial, *links], check=True)
        partial.replace(library)
    return library


def main():
    parser = ArgumentParser("python -m tests.emulated_gpu", description=__doc__)
    parser.add_argument("--gpus", type=int, choices=range(1, 17), default=4, metavar="N", help="default: 4")
    parser.add_argument("--or-skip", action="store_true", help="succeed where the emulator cannot be built")
    parser.add_argument("command", nargs=REMAINDER, help="with none, it is only built")
    flags = parser.parse_args()
    if reason := obstacle():
        print(f"{'Skipped' if flags.or_skip else 'Cannot run'} the emulated GPU: {reason}.", file=sys.stderr)
        return not flags.or_skip
    with tempfile.NamedTemporaryFile() as faults:
        paths = os.pathsep.join(filter(None, [str(HERE / "startup"), os.environ.get("PYTHONPATH")]))
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ |= {GPUS: str(flags.gpus), LIBRARY: str(build()), FAULTS: faults.name, "PYTHONPATH": paths}
        status = subprocess.call(flags.command) if flags.command else 0
        return take_faults() or status


if __name__ == "__main__":
    sys.exit(main())
