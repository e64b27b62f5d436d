"""Saving and resharding a checkpoint, beside torch.distributed.checkpoint."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import optree
import torch
from torch import Tensor

import purescale as ps
from benchmarks.harness import Benchmark, Options, PeakMemory, Table, spread
from purescale.comm import Backend

OURS, PEER = "purescale", "torch.distributed.checkpoint"
UNDONATED = "purescale, restoring without donate=True"
SLOTS = ("params", "exp_avg", "exp_avg_sq")
Figures = dict[tuple[str, str], list[float]]


def _whole(slot: str, width: int) -> dict[str, Tensor]:
    """Twenty square layers. At width 2048, their weights and Adam's moments take 1.01 GB."""
    generator = torch.Generator().manual_seed(SLOTS.index(slot))
    shapes = {"weight": (width, width), "bias": (width,)}
    return {
        f"blocks.{block}.{name}": torch.rand(shape, generator=generator)
        for block in range(20)
        for name, shape in shapes.items()
    }


class _Ours:
    def __init__(self, backend: Backend, width: int) -> None:
        self.backend = backend
        self.state = {slot: ps.shard(_whole(slot, width), backend) for slot in SLOTS}

    def save(self, folder: Path) -> None:
        ps.save(folder, self.state, self.backend, step=0)

    def start_save(self, folder: Path) -> Callable[[], Any]:
        return ps.save(folder, self.state, self.backend, step=0, wait=False).wait

    def restore(self, folder: Path) -> Any:
        # In place, as the peer loads.
        return ps.restore(folder, self.state, self.backend, donate=True)[0]

    def tensors(self, state: Any) -> list[Tensor]:
        return optree.tree_leaves(state)


class _OursUndonated(_Ours):
    def restore(self, folder: Path) -> Any:
        return ps.restore(folder, self.state, self.backend)[0]


class _Peer:
    """State as FSDP2 holds it: each tensor cut along dim 0."""

    def __init__(self, backend: Backend, width: int) -> None:
        import torch.distributed as dist
        import torch.distributed.checkpoint as dcp
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        mesh = init_device_mesh(backend.device.type, (backend.size,))
        self.dcp, self.group = dcp, dist.new_group(backend="gloo")
        self.state = {
            f"{slot}.{name}": distribute_tensor(tensor, mesh, [Shard(0)])
            for slot in SLOTS
            for name, tensor in _whole(slot, width).items()
        }

    def save(self, folder: Path) -> None:
        self.dcp.save(self.state, storage_writer=self.dcp.FileSystemWriter(folder, sync_files=True))

    def start_save(self, folder: Path) -> Callable[[], Any]:
        writer = self.dcp.FileSystemWriter(folder, sync_files=True)
        return self.dcp.async_save(self.state, storage_writer=writer, process_group=self.group).result

    def restore(self, folder: Path) -> Any:
        self.dcp.load(self.state, checkpoint_id=folder)
        return self.state

    def tensors(self, state: Any) -> list[Tensor]:
        return [tensor.to_local() for tensor in state.values()]


def _timed(backend: Backend, work: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    """The slowest rank's seconds, and this rank's result."""
    backend.barrier()
    start = time.perf_counter()
    result = work(*args)
    return max(backend.all_gather_object(time.perf_counter() - start)), result


def _copy(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.to("cpu", copy=True) for tensor in tensors]


def _drop_from_cache(folder: Path) -> None:
    for path in folder.rglob("*.*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _saves(backend: Backend, root: Path, width: int, rounds: int) -> Figures:
    contenders = {OURS: _Ours(backend, width), PEER: _Peer(backend, width)}
    figures: Figures = {}

    def note(name: str, column: str, value: float) -> None:
        figures.setdefault((name, column), []).append(value)

    for turn in range(rounds):
        for name, contender in list(contenders.items())[:: -1 if turn % 2 else 1]:
            for background in (True, False):
                if backend.rank == 0:
                    shutil.rmtree(root / name, ignore_errors=True)
                    os.sync()
                if background:
                    stall, wait = _timed(backend, contender.start_save, root / name)
                    note(name, "background stall, s", stall)
                    wait()
                    del wait
                else:
                    note(name, "save, s", _timed(backend, contender.save, root / name)[0])
                backend.barrier()
            note(name, "bare copy, s", _timed(backend, _copy, contender.tensors(contender.state))[0])
    return figures


def _restores(backend: Backend, root: Path, width: int, rounds: int) -> Figures:
    contenders = {OURS: _Ours(backend, width), PEER: _Peer(backend, width)}
    contenders[UNDONATED] = _OursUndonated(backend, width)
    figures: Figures = {}
    for turn in range(rounds):
        for name, contender in list(contenders.items())[:: -1 if turn % 2 else 1]:
            folder = root / (PEER if name == PEER else OURS)
            expected = _copy(contender.tensors(contender.state))
            for column in ("restore from disk, s", "restore from cache, s"):
                for tensor in contender.tensors(contender.state):
                    tensor.zero_()
                if "disk" in column:
                    _drop_from_cache(folder)
                seconds, contender.state = _timed(backend, contender.restore, folder)
                figures.setdefault((name, column), []).append(seconds)
                restored = contender.tensors(contender.state)
                if not all(torch.equal(a.cpu(), b) for a, b in zip(restored, expected, strict=True)):
                    raise ValueError(f"No time counts: {name} restored other values than were saved.")
                del restored
    return figures


def _extra_memory(backend: Backend, kind: type, folder: Path, width: int) -> float:
    contender = kind(backend, width)
    held = sum(tensor.nbytes for tensor in contender.tensors(contender.state))
    peak = PeakMemory(backend.device)
    contender.save(folder)
    return 100 * peak.bytes() / held


def run(options: Options) -> Table:
    """Save 1 GB of sharded state, and restore it on another number of ranks."""
    ranks, width, rounds = options.ranks or 2, options.width or 2048, options.steps or 5
    # The working folder, since the system's temporary one may lie in memory.
    with tempfile.TemporaryDirectory(prefix=".checkpoint-benchmark-", dir=".") as folder:
        root = Path(folder).absolute()
        figures = ps.launch(_saves, root, width, 1 + rounds, ranks=ranks)[0]
        figures |= ps.launch(_restores, root, width, 1 + rounds, ranks=ranks + 1)[0]
        # The first round pays for memory that the process has never touched, several times over.
        figures = {key: values[1:] for key, values in figures.items()}
        rows: dict[str, dict[str, Any]] = {name: {"contender": name} for name in (PEER, OURS, UNDONATED)}
        for (name, column), values in figures.items():
            rows[name][column] = spread(values)
        for name, kind in ((OURS, _Ours), (PEER, _Peer)) if options.memory else ():
            extra = ps.launch(_extra_memory, kind, root / f"{name}-memory", width, ranks=ranks)
            rows[name]["a save's extra memory, %"] = max(extra)
    size = len(SLOTS) * 20 * width * (width + 1) * 4 / 1e9
    caption = (
        f"{size:.2f} GB of weights and Adam's moments, saved by {ranks} ranks and synced to disk, "
        f"then restored by {ranks + 1}; {rounds} rounds after a warm-up. "
        "Only purescale computes checksums."
    )
    samples = {f"{name}: {column}": values for (name, column), values in figures.items()}
    return Table(caption, list(rows.values()), samples)


BENCHMARKS = [Benchmark("checkpoint", run)]
