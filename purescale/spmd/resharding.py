"""From one sharding to another. Along each axis that is at most one collective, and so is its gradient."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from purescale.comm.backend import Backend
from purescale.comm.group import Group, Handle
from purescale.comm.scope import LOSS_SCOPE
from purescale.layout.axes import VALUE_AXES
from purescale.spmd.shardings import (
    COPY,
    PARTIAL,
    WHOLE,
    AxisSharding,
    Cut,
    Grid,
    Sharding,
    cached,
    of_gradient,
    with_axis,
)
from purescale.trees.private import nodes_made
from purescale.trees.templates import Opaque

F = TypeVar("F", bound=Callable[..., Any])


class SplitMesh(Opaque):
    """The ranks among which values are split. They hold the same rows, and run the same code in step."""

    def __init__(self, backend: Backend, sequence_dim: int) -> None:
        names = tuple(axis for axis in VALUE_AXES if backend.axes.get(axis, 1) > 1)
        self.groups = [backend[axis].group for axis in names]
        sizes, ranks = zip(*((group.size, group.rank) for group in self.groups), strict=True)
        self.grid, self.whole = Grid(names, sizes, ranks, sequence_dim), (WHOLE,) * len(names)
        self.programs: dict[Any, Any] = {}
        """Those of compiled modules."""
        self.overlaps = backend.axes.get("pipe", 1) == 1  # A pipeline schedules weights' gradients itself.
        self.latest_turn: int | None = None
        """The `turn_in_flight` of the latest value whose gradient will be summed over an axis."""


def overridable(fn: F) -> F:
    """Let `__torch_function__` see a call of this Python function."""
    return cast(F, wrap_torch_function(lambda *args, **kwargs: (*args, *kwargs.values()))(fn))


def opaque(fn: F) -> F:
    """For a function that a compiled program must call as it is, such as one that communicates."""
    vars(fn := overridable(fn))["is_opaque"] = True
    return fn


@opaque
def reshard(local: Tensor, mesh: SplitMesh, source: Sharding, target: Sharding) -> Tensor:
    for axis, before, after in _steps(mesh.grid, source, target):
        has_gradient = local.requires_grad and torch.is_grad_enabled()
        if has_gradient and after == COPY and mesh.overlaps:
            local = _with_overlap(local, mesh, axis, before)
        elif has_gradient or before not in (WHOLE, COPY) or after not in (WHOLE, COPY):
            local = _Reshard.apply(local, mesh.groups[axis], before, after)  # type: ignore[no-untyped-call]
    return local


@cached
def _steps(grid: Grid, source: Sharding, target: Sharding) -> list[tuple[int, AxisSharding, AxisSharding]]:
    """Each axis that changes, with its shardings of what the other axis leaves this rank."""
    steps = []
    # What only takes a part comes first, so that the other axis has less to send.
    for axis in sorted(range(len(source)), key=lambda axis: source[axis] not in (WHOLE, COPY)):
        if source[axis] != target[axis]:
            rest = with_axis(source, axis, COPY)
            steps.append((axis, _within(grid, rest, source[axis]), _within(grid, rest, target[axis])))
            source = with_axis(source, axis, target[axis])
    return steps


def _within(grid: Grid, rest: Sharding, cut: AxisSharding) -> AxisSharding:
    if not isinstance(cut, Cut):
        return cut
    return Cut.of(cut.dim, cut.owners[grid.own_mask(rest, cut.dim, len(cut.owners))])


class _Reshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, before: AxisSharding, after: AxisSharding) -> Tensor:
        ctx.back = group, *of_gradient((after, before))

        def send(x: Tensor) -> Tensor:
            return start(x.detach(), group, before, after).wait().detach()

        return send(x) if (scope := LOSS_SCOPE.get()) is None else scope.transfer(send, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Reshard.apply(grad, *ctx.back), None, None, None  # type: ignore[no-untyped-call]


def _with_overlap(x: Tensor, mesh: SplitMesh, axis: int, before: AxisSharding) -> Tensor:
    """In backward one node starts the sum, and another waits. Nodes at `turn_in_flight` run between."""
    in_flight: list[Handle[Tensor]] = []
    x = _Wait.apply(x, in_flight)  # type: ignore[no-untyped-call]
    mesh.latest_turn = nodes_made()
    x.view_as(x)  # Its node uses up that turn.
    x = _Start.apply(x, mesh.groups[axis], before, COPY, in_flight)  # type: ignore[no-untyped-call]
    x.grad_fn.turn_in_flight = mesh.latest_turn  # type: ignore[union-attr]
    return x


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        *change, ctx.in_flight = arguments
        return _Reshard.forward(ctx, x, *change)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return *_Reshard.backward(ctx, grad), None
        ctx.in_flight.append(start(grad, *ctx.back))
        return (None,) * 5


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, in_flight: list[Handle[Tensor]]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.in_flight = in_flight
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return ctx.in_flight.pop().wait() if ctx.in_flight else grad, None


def start(x: Tensor, group: Group, before: AxisSharding, after: AxisSharding) -> Handle[Tensor]:
    """Begin to change the sharding along one axis, outside autograd."""
    if isinstance(before, Cut) and isinstance(after, Cut):
        return _all_to_all(x, group, before, after)
    if isinstance(before, Cut):
        gathered = _all_gather(x, group, before)
        return gathered.then(partial(_as_term, group)) if after == PARTIAL else gathered
    if before == PARTIAL:
        return _reduce_scatter(x, group, after) if isinstance(after, Cut) else _all_reduce(x, group)
    if isinstance(after, Cut):  # A copy, since a view would keep the whole alive.
        return Handle(partial(torch.cat, _runs_by_owner(x, after, group.size)[group.rank], after.dim))
    return Handle(lambda: _as_term(group, x) if after == PARTIAL else x)


def _as_term(group: Group, x: Tensor) -> Tensor:
    """Every rank reads `x` here, since a lazy weight's ranks must ask for its gather together."""
    return torch.zeros_like(x) if group.rank else x.clone()


