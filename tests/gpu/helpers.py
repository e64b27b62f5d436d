import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

import purescale as ps


def way(name, ranks):
    """Options of `launch`. "processes" use NCCL if there are GPUs enough; "nccl" skips the test if not."""
    if name == "nccl" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    device = {"processes": None, "nccl": "cuda"}.get(name, "cuda:0")
    engine = "simulated" if name == "simulated" else "auto"
    return {"ranks": ranks, "device": device, "engine": engine, "timeout": 120}


each_way = pytest.mark.parametrize("how", ["nccl", "shared", "simulated"])


def launch(fn, *args, how="processes", ranks=2):
    return ps.launch(fn, *args, **way(how, ranks))


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def python(*arguments, env=None):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=env)
