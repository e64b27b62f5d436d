"""Collectives on CPUs as rounds of transfers. Every rank gets the same bits.

A few ranks all send to each other at once, and add in rank order, as a simulation does. Many go by a tree or
by doubling distances, in a logarithmic number of rounds with a few transfers each.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from purescale.comm.group import COMBINE, FEW_RANKS, Call, Transfers, writing_to

# While a rank sends no more than this, an all-reduce in one round beats two rounds that send less.
ONE_ROUND_BYTES = 1 << 19
_TREE_BYTES = 1 << 16
_BRANCHES = 4


def combine(call: Call, arrived: Sequence[Tensor], own: Tensor, out: Tensor) -> None:
    """Reduce the peers' values and `own` into `out`, which may be `own`. Spoils `arrived[0]`."""
    values = [*arrived[: call.group.rank], own, *arrived[call.group.rank :]]
    total, *middle, last = values
    with writing_to(out):
        for value in middle:
            total = COMBINE[call.op](total, value, out=arrived[0])
        COMBINE[call.op](total, last, out=out)


def rounds(call: Call, piece_bytes: int | None = None) -> list[Call]:
    """`call` itself, its way through a tree, or a reduce-scatter and then an all-gather of each piece."""
    x, group = call.input, call.group
    is_small_sum = call.kind == "all_reduce" and x.nbytes <= _TREE_BYTES
    if group.size > FEW_RANKS and (is_small_sum or call.kind == "broadcast"):
        return _through_tree(call)
    if call.kind != "all_reduce" or x.nbytes * (group.size - 1) <= ONE_ROUND_BYTES:
        return [call]
    steps = []
    for piece in x.split(piece_bytes // x.itemsize) if piece_bytes else [x]:
        own = _chunks(piece, group.size, group.rank, 1)[0]
        steps.append(replace(call, kind="reduce_scatter", input=piece, output=own))
        steps.append(replace(call, kind="all_gather", input=own, output=piece, op=""))
    return steps


def _through_tree(call: Call) -> list[Call]:
    """A reduction goes up to the root, and its result, or what is broadcast, comes down."""
    size, root = call.group.size, max(call.src, 0)
    place = (call.group.rank - root) % size

    def at(places: Iterable[int]) -> Transfers:
        return [((each + root) % size, call.input) for each in places if 0 <= each < size]

    parent = at([(place - 1) // _BRANCHES])
    children = at(range(_BRANCHES * place + 1, _BRANCHES * (place + 1) + 1))
    steps = [replace(call, uneven=([], children))] if call.op and children else []
    steps += [_moving(call, parent if call.op else [], parent)] if parent else []
    return steps + ([_moving(call, children, [])] if children else [])


def by_doubling(call: Call) -> Iterator[Call]:
    """Bruck's all-gather, or its reverse, a reduce-scatter. Each round must end before the next is taken.

    No more bytes travel than if each rank sent to every peer.
    """
    rank, size = call.group.rank, call.group.size
    distances = [1 << power for power in range((size - 1).bit_length())]
    if call.op:
        flat = call.input.clone()
    else:
        _chunks(flat := call.output, size, rank, 1)[0].copy_(call.input)
    for distance in reversed(distances) if call.op else distances:
        below, above = (rank - distance) % size, (rank + distance) % size
        near, far = (_chunks(flat, size, first, min(distance, size - distance)) for first in (rank, above))
        if not call.op:
            yield _moving(call, [(below, x) for x in near], [(above, x) for x in far])
            continue
        terms = [torch.empty_like(x) for x in near]
        yield _moving(call, [(above, x) for x in far], [(below, x) for x in terms])
        for x, term in zip(near, terms, strict=True):
            COMBINE[call.op](x, term, out=x)
    if call.op:
        call.output.copy_(_chunks(flat, size, rank, 1)[0])


def _moving(call: Call, sends: Transfers, recvs: Transfers) -> Call:
    return replace(call, op="", uneven=(sends, recvs))


def _chunks(flat: Tensor, size: int, first: int, count: int) -> list[Tensor]:
    """A run of the `size` chunks that `tensor_split` makes: in two parts if it wraps around."""
    width, longer = divmod(len(flat), size)
    runs = [(first, first + count)] if first + count <= size else [(first, size), (0, first + count - size)]
    return [flat[slice(*(index * width + min(index, longer) for index in run))] for run in runs]
