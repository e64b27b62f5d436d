"""The backend: the one value through which a rank communicates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from math import prod
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar, overload

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from purescale.comm import collectives, pickling
from purescale.comm.agreement import require_same
from purescale.comm.deferred import DeferredChecks
from purescale.comm.group import Group, Handle, Transfers
from purescale.comm.scope import needs_peers
from purescale.comm.stopping import StopRequest
from purescale.layout.axes import AXES, ROW_AXES
from purescale.trees.private import is_transformed, outside_graphs, untransformed
from purescale.trees.split_value import whole

T = TypeVar("T")
Rows = Sequence[int] | None


class RecordedCall(NamedTuple):
    """The start of a call, or the wait for it, in a simulated rank's record."""

    phase: str  # "start" or "wait"
    kind: str
    label: str
    ranks: tuple[int, ...]
    bytes: int  # sent by this rank; 0 in a wait, so that a plain sum counts each call once


@dataclass
class Engine:
    """What a rank's backends share."""

    device: torch.device
    join: Callable[[tuple[int, ...]], Group]
    """Makes a group of several ranks, without communicating."""
    record: list[RecordedCall] | None = None
    checks: DeferredChecks = field(default_factory=DeferredChecks)
    stop: StopRequest = field(default_factory=StopRequest)
    groups: dict[tuple[int, ...], Group] = field(default_factory=dict)


