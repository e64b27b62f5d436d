"""A device named `cuda` on torch's CPU build, which checks streams and computes with the CPU's kernels.

It is no GPU, and its times mean nothing. docs/contributing.md says what it can show.
"""

import os
import traceback
from pathlib import Path

GPUS, LIBRARY, FAULTS = "EMULATED_GPUS", "EMULATED_GPU_LIBRARY", "EMULATED_GPU_FAULTS"


def is_in_use():
    return LIBRARY in os.environ


def report(fault):
    """Faults go to a file, since they happen in other processes, and in destructors, which cannot raise."""
    frames = [frame for frame in traceback.extract_stack() if not _is_scaffolding(frame.filename)]
    with open(os.environ[FAULTS], "a") as file:
        file.write(f"{fault}\n{''.join(traceback.format_list(frames[-6:]))}\n")


def take_faults():
    """What was reported since the last time."""
    with open(os.environ[FAULTS], "a+") as file:
        file.seek(0)
        faults = file.read()
        file.truncate(0)
    return faults


def _is_scaffolding(filename):
    return "site-packages" in filename or Path(filename).parent == Path(__file__).parent
