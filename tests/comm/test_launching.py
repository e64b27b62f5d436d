import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import purescale as ps
from purescale.comm.launch import processes
from tests.helpers import swept

pytestmark = pytest.mark.skipif(not Path("/proc/self").exists(), reason="reads /proc")
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(Path(ps.__file__).parent.parent),
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture
def long_grace(monkeypatch):
    """For tests in which every rank ends by itself. On a busy machine that takes longer than the grace."""
    monkeypatch.setattr("purescale.comm.launch.processes._GRACE_SECONDS", 120)


def launch(fn, ranks=2, **options):
    return ps.launch(fn, ranks=ranks, device="cpu", **options)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def python(*arguments):
    """A Python process in a group of its own, which is ended with the test."""
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=ENVIRONMENT, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def listening_addresses(pid):
    sockets = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            sockets.add(os.readlink(link))
    tables = [path for path in map(Path, ("/proc/net/tcp", "/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


def test_a_closure_runs_on_each_rank_of_a_mesh(monkeypatch):
    monkeypatch.setattr("purescale.comm.launch.processes.Popen", subprocess.Popen)  # as users have it
    caller, flat = os.getpid(), torch.arange(6.0)
    views = flat[:3], flat[3:]

    def run(backend):
        mesh = backend.mesh(pipe=2, data=2)
        sums = [mesh[axis].all_reduce(torch.tensor(backend.rank)).item() for axis in mesh.axes]
        assert listening_addresses(os.getpid()) == listening_addresses(caller) == {"0100007F"}
        assert (os.getpgid(0), torch.get_num_threads()) == (os.getpgid(caller), 1)
        backend.barrier()
        return sums, torch.rand(()).item(), os.getpid(), views

    torch.manual_seed(0)
    sums, draws, pids, returned = zip(*launch(run, ranks=4), strict=True)
    assert sums == ([2, 1], [4, 1], [2, 5], [4, 5])
    torch.manual_seed(0)
    assert list(draws) == ps.launch(lambda backend: torch.rand(()).item(), ranks=4, engine="simulated")
    assert not any(map(is_running, pids))
    assert returned[0][1].data_ptr() - returned[0][0].data_ptr() == 12
    assert listening_addresses(caller) == set()


def fail():
    raise KeyError("bad row")


@pytest.mark.usefixtures("long_grace")
@pytest.mark.parametrize(
    ("fault", "shared_memory", "reported", "seen_by_peers"),
    [
        (fail, True, r"(?s)^rank 1 raised KeyError: 'bad row'.*in fail", "Lost the connection"),
        (lambda: signal.raise_signal(signal.SIGKILL), True, "^rank 1 was killed by SIGKILL", "Lost the conn"),
        (lambda: os._exit(0), False, "^rank 1 exited with code 0", "Lost the connection"),
        (lambda: signal.raise_signal(signal.SIGSTOP), True, "^rank 1 was stopped", "Timed out|Lost the conn"),
    ],
    ids=["raises", "killed", "exits", "stopped"],
)
def test_a_fault_is_named_and_every_other_rank_raises(
    fault, shared_memory, reported, seen_by_peers, tmp_path
):
    def run(backend):
        (tmp_path / f"{os.getpid()}.pid").touch()
        try:
            for step in range(10**6):
                handle = backend.all_reduce(torch.ones(400_000), wait=False)
                if step == 3 and "stopped" in reported:
                    backend.group.host._timeout = 0.5  # Before, it would fail ranks that are only slow.
                if (backend.rank, step) == (1, 3):
                    fault()
                handle.wait()
        except ps.CollectiveError as error:
            (tmp_path / f"{backend.rank}.error").write_text(str(error))
            raise

    with pytest.raises(ps.CollectiveError, match=reported) as caught:
        launch(run, ranks=3, timeout=60, shared_memory=shared_memory)
    assert isinstance(caught.value.__cause__, KeyError) == (fault is fail)
    assert [is_running(path.stem) for path in tmp_path.glob("*.pid")] == [False] * 3
    for rank in 0, 2:
        assert re.match(seen_by_peers, (tmp_path / f"{rank}.error").read_text())


def test_each_rank_that_ends_renews_the_grace_of_the_rest(monkeypatch):
    """The ranks end in turn, each within the grace of the one before, on a clock that only they move."""
    pipes, clock, ends = [Pipe() for _ in range(5)], [0.0], deque(range(4))
    control, *lines = (near for near, _ in pipes)

    def next_end(*_):
        clock[0] += 0.75 * processes._GRACE_SECONDS
        pipes[0][1].send((ends.popleft(), -signal.SIGKILL))
        return [control]

    pipes[0][1].send(dict.fromkeys(ends, os.getpid()))
    monkeypatch.setattr(processes, "wait", next_end)
    monkeypatch.setattr(processes, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    with pytest.raises(ps.CollectiveError, match="rank 0 was killed"):
        processes._collect(control, lines)
    assert not ends


def test_a_rank_that_fails_while_others_are_being_started_is_named():
    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(ps.CollectiveError, match=r"^rank \d+ raised ValueError: .* 'no number'"):
        ps.launch(print, Unloadable(), ranks=8, device="cpu")


def test_a_rank_with_fewer_calls_is_named_at_once():
    def run(backend):
        for _ in range(5 - backend.rank):
            backend.all_reduce(torch.ones(1))

    with pytest.raises(ps.CollectiveError, match=r"Lost the connection to rank 1 .* fewer calls"):
        launch(run)


SCRIPT = """
import gc, os, pathlib, signal, sys, time
gc.disable()  # for a quicker start
import purescale as ps

def run(backend):
    asked = []
    if sys.argv[2] == "saves":
        signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
    for pid in os.getppid(), os.getpid():
        pathlib.Path(sys.argv[1], f"{pid}.pid").touch()
    while not asked:
        time.sleep(0.01)
    return "saved"

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it for a job in the background.
print(ps.launch(run, ranks=2, device="cpu"))
"""


@pytest.mark.parametrize(
    ("send", "number", "ranks", "code"),
    [
        (os.killpg, signal.SIGINT, "ignore", -signal.SIGINT),
        (os.kill, signal.SIGKILL, "ignore", -signal.SIGKILL),
        swept(os.kill, signal.SIGTERM, "saves", 0),  # The tests of `purescale train` have this one.
        (os.kill, signal.SIGTERM, "ignore", -signal.SIGTERM),
    ],
    ids=["ctrl-c", "killed", "terminated and saves", "terminated"],
)
def test_no_process_outlives_the_caller(send, number, ranks, code, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with python(tmp_path / "script.py", tmp_path, ranks) as caller:
        eventually(lambda: len(list(tmp_path.glob("*.pid"))) == 3)
        send(caller.pid, number)
        output = caller.communicate()[0]
        assert caller.returncode == code, output
        assert ("['saved', 'saved']" in output) == (ranks == "saves")
        eventually(lambda: not any(is_running(path.stem) for path in tmp_path.glob("*.pid")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 0}, "positive integer"),
        ({"ranks": 2.0}, "positive integer"),
        ({"engine": "mpi"}, "not 'mpi'"),
        ({"timeout": 0}, "timeout must be"),
        ({"timeout": float("nan")}, "timeout must be"),
        ({"device": "tpu"}, "not 'tpu'"),
        ({"device": 0}, "not '0'"),
        ({"device": "cuda", "ranks": 99}, "99 ranks need 99 GPUs"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ps.launch(print, **{"ranks": 2} | options)


def test_what_cannot_reach_the_ranks_is_refused():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"must pickle.*lock"):
        launch(lambda backend: lock)


def test_connect_needs_a_launcher(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ValueError, match=r"no RANK.*torchrun"):
        ps.connect()
