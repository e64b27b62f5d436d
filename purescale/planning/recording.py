"""The operations of one forward and backward pass, and what each piece of the model costs by them."""

import math
import weakref
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from purescale.comm import Backend
from purescale.modules.private import node_number
from purescale.planning.operators import traits_of
from purescale.planning.private import running_node
from purescale.planning.shapes import flops_of
from purescale.trees.outline import tensors_in
from purescale.trees.private import OperatorMode, as_plain_tensors, never_compile, nodes_made

FORWARD, INPUTS, WEIGHTS = range(3)
"""The passes: forward, and the two halves of a backward that a schedule may split."""
MATMUL, ATTENTION, BYTES, KERNELS = range(4)
_CAST = 4


@dataclass
class PieceCosts:
    """Of what runs between two places for a cut. Arrays end in a fixed amount and that of each row."""

    work: Any = field(default_factory=lambda: np.zeros((3, 4, 2)))
    """For each pass: the FLOPs of products and of attention, the bytes read and written, and the kernels."""
    transfers: dict[tuple[int, str, tuple[str, ...]], Any] = field(
        default_factory=lambda: defaultdict(lambda: np.zeros(2))
    )
    """By pass, kind and axes: the calls, and the bytes that each row adds to them."""
    memory: Any = field(default_factory=lambda: np.zeros((3, 2)))
    """The bytes that it keeps for backward, the most that it needs besides, and those that it is given."""


@dataclass(eq=False)
class _Value:
    """A storage. Times count operations."""

    size: Any
    piece: int
    born: int
    freed: float = math.inf
    readers: list["_Operation"] = field(default_factory=list)


class _Operation(NamedTuple):
    piece: int
    phase: int
    flops: float
    kind: int
    reads: dict[_Value, Any]
    writes: dict[_Value, Any]