def _all_reduce(x: Tensor, group: Group) -> Handle[Tensor]:
    total = x.clone(memory_format=torch.contiguous_format)
    return group.all_reduce(total, label=f"sum of shape {tuple(x.shape)}").then(lambda _: total)


def _all_gather(x: Tensor, group: Group, cut: Cut) -> Handle[Tensor]:
    buffer, parts = _padded(x, cut, group.size, x.new_empty)
    parts[group.rank].copy_(x)
    handle = group.all_gather(buffer, label=f"parts of shape {tuple(buffer.shape[1:])}")
    if _lies_in_order(x, cut, group.size):
        return handle.then(lambda _: buffer.view(_resized(x.shape, cut.dim, group.size * x.size(cut.dim))))
    return handle.then(lambda _: _joined(parts, cut))


def _reduce_scatter(x: Tensor, group: Group, cut: Cut) -> Handle[Tensor]:
    counts = cut.counts(group.size)
    if _lies_in_order(x, cut, group.size):
        buffer = x.contiguous()
    else:
        buffer, parts = _padded(x, cut, group.size, x.new_empty if len(set(counts)) == 1 else x.new_zeros)
        _fill(parts, x, cut)
    own = x.new_empty(_resized(x.shape, cut.dim, max(counts)))
    handle = group.reduce_scatter(own, buffer, label=f"parts of shape {tuple(own.shape)}")
    return handle.then(lambda _: own.narrow(cut.dim, 0, counts[group.rank]).contiguous())


def _all_to_all(x: Tensor, group: Group, before: Cut, after: Cut) -> Handle[Tensor]:
    """`leaving` says where this rank's indices go, and `arriving` where those of its result come from."""
    leaving, arriving = _seen_from(after, before, group.rank), _seen_from(before, after, group.rank)
    shape = _resized(x.shape, after.dim, after.counts(group.size)[group.rank])
    sent, sent_parts = _flat(x, x.shape, leaving, group.size)
    received, received_parts = _flat(x, shape, arriving, group.size)
    _fill(sent_parts, x, leaving)
    sizes = ([part.numel() for part in parts] for parts in (received_parts, sent_parts))
    handle = group.all_to_all(received, sent, *sizes, label=f"dim {before.dim} for dim {after.dim}")
    return handle.then(lambda _: _joined(received_parts, arriving))


@cached
def _seen_from(cut: Cut, held: Cut, rank: int) -> Cut:
    """A cut, of just the indices that another gives this rank."""
    return Cut.of(cut.dim, cut.owners[held.owners == rank]) if cut.dim == held.dim else cut


def _resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    return [*shape[:dim], size, *shape[dim + 1 :]]


def _lies_in_order(x: Tensor, cut: Cut, ranks: int) -> bool:
    """Whether the whole, in memory, is the ranks' equal parts one after another."""
    owners, lengths = cut.runs()
    return math.prod(x.shape[: cut.dim]) == 1 and owners == tuple(range(ranks)) and len(set(lengths)) == 1


def _padded(x: Tensor, cut: Cut, ranks: int, make: Callable[..., Tensor]) -> tuple[Tensor, list[Tensor]]:
    """A buffer with equal room for each rank, and their parts in it."""
    counts = cut.counts(ranks)
    rooms = (buffer := make([ranks, *_resized(x.shape, cut.dim, max(counts))])).unbind()
    return buffer, [room.narrow(cut.dim, 0, count) for room, count in zip(rooms, counts, strict=True)]


def _flat(x: Tensor, shape: Sequence[int], cut: Cut, ranks: int) -> tuple[Tensor, list[Tensor]]:
    """A flat buffer with just the ranks' parts, and those."""
    shapes = [_resized(shape, cut.dim, count) for count in cut.counts(ranks)]
    buffer = x.new_empty(sum(sizes := list(map(math.prod, shapes))))
    return buffer, list(map(Tensor.view, buffer.split_with_sizes(sizes), shapes))


def _runs_by_owner(x: Tensor, cut: Cut, ranks: int) -> list[list[Tensor]]:
    owners, lengths = cut.runs()
    runs: list[list[Tensor]] = [[] for _ in range(ranks)]
    for owner, run in zip(owners, x.split_with_sizes(lengths, cut.dim), strict=True):
        runs[owner].append(run)
    return [own or [x.narrow(cut.dim, 0, 0)] for own in runs]


def _fill(parts: list[Tensor], x: Tensor, cut: Cut) -> None:
    for part, runs in zip(parts, _runs_by_owner(x, cut, len(parts)), strict=True):
        part.copy_(runs[0] if len(runs) == 1 else torch.cat(runs, cut.dim))


def _joined(parts: list[Tensor], cut: Cut) -> Tensor:
    owners, lengths = cut.runs()
    own_lengths: list[list[int]] = [[] for _ in parts]
    for owner, length in zip(owners, lengths, strict=True):
        own_lengths[owner].append(length)
    runs = [iter(part.split_with_sizes(own, cut.dim)) for part, own in zip(parts, own_lengths, strict=True)]
    return torch.cat([next(runs[owner]) for owner in owners] or parts[:1], cut.dim)
