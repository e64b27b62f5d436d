"""The process between `launch` and its ranks. It imports torch once, forks the ranks, and outlives none.

It is a fresh interpreter that has run no tensor code, so forking is safe, which it is not in the caller.
"""

import gc
import io
import os
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import get_context
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import torch
import torch.distributed as dist

from purescale.comm.devices import make_current
from purescale.comm.failure import PeerLost, describe_failure
from purescale.comm.group import CollectiveError
from purescale.comm.launch.network import LOOPBACK
from purescale.comm.pickling import dumps, loads
from purescale.comm.transports.distributed import Options, new_world
from purescale.trees.generators import ambient_generators

_CHECK_SECONDS = 0.02


@dataclass
class LaunchRequest:
    work: bytes  # the function and its arguments
    devices: list[torch.device]
    seeds: list[int]
    default_dtype: torch.dtype
    options: Options
    store_port: int
    pipes: list[int]  # for each rank, the descriptor of its connection to the caller


class RankOutcome(NamedTuple):
    """How a rank ended: with a result, or with a failure and, if it pickles, its exception."""

    value: bytes
    failure: str = ""
    distance: int = 0  # from the cause: 0 if it is its own, 1 for a failed call, 2 for the loss of a peer


def supervise(descriptor: int, caller: int) -> None:
    """Start the ranks, and send their ids and then each exit code, until the caller hangs up or is gone."""
    control, running = Connection(descriptor), dict[int, BaseProcess]()

    def forward_sigterm(*_: object) -> None:
        for each in running.values():
            each.terminate()

    try:
        with suppress(EOFError, OSError):
            request: LaunchRequest = control.recv()
            gc.freeze()  # so that the ranks' collectors do not copy every shared page
            gc.enable()
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            for rank, pipe in enumerate(request.pipes):
                process = get_context("fork").Process(target=_live, args=(request, rank, control))
                process.start()
                running[rank] = process
                os.close(pipe)
            request.work = b""
            control.send({rank: each.pid for rank, each in running.items()})
            signal.signal(signal.SIGTERM, forward_sigterm)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            # A process's sentinel would not do, as its children keep that open.
            while running and not control.poll(_CHECK_SECONDS) and os.getppid() == caller:
                for rank in [rank for rank, each in running.items() if not each.is_alive()]:
                    control.send((rank, running.pop(rank).exitcode))
    finally:
        for each in running.values():
            each.kill()
        for each in running.values():
            each.join()
    os._exit(0)  # Unloading torch would take longer than a small job.


def _live(request: LaunchRequest, rank: int, control: Connection) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    # What a rank printed must not be lost when it is killed for another's failure.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    control.close()
    for descriptor in request.pipes[rank + 1 :]:
        os.close(descriptor)
    pipe = Connection(request.pipes[rank])
    os.set_inheritable(pipe.fileno(), False)
    threading.Thread(target=_end_with_caller, args=(pipe,), daemon=True).start()
    try:
        outcome = RankOutcome(_run(request, rank))
    except BaseException as error:
        distance = isinstance(error, CollectiveError) + isinstance(error, PeerLost)
        outcome = RankOutcome(b"", describe_failure(rank, error), distance)
        with suppress(Exception):
            outcome = outcome._replace(value=dumps(error))
    with suppress(OSError):
        pipe.send(outcome)


def _end_with_caller(pipe: Connection) -> None:
    """For when the supervisor is killed too."""
    pipe.poll(None)
    os._exit(1)


def _run(request: LaunchRequest, rank: int) -> bytes:
    device = request.devices[rank]
    make_current(device)
    torch.set_default_dtype(request.default_dtype)
    fn, args = loads(request.work, device)
    request.work = b""
    store = dist.TCPStore(LOOPBACK, request.store_port, timeout=request.options.setup_timeout)
    world = new_world(store, rank, len(request.devices), device, request.options)
    for generator in ambient_generators(device):
        generator.seed(request.seeds[rank])
    result = fn(world.backend, *args)
    world.finish()
    if device.type == "cuda":
        torch.cuda.synchronize()  # Results may come from side streams, and peers may need our last sends.
        if dist.is_initialized():
            dist.destroy_process_group()
    try:
        return dumps(result)
    except Exception as error:
        raise TypeError(f"A rank's result must pickle, to reach the caller of launch: {error}") from error