class Recorder(OperatorMode):
    """Watches a dry run whose `rows` are a prime that divides no other size.

    So a tensor grows with the rows just if its size is a multiple of them, and one pass tells of any number.
    """

    def __init__(self, mesh: Backend, rows: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._mesh, self._rows = mesh, rows
        self.begin()
        self.end_forward()

    def begin(self) -> None:
        self.places, self._starts = [""], [nodes_made()]
        self._pieces, self._operations, self._values = [PieceCosts()], list[_Operation](), dict[int, _Value]()
        self._place: tuple[int, int] | None = None
        self._seen, self._is_forward = len(self._mesh.record), True

    def enter(self, place: str, *_: object) -> None:
        """Start a new piece, at the first call of a module."""
        if self._is_forward and place not in self.places:
            self.places.append(place)
            self._starts.append(nodes_made())
            self._pieces.append(PieceCosts())

    def end_forward(self) -> None:
        self._starts.append(nodes_made())
        self._is_forward, self._turn = False, len(self._operations)

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._note_transfers()
        result, node = operator(*args, **(kwargs := kwargs or {})), running_node()
        piece = bisect_right(self._starts, node_number(node)) - 1 if node else -1
        self._place = (len(self._pieces) - 1, FORWARD) if self._is_forward else (piece, INPUTS)
        if not 0 <= self._place[0] < len(self._pieces):  # The library's own work on gradients.
            self._place = None
        elif not (traits := traits_of(operator)).needs_no_kernel:
            with as_plain_tensors():
                given = args[1:] if operator.name() == "aten::copy_" else [args, kwargs]
                reads = {} if traits.is_blank else self._sized(given, -1)
                writes = self._sized(result, self._place[0])
            flops: float = flops_of(operator, args, kwargs, result)
            kind = _CAST if operator.name() == "aten::_to_copy" else MATMUL
            if "attention" in operator.name():  # A causal kernel passes over half of the scores.
                flops, kind = flops / (1 + any(x is True for x in args)), ATTENTION
            is_products_backward = flops and node and "mm" in node.name().lower()
            if is_products_backward and not any(size[1] for size in writes.values()):
                self._place = piece, WEIGHTS
            self._operations.append(operation := _Operation(*self._place, flops, kind, reads, writes))
            for value in reads:
                value.readers.append(operation)
        return result

    def _sized(self, tree: Any, maker: int) -> dict[_Value, Any]:
        sizes = {}
        for x in tensors_in(tree):
            if (key := id(storage := x.untyped_storage())) not in self._values:
                self._values[key] = _Value(self._by_rows(storage.nbytes()), maker, len(self._operations))
                weakref.finalize(storage, self._free, key)
            sizes[self._values[key]] = self._by_rows(min(x.nbytes, storage.nbytes()))
        return sizes

    def _free(self, key: int) -> None:
        if value := self._values.pop(key, None):
            value.freed = len(self._operations)

    def _by_rows(self, amount: float) -> Any:
        return np.array([amount, 0.0] if amount % self._rows else [0.0, amount / self._rows])

    def _note_transfers(self) -> None:
        """They belong with the operation before them, which made room for their result."""
        calls, self._seen, axes = self._mesh.record[self._seen :], len(self._mesh.record), self._mesh.axes
        for call in calls:
            if self._place and call.phase == "start":
                last = np.unravel_index(call.ranks[-1], tuple(axes.values()))
                key = self._place[1], call.kind, tuple(compress(axes, last))
                self._pieces[self._place[0]].transfers[key] += 1, call.bytes / self._rows

    def costs(self, compiled: list[bool], is_whole: list[bool]) -> list[PieceCosts]:
        """In a compiled piece, a result that only kernels without FLOPs read is fused into them.

        It never reaches memory: they read its sources, which stay for as long as it would have.
        `is_whole` marks the pieces whose backward cannot be split.
        """
        sources: dict[_Value, dict[_Value, Any]] = {}
        stored: dict[_Value, None] = {}
        casts: dict[object, dict[_Value, Any]] = {}
        for piece, phase, flops, kind, reads, writes in self._operations:
            work = self._pieces[piece].work[min(phase, INPUTS) if is_whole[piece] else phase]
            work[min(kind, ATTENTION)] += self._by_rows(flops)
            read: dict[_Value, Any] = {}
            for value, size in reads.items():  # Of a part of a fused result, only that part is computed.
                share, origins = size.sum() / (value.size.sum() or 1), sources.get(value)
                read |= {value: size} if origins is None else {x: n * share for x, n in origins.items()}
            for value in writes:
                if compiled[piece] and reads and not flops and value not in stored:
                    if value.readers and all(x.piece == piece and not x.flops for x in value.readers):
                        sources[value] = read
                    elif kind == _CAST and value not in casts.setdefault(
                        key := (*reads, *value.size), writes
                    ):
                        sources[value] = casts[key]  # Autocast rounds an input anew for each product.
                for source in sources.get(value, ()):
                    source.freed = max(source.freed, value.freed)
                if value not in sources:
                    stored[value] = None
            if reads and (written := [size for value, size in writes.items() if value not in sources]):
                work[BYTES] += sum([*read.values(), *written])
                work[KERNELS, 0] += 1
        for index, costs in enumerate(self._pieces):
            self._add_memory(costs.memory, index, list(stored))
        return self._pieces

    def _add_memory(self, memory: Any, piece: int, values: list[_Value]) -> None:
        end = len(self._operations)
        changes = np.zeros((end + 2, 2))
        for x in values:
            is_gradient = x.born >= self._turn and not x.size[1] and x.freed >= end
            if x.piece == piece and not is_gradient:
                changes[x.born] += x.size
                changes[int(min(x.freed, end + 1))] -= x.size
                memory[0] += x.size * (x.born < self._turn < x.freed)
            elif any(reader.piece == piece and reader.phase == FORWARD for reader in x.readers):
                memory[2, 1] += x.size[1]
        memory[1] = changes.cumsum(0).max(0) - memory[0]


never_compile(Recorder.__torch_dispatch__)
