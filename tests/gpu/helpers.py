import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

import purescale as ps
from tests.emulated_gpu.nccl import count_unwaited


def way(name, ranks):
    """Options of `launch`. "processes" use NCCL if there are GPUs enough; "nccl" skips the test if not."""
    if name == "nccl" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    device = {"processes": None, "nccl": "cuda"}.get(name, "cuda:0")
    engine = "simulated" if name == "simulated" else "auto"
    return {"ranks": ranks, "device": device, "engine": engine, "timeout": 120}


each_way = pytest.mark.parametrize("how", ["nccl", "shared", "simulated"])


def launch(fn, *args, how="processes", ranks=2, may_leave_calls=False):
    """A new connection leaves its first call to NCCL in flight, and a step that raises leaves others."""

    def run(backend, *args):
        before, result = count_unwaited(), fn(backend, *args)
        assert may_leave_calls or count_unwaited() == before, "a call to NCCL was never waited for"
        return result

    return ps.launch(run, *args, **way(how, ranks))


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def python(*arguments, env=None):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=env)
