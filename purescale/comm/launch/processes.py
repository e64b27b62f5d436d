"""The caller's side of a launch on real processes."""

import json
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe, wait
from subprocess import Popen
from typing import Any

import psutil
import torch

from purescale.comm.devices import cores_for_each
from purescale.comm.group import CollectiveError
from purescale.comm.launch.network import LOOPBACK, allow_files_for, serve_store
from purescale.comm.launch.supervisor import LaunchRequest, RankOutcome
from purescale.comm.pickling import dumps, loads
from purescale.comm.transports.distributed import Options

# After a failure, how long the other ranks have to show a deeper cause, or to clean up. It starts anew when
# a rank ends, as in a pipeline only then does the next learn of the failure.
_GRACE_SECONDS = 2.0
_LOOPBACK_NAME = "lo" if sys.platform == "linux" else "lo0"
# Ctrl-C reaches the whole process group. The caller alone answers it, by ending the rest.
_SUPERVISOR = """
import gc, json, signal, sys
gc.disable()  # Importing torch makes many objects and little garbage.
signal.signal(signal.SIGINT, lambda *_: None)
descriptor, caller, sys.path[:], sys.argv[:] = json.loads(sys.argv[1])
from purescale.comm.launch.supervisor import supervise
supervise(descriptor, caller)
"""


def run_processes(
    fn: Callable[..., Any],
    args: Sequence[Any],
    seeds: list[int],
    devices: list[torch.device],
    options: Options,
) -> list[Any]:
    """Run `fn(backend, *args)` in a process for each device."""
    try:
        work = dumps((fn, args))
    except Exception as error:
        raise TypeError(
            f"The function and its arguments must pickle, to reach the ranks: {error}. "
            "Make that object inside the function."
        ) from error
    allow_files_for(len(devices))
    threads = str(min(torch.get_num_threads(), cores_for_each(len(devices))))
    environment = os.environ | {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
    environment |= {"GLOO_SOCKET_IFNAME": _LOOPBACK_NAME, "NCCL_SOCKET_IFNAME": _LOOPBACK_NAME}
    with ExitStack() as stack:
        stores = [serve_store(LOOPBACK, 0, options.setup_timeout)]
        stack.callback(stores.clear)  # or a traceback would keep its port open
        pairs = (map(stack.enter_context, Pipe()) for _ in range(1 + len(devices)))
        (control, *pipes), ends = zip(*pairs, strict=True)
        far = [end.fileno() for end in ends]
        start = json.dumps([far[0], os.getpid(), list(map(str, sys.path)), sys.argv])
        print(end="", flush=True)  # so that the caller's output stays ahead of the ranks'
        supervisor = Popen([sys.executable, "-P", "-c", _SUPERVISOR, start], pass_fds=far, env=environment)
        for end in ends:
            end.close()
        stack.enter_context(_forwarding_sigterm(supervisor))
        stack.callback(supervisor.wait)
        stack.callback(control.close)
        with suppress(ConnectionError):  # A supervisor that could not start is reported below.
            dtype = torch.get_default_dtype()
            control.send(LaunchRequest(work, devices, seeds, dtype, options, stores[0].port, far[1:]))
        del work
        outcomes = _collect(control, pipes)
    return [loads(outcomes.pop(rank).value, "cpu") for rank in range(len(devices))]


@contextmanager
def _forwarding_sigterm(supervisor: "Popen[bytes]") -> Iterator[None]:
    """Let the ranks answer SIGTERM. If they do not live through it, neither does a caller with no handler."""
    previous = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or previous is None:
        yield
        return
    fatal = False

    def forward(number: int, frame: Any) -> None:
        nonlocal fatal
        supervisor.send_signal(number)
        fatal = previous == signal.SIG_DFL
        if callable(previous):
            previous(number, frame)

    signal.signal(signal.SIGTERM, forward)
    try:
        yield
    except CollectiveError as error:
        if fatal and error.__cause__ is None:
            signal.signal(signal.SIGTERM, previous)
            signal.raise_signal(signal.SIGTERM)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)


def _collect(control: Connection, pipes: list[Connection]) -> dict[int, RankOutcome]:
    """Each rank's outcome, once all have ended well. Otherwise raise the failure that caused the others."""
    outcomes: dict[int, RankOutcome] = {}  # in order of arrival
    unread = {pipe: rank for rank, pipe in enumerate(pipes)}
    running, deadline = _receive(control), math.inf
    while running and time.monotonic() < deadline:
        ready = wait([*unread, control], 0.1)
        # A rank's outcome comes before the news of its end, and is read first.
        for pipe in list(filter(Connection.poll, unread)):
            rank = unread.pop(pipe)
            with suppress(EOFError, OSError):
                outcomes[rank] = pipe.recv()
        if control in ready:
            rank, code = _receive(control)
            running.pop(rank, None)
            outcomes.setdefault(rank, RankOutcome(b"", _describe_exit(rank, code)))
            deadline = math.inf
        if any(outcome.failure for outcome in outcomes.values()):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            for rank in [rank for rank, pid in running.items() if _is_stopped(pid)]:
                del running[rank]
                outcomes[rank] = RankOutcome(b"", f"rank {rank} was stopped, and did not continue.")
    if failures := [outcome for outcome in outcomes.values() if outcome.failure]:
        first = min(failures, key=lambda outcome: outcome.distance)
        cause = None
        with suppress(Exception):
            cause = loads(first.value, "cpu")
        raise CollectiveError(first.failure) from cause
    return outcomes


def _receive(control: Connection) -> Any:
    try:
        return control.recv()
    except (EOFError, OSError):
        raise CollectiveError("The process that starts the ranks ended: see its output.") from None


def _is_stopped(pid: int) -> bool:
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    return False


def _describe_exit(rank: int, code: int) -> str:
    if code >= 0:
        return f"rank {rank} exited with code {code} before its function returned."
    hint = " The system sends that when memory runs out." if -code == signal.SIGKILL else ""
    names = {number.value: number.name for number in signal.Signals}
    return f"rank {rank} was killed by {names.get(-code, f'signal {-code}')}.{hint}"
