"""Start ranks, or join those that torchrun started."""

import atexit
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from purescale.comm.backend import Backend
from purescale.comm.devices import Asked, choose_device, make_current, too_few_gpus
from purescale.comm.launch import network
from purescale.comm.launch.processes import run_processes
from purescale.comm.transports.distributed import Options, World, new_world
from purescale.comm.transports.simulated import simulate

T = TypeVar("T")


def launch(
    fn: Callable[..., T],
    *args: Any,
    ranks: int,
    engine: str = "auto",
    timeout: float = 600,
    device: torch.device | str | None = None,
    shared_memory: bool = True,
    check_calls: bool = False,
) -> list[T]:
    """Run `fn(backend, *args)` on each of `ranks` ranks of this host, and return their results in rank order.

    Closures work, and a script needs no main guard. Each rank has its own random generators, seeded from the
    caller's torch generator. The ranks end when the caller does, and a SIGTERM is passed on to them.
    GPU tensors in the results land on the CPU. In a process, those in `fn` and `args` land on its own device.

    Args:
        fn: What each rank runs. On real processes it, its arguments and its result must pickle.
        ranks: How many ranks.
        engine: "auto" starts a process for each rank. "simulated" runs all ranks in this process,
            deterministically, and reports at once any call that could hang or give garbage on GPUs.
        timeout: Seconds that a rank waits for its peers in one call. Its error then says where each rank is.
        device: "cpu"; "cuda", for a GPU a rank over NCCL; or one GPU such as "cuda:0", which the ranks share.
            By default real processes take the GPUs in turn if there are any, and simulated ranks take "cpu".
        shared_memory: Whether CPU tensors may go through shared memory, and not TCP.
        check_calls: Compare each call with the peers' before making it. Calls that differ are named
            anyway; this raises at the call itself, but nothing overlaps then.

    Raises:
        CollectiveError: A rank raised or died. The text names the first that did, with its traceback, and
            `__cause__` is its exception if that pickles.
        ValueError: There are more ranks than GPUs for "cuda", or an option is not valid.

    Example:
        >>> ps.launch(lambda backend: backend.all_reduce(torch.ones(())).item(), ranks=2, engine="simulated")
        [2.0, 2.0]
    """
    if not callable(fn):
        raise TypeError(f"launch takes a function of the backend, not {type(fn).__name__}.")
    if not isinstance(ranks, int) or isinstance(ranks, bool) or ranks < 1:
        raise ValueError(f"ranks must be a positive integer, not {ranks!r}.")
    if engine not in ("auto", "simulated"):
        raise ValueError(f"engine must be 'auto' or 'simulated', not {engine!r}.")
    options = Options(timeout, shared_memory, check_calls)
    seeds = torch.randint(2**32, (ranks,), device="cpu").tolist()
    if engine == "simulated":
        shared = choose_device("cpu" if device is None else device, 0)
        return simulate(lambda backend: fn(backend, *args), seeds, shared)
    if str(device) == "cuda" and ranks > torch.cuda.device_count():
        raise too_few_gpus(ranks)
    devices = [choose_device(device, rank) for rank in range(ranks)]
    return run_processes(fn, args, seeds, devices, options)


def connect(
    *,
    timeout: float = 600,
    device: torch.device | str | None = None,
    shared_memory: bool = True,
    check_calls: bool = False,
) -> Backend:
    """The backend of this process, under torchrun or in a torch.distributed process group that exists.

    Every rank must call it together. The options are those of `launch`, and `device` may also name a GPU of
    this rank's own. In a group that exists, the device is the group's `device_id` or the current GPU if the
    group uses NCCL, else the CPU.

    Raises:
        ValueError: No launcher started this process, or `device` is "cuda" and some ranks would share a GPU.

    Example:
        >>> backend = ps.connect()  # It needs a launcher, such as torchrun.  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: connect() found no process group...
    """
    options = Options(timeout, shared_memory, check_calls)
    if dist.is_initialized():
        return _join_existing_group(device, options)
    needed = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    if missing := [name for name in needed if not os.environ.get(name)]:
        raise ValueError(
            f"connect() found no process group, and no {', '.join(missing)} in the environment. "
            "Start the script with torchrun, or use launch(fn, ranks=N)."
        )
    local_rank = int(os.environ.get("LOCAL_RANK", os.environ["RANK"]))
    mine = choose_device(device, local_rank)
    make_current(mine)
    rank, size, port = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    with network.rendezvous(os.environ["MASTER_ADDR"], port, rank, size, options.setup_timeout) as store:
        atexit.register(_disconnect)
        world = new_world(store, rank, size, mine, options)
    if str(device) == "cuda" and not world.has_own_gpus:
        raise too_few_gpus(int(os.environ.get("LOCAL_WORLD_SIZE", size)))
    return world.backend


def _join_existing_group(device: Asked, options: Options) -> Backend:
    default: Any = dist.group.WORLD
    if device is None:
        device = "cuda" if "nccl" in dist.get_backend_config() else "cpu"
    if (is_any_gpu := str(device) == "cuda") and torch.cuda.device_count():
        device = default.bound_device_id or torch.device("cuda", torch.cuda.current_device())
    mine = choose_device(device, 0)
    make_current(mine)
    network.prepare_existing_group(default.get_group_store(), options.setup_timeout)
    world = World(mine, options, owns_default_group=False)
    if is_any_gpu and not world.has_own_gpus:
        raise ValueError(
            "Several ranks are on one GPU. Call torch.cuda.set_device(local_rank) before connect(), or "
            f"pass device='{mine}' to share it."
        )
    return world.backend


def _disconnect() -> None:
    # After an uncaught exception, this would wait for NCCL calls that no peer will join.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
