"""Training on real processes, when a rank fails somewhere in a step, and when it goes on for long."""

import gc
import json
import linecache
import os
import random
import signal
import sys
import time
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import purescale as ps
from tests.comm.test_launching import is_running, long_grace  # noqa: F401
from tests.jobs import Block, Job, Plan, lay_out, optimizer_of, rows_of

pytestmark = pytest.mark.skipif(not Path("/proc/self").exists(), reason="reads /proc")
UPDATES = 4


def pipelined(kind, devices, data=1, **options):
    schedule = ps.schedule_microbatches(kind, devices=devices, microbatches=2, **options)
    return Plan({"pipe": devices, "data": data}, (2,) * data, zero=2, schedule=schedule)


DENSE, THREE = Job(clip="norm", tied=True), Plan({"data": 3}, (2, 2, 2), microbatches=2, units=Block)
MODES = {
    **{f"zero{zero}": (DENSE, THREE._replace(zero=zero)) for zero in range(4)},
    "offload": (DENSE, THREE._replace(offload=True)),
    "pipeline": (DENSE, pipelined("zb_h1", 2, data=2)),
    "asynchronous": (Job(), pipelined("ampnet", 3, updates=UPDATES)),
    "experts": (Job(top_k=2), Plan({"data": 2, "expert": 2}, (2,) * 4)),
}


def steps_of(backend, job, plan):
    """Each `next` makes a step, or one call of an asynchronous pipeline."""
    mesh = backend.mesh(**plan.mesh)
    params, grad_fn = lay_out(job, plan, mesh)
    opt, batch = optimizer_of(job), rows_of(plan, mesh.along("data", "expert").rank, 0)
    state = opt.init(params)
    while True:
        if plan.schedule and plan.schedule.updates:
            params, state, _ = grad_fn.train_async(opt, params, state, [batch] * UPDATES, donate=True)
        else:
            _, grads = (grad_fn.value_and_grad if plan.schedule else grad_fn)(params, batch)
            params, state = ps.step(opt, params, state, grads, mesh, donate=True)
        yield


def fail():
    raise FloatingPointError("planted")


FAULTS = {
    "raises": (fail, "raised FloatingPointError: planted"),
    "killed": (lambda: signal.raise_signal(signal.SIGKILL), "was killed by SIGKILL"),
    "stopped": (lambda: signal.raise_signal(signal.SIGSTOP), "was stopped"),
}


def strike_during(steps, fraction, fault):
    """Count one step's calls of tensor methods, and strike that far into the next."""
    calls, target = 0, None

    def watch(frame, event, called):
        nonlocal calls
        if event == "c_call" and isinstance(getattr(called, "__self__", None), torch.Tensor):
            calls += 1
            if calls == target:
                fault()

    sys.setprofile(watch)
    next(steps)
    target = calls + 1 + int(fraction * calls)


QUICK = {
    ("zero3", "raises", "shared"),
    ("pipeline", "killed", "gloo"),
    ("asynchronous", "stopped", "shared"),
    ("experts", "raises", "gloo"),
}
MATRIX = [(mode, fault, way) for mode in MODES for fault in FAULTS for way in ("shared", "gloo")]


@pytest.fixture(scope="module")
def launched_before():
    """A process's first launch opens two descriptors that later launches reuse."""
    ps.launch(lambda backend: None, ranks=1, device="cpu")


@pytest.mark.usefixtures("launched_before", "long_grace")
@pytest.mark.parametrize(
    ("mode", "fault", "way"),
    [pytest.param(*case, marks=[] if case in QUICK else pytest.mark.exhaustive) for case in MATRIX],
)
def test_every_other_rank_raises_and_nothing_is_left(mode, fault, way, tmp_path):
    (job, plan), (cause, words) = MODES[mode], FAULTS[fault]
    chance = random.Random(mode + fault + way)
    victim, fraction = chance.randrange(plan.ranks), chance.random()
    options = {"device": "cpu", "shared_memory": way == "shared"}
    timeout = 10 if fault == "stopped" else 120

    def run(backend):
        def note(error=""):
            facts = {"time": time.monotonic(), "error": error, "pids": [os.getpid(), os.getppid()]}
            (tmp_path / str(backend.rank)).write_text(json.dumps(facts))

        # A first step imports much of torch, which on a busy machine takes longer than the timeout.
        patient = ps.connect(timeout=120, **options)
        next(steps_of(patient, job, plan))
        patient.barrier()
        steps = steps_of(backend, job, plan)
        next(steps)
        try:
            if backend.rank == victim:
                strike_during(steps, fraction, lambda: (note(), cause()))
            for _ in range(5 if backend.rank == victim else 6):
                next(steps)
        except ps.CollectiveError as error:
            note(str(error))
            raise

    files = len(os.listdir("/proc/self/fd"))
    with pytest.raises(ps.CollectiveError, match=f"^rank {victim} {words}"):
        ps.launch(run, ranks=plan.ranks, timeout=timeout, **options)
    notes = [json.loads((tmp_path / str(rank)).read_text()) for rank in range(plan.ranks)]
    assert min(notes, key=lambda note: note["time"]) is notes[victim]
    others = [note["error"] for note in notes if note is not notes[victim]]
    assert fault == "stopped" or all(error.startswith("Lost the connection") for error in others)
    assert not any(is_running(pid) for note in notes for pid in note["pids"])
    assert len(os.listdir("/proc/self/fd")) <= files


def usage():
    linecache.clearcache()  # It holds the files of the stacks that heartbeats have shown.
    gc.collect()
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return {
        "files": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "blocks": sys.getallocatedblocks(),
        "bytes": (resident - shared) * os.sysconf("SC_PAGE_SIZE"),
    }


LONG = {
    "sharded": (Job(top_k=2, clip="norm"), Plan({"expert": 2}, (2, 2), units=Block), True),
    "pipelined": (DENSE, pipelined("zb_h1", 2), False),
    "asynchronous": (Job(), pipelined("ampnet", 2, updates=UPDATES), True),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", LONG)
def test_nothing_grows_in_2000_steps(mode):
    job, plan, shared_memory = LONG[mode]

    def run(backend):
        steps = steps_of(backend, job, plan)

        def after(count):
            for _ in range(count // (UPDATES if mode == "asynchronous" else 1)):
                next(steps)
            return usage()

        readings = [after(200), *(after(500) for _ in range(4))]
        return {name: [b[name] - a[name] for a, b in pairwise(readings)] for name in readings[0]}

    for growth in ps.launch(run, ranks=2, device="cpu", shared_memory=shared_memory):
        print(growth)
        assert sum(growth["files"]) == sum(growth["threads"]) == 0
        assert sum(growth["blocks"]) < 1000  # One Python object a step would be twice that.
        # An allocator may take another arena of 1 MiB once. A leak shows in every quarter.
        *others, largest = sorted(growth["bytes"])
        assert sum(others) < 2**19
        assert largest < 2**21