class Backend:
    """This rank's view of a set of ranks. Get one from `launch` or `connect`.

    Collectives return new tensors and leave their arguments alone; with `wait=False` they return a handle
    whose `wait()` gives the result. They work under autograd, `grad`, `vjp`, `jvp` and `vmap`, where the
    derivative is that of the sum of all ranks' outputs. Every rank must make the same calls in one order.

    Attributes:
        rank: This rank's number, from 0.
        size: The number of ranks.
        device: Where this rank computes.
        axes: The size of each named axis; empty unless this came from `mesh`.

    Example:
        >>> ps.launch(lambda backend: backend.mesh(pipe=2, data=2)["data"].rank, ranks=4, engine="simulated")
        [0, 1, 0, 1]
    """

    def __init__(self, engine: Engine, ranks: tuple[int, ...], axes: Mapping[str, int] | None = None) -> None:
        if ranks not in engine.groups:
            engine.groups[ranks] = engine.join(ranks) if len(ranks) > 1 else Group(ranks, 0)
        self._engine = engine
        self._along: dict[tuple[str, ...], Backend] = {}
        self.group = engine.groups[ranks]
        self.rank = self.group.rank
        self.size = self.group.size
        self.device = engine.device
        self.checks = engine.checks
        self.stop = engine.stop
        self.axes: Mapping[str, int] = MappingProxyType(dict(axes or {}))

    def __repr__(self) -> str:
        axes = f", axes={dict(self.axes)}" if self.axes else ""
        return f"Backend(rank={self.rank}, size={self.size}, device='{self.device}'{axes})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A backend belongs to its rank and cannot be pickled or copied: pass plain values.")

    @property
    def record(self) -> list[RecordedCall]:
        """On the simulated engine: the start of, and the wait for, each of this rank's calls, in order."""
        if self._engine.record is None:
            raise ValueError("Only launch(..., engine='simulated') keeps a record.")
        return self._engine.record

    def mesh(self, **sizes: int) -> "Backend":
        """The same ranks on named axes, row-major: the last axis has neighbouring ranks.

        Every rank must call this together. Axes are `data`, `replica`, `pipe`, `expert`, `tensor` and
        `context`, and their sizes must multiply to `size`.
        """
        for axis, size in sizes.items():
            if axis not in AXES:
                raise ValueError(f"There is no mesh axis {axis!r}: choose from {', '.join(AXES)}.")
            if not isinstance(size, int) or isinstance(size, bool) or size < 1:
                raise ValueError(f"Mesh axis {axis!r} needs a size that is a positive integer, not {size!r}.")
        if not sizes or prod(sizes.values()) != self.size:
            raise ValueError(f"A mesh's sizes must multiply to the {self.size} ranks, and {sizes} do not.")
        require_same(
            self,
            list(sizes.items()),
            lambda d: (
                f"Every rank must ask for one mesh, but rank 0 asked for {dict(d.first)} "
                f"and rank {d.rank} for {dict(d.other)}."
            ),
        )
        return Backend(self._engine, self.group.ranks, sizes)

    def along(self, *axes: str) -> "Backend":
        """The ranks that differ from this one only on `axes`, in the mesh's order. Never communicates.

        An axis that the mesh lacks counts as having size 1.
        """
        kept = tuple(axis for axis in self.axes if axis in axes)
        if kept not in self._along:
            shape = tuple(self.axes.values()) or (self.size,)
            place = np.unravel_index(self.rank, shape)
            cut = tuple(slice(None) if axis in kept else at for axis, at in zip_longest(self.axes, place))
            ranks = tuple(np.reshape(self.group.ranks, shape)[cut].ravel().tolist())
            self._along[kept] = Backend(self._engine, ranks, {axis: self.axes[axis] for axis in kept})
        return self._along[kept]

    @property
    def rows(self) -> "Backend":
        """The ranks that take different rows of the batch. Choose a rank's rows by `rows.rank`."""
        return self.along(*ROW_AXES) if self.axes else self

    def __getitem__(self, axis: str) -> "Backend":
        """The ranks along one axis of this mesh."""
        if axis not in self.axes:
            raise ValueError(f"This backend has no axis {axis!r}, only {list(self.axes)}: see mesh().")
        return self.along(axis)

    @overload
    def all_reduce(self, x: Tensor, *, op: str = ..., wait: Literal[True] = ...) -> Tensor: ...
    @overload
    def all_reduce(self, x: Tensor, *, op: str = ..., wait: Literal[False]) -> Handle[Tensor]: ...
    def all_reduce(self, x: Tensor, *, op: str = "sum", wait: bool = True) -> Any:
        """The elementwise "sum", "max" or "min" of `x` over the ranks, bitwise the same on each."""
        x = _check(x)
        if op == "sum":
            return _result(collectives.start("all_reduce", self.group, x), wait)
        if op not in ("max", "min"):
            raise ValueError(f"op must be 'sum', 'max' or 'min', not {op!r}.")
        # These are not linear, so their derivative needs every rank's value.
        stacked = collectives.start("all_gather", self.group, x.unsqueeze(0), label=f"{op} of ")
        return _result(stacked, wait, lambda out: out.amax(0) if op == "max" else out.amin(0))

    @overload
    def all_gather(
        self, x: Tensor, *, dim: int = 0, even: bool = ..., wait: Literal[True] = ...
    ) -> Tensor: ...
    @overload
    def all_gather(
        self, x: Tensor, *, dim: int = 0, even: bool = ..., wait: Literal[False]
    ) -> Handle[Tensor]: ...
    def all_gather(self, x: Tensor, *, dim: int = 0, even: bool = False, wait: bool = True) -> Any:
        """Every rank's `x`, joined along `dim`. Scalars give a vector.

        The hosts first compare their lengths along `dim`. With `even` or `wait=False`, those must be equal.
        """
        rows = _dim_first(torch.atleast_1d(_check(x)), dim)
        lengths = [] if even or not wait or not x.ndim else collectives.uneven_lengths(self.group, len(rows))
        if not lengths:
            return self._along_dim("all_gather", rows, dim, wait)
        # torch.cat would refuse float16 under a CPU's autocast, here and as the derivative of a split.
        longest = max(lengths)
        padded = F.pad(rows, [0, 0] * (rows.ndim - 1) + [0, longest - len(rows)])
        kept = [torch.arange(n, device=x.device) + rank * longest for rank, n in enumerate(lengths)]
        # index_select takes no vector of a wide unsigned type. Unnoted, it would pass for a lookup by rows.
        whole = self._along_dim("all_gather", padded, dim, wait).unsqueeze(-1)
        joined = whole.index_select(dim % x.ndim, torch.cat(kept)).squeeze(-1)
        return collectives.noted("all_gather", self.group, joined, x)

    @overload
    def reduce_scatter(self, x: Tensor, *, dim: int = ..., wait: Literal[True] = ...) -> Tensor: ...
    @overload
    def reduce_scatter(self, x: Tensor, *, dim: int = ..., wait: Literal[False]) -> Handle[Tensor]: ...
    def reduce_scatter(self, x: Tensor, *, dim: int = 0, wait: bool = True) -> Any:
        """This rank's equal part, along `dim`, of the sum of `x` over the ranks."""
        rows = _dim_first(_check(x) if wait else _check(x).clone(), dim)
        self._share(len(rows), dim)
        return self._along_dim("reduce_scatter", rows, dim, wait)

    @overload
    def broadcast(self, x: Tensor, *, src: int, wait: Literal[True] = ...) -> Tensor: ...
    @overload
    def broadcast(self, x: Tensor, *, src: int, wait: Literal[False]) -> Handle[Tensor]: ...
    def broadcast(self, x: Tensor, *, src: int, wait: bool = True) -> Any:
        """The `x` of rank `src`. The others' give just the shape and dtype."""
        return _result(collectives.start("broadcast", self.group, _check(x), src=src), wait)

    @overload
    def all_to_all(
        self, x: Tensor, *, dim: int = 0, in_rows: Rows = ..., out_rows: Rows = ..., wait: Literal[True] = ...
    ) -> Tensor: ...
    @overload
    def all_to_all(
        self, x: Tensor, *, dim: int = 0, in_rows: Rows = ..., out_rows: Rows = ..., wait: Literal[False]
    ) -> Handle[Tensor]: ...
    def all_to_all(
        self, x: Tensor, *, dim: int = 0, in_rows: Rows = None, out_rows: Rows = None, wait: bool = True
    ) -> Any:
        """Cut `x` along `dim`, send part j to rank j, and join the parts that arrive, in rank order.

        Parts are equal unless both `in_rows` (the lengths sent) and `out_rows` (those received) are given.
        """
        rows = _dim_first(_check(x) if wait else _check(x).clone(), dim)
        if in_rows is None and out_rows is None:
            in_rows = out_rows = [self._share(len(rows), dim)] * self.size
        if in_rows is None or out_rows is None:
            raise ValueError("Give both in_rows and out_rows, or neither.")
        return self._along_dim("all_to_all", rows, dim, wait, list(out_rows), list(in_rows))

    @overload
    def exchange(self, sends: Transfers, recvs: Transfers, *, wait: Literal[True] = ...) -> list[Tensor]: ...
    @overload
    def exchange(
        self, sends: Transfers, recvs: Transfers, *, wait: Literal[False]
    ) -> Handle[list[Tensor]]: ...
    @needs_peers
    def exchange(self, sends: Transfers, recvs: Transfers, *, wait: bool = True) -> Any:
        """Send `(dst, x)` pairs and receive `(src, like)` pairs as one batch; return the tensors received.

        Use it wherever two ranks send to each other at once. Each peer must make its side of all these
        transfers in one call, as NCCL requires. No gradient passes through it.
        """
        if is_transformed():
            raise ValueError("send, recv and exchange do not work under torch.func: use all_to_all.")
        # Copies, so that the caller is free to change what it sent.
        sends = [(dst, collectives.fresh(_check(x))) for dst, x in sends]
        recvs = [(src, _check(like).new_empty(like.shape)) for src, like in recvs]
        return _result(self.group.exchange(sends, recvs), wait, lambda _: [x for _, x in recvs])

    @overload
    def send(self, x: Tensor, *, dst: int, wait: Literal[True] = ...) -> None: ...
    @overload
    def send(self, x: Tensor, *, dst: int, wait: Literal[False]) -> Handle[None]: ...
    def send(self, x: Tensor, *, dst: int, wait: bool = True) -> Any:
        """Send `x` to rank `dst`, which must `recv` it. No gradient passes through it."""
        return _result(self.exchange([(dst, x)], [], wait=False), wait, lambda _: None)

    @overload
    def recv(self, like: Tensor, *, src: int, wait: Literal[True] = ...) -> Tensor: ...
    @overload
    def recv(self, like: Tensor, *, src: int, wait: Literal[False]) -> Handle[Tensor]: ...
    def recv(self, like: Tensor, *, src: int, wait: bool = True) -> Any:
        """The next tensor that rank `src` sends here. It has the shape, dtype and device of `like`."""
        return _result(self.exchange([], [(src, like)], wait=False), wait, lambda tensors: tensors[0])

    @needs_peers
    def barrier(self) -> None:
        """Return once every rank's host has come this far. It does not wait for a GPU."""
        collectives.vote(self.group, [0], "sum", "barrier")

    @needs_peers
    def stop_requested(self) -> bool:
        """Whether any rank has had SIGTERM. Every rank calls it, once a step, and gets the same answer.

        From the first call on, that signal no longer ends the process. The news travels with the next
        gradient call, so it costs no message; where there has been none since the last, it is an all-reduce.

        Example:
            >>> ps.launch(lambda backend: backend.stop_requested(), ranks=2, engine="simulated")
            [False, False]
        """
        return self.stop.is_agreed(self.group)

    @needs_peers
    def all_gather_object(self, obj: T) -> list[T]:
        """Every rank's `obj`, in rank order. It is pickled, so each rank trusts the others to run code on it.

        Only GPU tensors in it cost a GPU sync. They land on this rank's device.
        """
        if self.size == 1:
            return [obj]
        with untransformed():
            payloads = collectives.all_gather_bytes(self.group, pickling.dumps(obj))
            return [pickling.loads(payload, self.device) for payload in payloads]

    def _along_dim(self, kind: str, rows: Tensor, dim: int, wait: bool, *lengths: list[int]) -> Any:
        """Make a collective on `rows`, and move its result's first dimension back to `dim`."""
        handle = collectives.start(kind, self.group, rows, rows=lengths)
        return _result(handle, wait, lambda out: out.movedim(0, dim).contiguous() if dim else out)

    def _share(self, length: int, dim: int) -> int:
        if length % self.size:
            raise ValueError(
                f"Dimension {dim} has length {length}: pad it to a multiple of {self.size} ranks."
            )
        return length // self.size


def local_backend(device: torch.device | str = "cpu") -> Backend:
    """A backend of one rank, which communicates with nobody."""
    return Backend(Engine(torch.device(device), lambda ranks: Group(ranks, 0)), (0,))


def _check(x: Tensor) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"Expected a tensor, not {type(x).__name__}: use all_gather_object for other values.")
    if x.layout != torch.strided or x.is_meta:
        raise ValueError("Sparse and meta tensors cannot be communicated: pass a dense tensor with data.")
    return whole(x)


def _dim_first(x: Tensor, dim: int) -> Tensor:
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"A tensor of shape {tuple(x.shape)} has no dimension {dim}.")
    return x.movedim(dim, 0) if dim else x


@outside_graphs
def _result(handle: Handle[T], wait: bool, then: Callable[[T], Any] = lambda out: out) -> Any:
    return then(handle.wait()) if wait else handle.then(then)
