"""Collectives that return new values, each paired with its adjoint. They work along the first dimension."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from purescale.comm.differentiable import linear_map
from purescale.comm.group import Group, Handle
from purescale.comm.scope import LOSS_SCOPE
from purescale.comm.undispatched import UNDISPATCHED
from purescale.layout.unreached import unmarked
from purescale.trees.private import outside_graphs, untransformed

_ADJOINTS = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather", "broadcast": "reduce"}
"""An all-reduce is its own adjoint, and so is an all-to-all, with its lengths swapped."""
Lengths = Sequence[Sequence[int]]  # of the parts that an all-to-all receives, and of those that it sends
_SHARED = ("all_reduce", "all_gather")
_MOVING_ROWS = ("all_gather", "reduce_scatter", "all_to_all")


@outside_graphs
def start(
    kind: str, group: Group, x: Tensor, *, label: str = "", src: int = 0, rows: Lengths = ()
) -> Handle[Tensor]:
    """Record the collective in the graph now, and leave its value in flight. Derivatives do not overlap."""
    in_flight: list[Handle[None]] = []
    if (shares := UNDISPATCHED.get()) and kind in _MOVING_ROWS and group.size > 1 and x.dim() > 1:
        shares.clear()
    if (scope := LOSS_SCOPE.get()) is not None:
        group = scope.among(group)

    def run(kind: str, rows: Lengths, x: Tensor) -> Tensor:
        out, handle = _begin(kind, group, x, label, src, rows)
        if in_flight:
            handle.wait()
        else:
            in_flight.append(handle)
        return out

    out = linear_map(x, partial(run, kind, rows), partial(run, _ADJOINTS.get(kind, kind), rows[::-1]))
    return in_flight[0].then(lambda _: noted(kind, group, out, x))


def noted(kind: str, group: Group, out: Tensor, x: Tensor) -> Tensor:
    """In a loss, a result that all ranks with rows share is a statistic of their rows."""
    if (scope := LOSS_SCOPE.get()) is not None and kind in _SHARED and scope.rows.group.name == group.name:
        scope.note_statistic(out, x, kind)
    return out


@outside_graphs
def uneven_lengths(group: Group, length: int) -> list[int]:
    """Every rank's `length`, or none if they are all equal. No device is waited for."""
    if (scope := LOSS_SCOPE.get()) is not None:
        group = scope.among(group)
    most, minus_fewest = vote(group, [length, -length], "max", "lengths for all_gather")
    return all_gather_json(group, length) if most + minus_fewest else []


def vote(group: Group, numbers: Sequence[int], op: str, label: str) -> list[int]:
    """An all-reduce between the hosts. A sum is in float64, where it also checks the calls to NCCL."""
    with untransformed():
        votes = torch.tensor(numbers, dtype=torch.float64 if op == "sum" else torch.int64, device="cpu")
        group.all_reduce(votes, op, label=label).wait()
        return list(map(int, votes.tolist()))


def fresh(x: Tensor) -> Tensor:
    """A contiguous copy of `x`, outside any graph. It loses the mark of an unreached gradient."""
    plain: Tensor = unmarked(x)
    return plain.detach().clone(memory_format=torch.contiguous_format)


def all_gather_json(group: Group, value: Any) -> list[Any]:
    """Every rank's `value`, as JSON gives it back: tuples are lists. Reading it can run no peer's code."""
    return [json.loads(text) for text in all_gather_bytes(group, json.dumps(value).encode())]


def broadcast_json(group: Group, value: Any) -> Any:
    """The `value` of rank 0, as JSON gives it back."""
    text = bytearray(json.dumps(value).encode())
    with untransformed():
        group.broadcast(length := torch.tensor([len(text)], device="cpu"), 0, label="object size").wait()
        text = text[: int(length)].ljust(int(length))
        group.broadcast(torch.frombuffer(text, dtype=torch.uint8), 0, label="object").wait()
    return json.loads(text)


def all_gather_bytes(group: Group, payload: bytes) -> list[bytes]:
    """Every rank's `payload`, of any length, sent through host memory."""
    if group.size == 1:
        return [payload]
    with untransformed():
        lengths = torch.full((group.size,), len(payload), device="cpu")
        group.all_gather(lengths, label="object sizes").wait()
        table = torch.zeros(group.size, int(lengths.max()), dtype=torch.uint8, device="cpu")
        rows = table.numpy()
        rows[group.rank, : len(payload)] = memoryview(payload)
        group.all_gather(table, label="objects").wait()
        return [row[:length].tobytes() for row, length in zip(rows, lengths.tolist(), strict=True)]


def _plain(x: Tensor) -> Tensor:
    """`x`, copied only if its memory does not hold its values in order. Autograd makes zeros with none."""
    return x if x.is_contiguous() and x.data_ptr() and not (x.is_conj() or x.is_neg()) else fresh(x)


def _begin(
    kind: str, group: Group, x: Tensor, label: str, src: int, rows: Lengths
) -> tuple[Tensor, Handle[None]]:
    """The result's buffer, and the call that is filling it."""
    label += f"shape {tuple(x.shape)}"  # Transports compare sizes, which a (2, 3) and a (3, 2) tensor share.
    match kind:
        case "all_gather":
            out = x.new_empty(group.size * len(x), *x.shape[1:])
            out.narrow(0, group.rank * len(x), len(x)).copy_(x)
            return out, group.all_gather(out, label=label)
        case "reduce_scatter":
            out = x.new_empty(len(x) // group.size, *x.shape[1:])
            return out, group.reduce_scatter(out, _plain(x), label=label)
        case "broadcast":
            out = fresh(x) if group.rank == src else x.new_empty(x.shape)
            return out, group.broadcast(out, src, label=label)
        case "all_to_all":
            out = x.new_empty(sum(rows[0]), *x.shape[1:])
            return out, group.all_to_all(out, _plain(x), *rows, label=f"rows of shape {tuple(x.shape[1:])}")
    handle = group.all_reduce(out := fresh(x), "sum", label=label)
    return (x.new_zeros(x.shape) if kind == "reduce" and group.rank != src else out), handle
