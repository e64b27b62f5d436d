"""Telling, from autograd's graph, a value that reads the batch's rows from a penalty on the weights."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from purescale.gradients.losses.nodes import operation_of
from purescale.gradients.mean import Scalar
from purescale.gradients.private import output_shape
from purescale.trees.private import function_of

MOST_ASSIGNED = 32
"""The length of the longest vector that is read as a stack of the scalars assigned into it."""
NUMBER = "number"
"""The name of a term that a trace saw added from outside. Its value is its last factor."""


class Origin(IntEnum):
    """What a value was computed from. That of a result is the greatest of its operands'."""

    WEIGHTS = 0
    CONSTANTS = 1
    """Weights, and tensors from outside the graph that look like constants."""
    STATISTIC = 2
    """Rows, but only through a statistic of all ranks' rows, or one that was asked to be local."""
    ROWS = 3


class Inside(NamedTuple):
    """What a trace saw done to a tensor since the model's last layer."""

    factors: frozenset[Scalar] = frozenset()
    """The numbers that it was multiplied or divided by: Python's, and scalar constants and counts."""
    pooled: frozenset[int] = frozenset()
    """The sizes of the tensors of rows that were reduced to a scalar, or along their first dim."""


NOTHING = Inside()


@dataclass(frozen=True, eq=False)
class Term:
    """One addend of a loss."""

    name: str
    origin: Origin
    factors: tuple[Scalar, ...] = ()
    count: Scalar | None = None
    """Only a mean has one."""
    constants: tuple[Scalar, ...] = ()
    """Sums of what a penalty reads besides the weights. They are alike everywhere, unless they are rows."""
    is_miscounted: Tensor | None = None
    """Whether the count proves wrong. Only the device knows."""
    inside: Inside = NOTHING
    problem: str | None = None
    """Why it has no count, if a probe has found that."""


class Note(NamedTuple):
    """What is known of a tensor whose own graph lies in another stage, was not kept, or does not matter."""

    origin: Origin
    statistic: str | None = None
    """The name of a statistic that it depends on, and that each microbatch has taken for itself."""
    terms: tuple[Term, ...] = ()
    """For a scalar: those that it is the sum of."""
    value: Tensor | None = None
    name: str = ""
    """That of the operation which made it, for errors."""


def note_on(node: Node) -> Note | None:
    note: Note | None = node.metadata.get(Note)  # type: ignore[attr-defined]
    return note


def annotate(tensor: Tensor, note: Note) -> None:
    # All results of a compiled function, or of `unbind`, have one node.
    if tensor.grad_fn is not None and operation_of(tensor.grad_fn) not in ("CompiledFunction", "Unbind"):
        tensor.grad_fn.metadata[Note] = note  # type: ignore[index]


# These pick from a weight by a tensor which is no edge of the graph.
_PICKS = {"Index", "IndexSelect", "Gather", "MaskedSelect", "Take", "Embedding"}
_MASKS = {"Where", "MaskedFill"}
_ROWS = {"EmbeddingBag", "NllLoss", "NllLoss2D", "MultiMarginLoss", "MultilabelMarginLoss", "_StageInput"}
_PRODUCTS = {"Mm", "Mv", "Bmm", "Addmm"}
_ELEMENTWISE = {
    *("Add", "Sub", "Rsub", "Mul", "Div", "Dot", "Maximum", "Minimum", "Lerp", "Pow", "Xlogy"),
    *("Dist", "MseLoss", "SmoothL1Loss", "HuberLoss", *_MASKS),
}


class Ancestry(NamedTuple):
    origin: Origin
    entries: list[Node]
    """The nodes at which tensors from outside the graph come in."""


def origin_of(root: Node, *, trusts_products: bool = False) -> Ancestry:
    """Rows come into a graph where a weight is multiplied by them, looked up by them or broadcast over them.

    A constant meets a weight element by element. With `trusts_products`, it may also pick from one or be a
    factor of a matrix product, and the caller must have other grounds to think it a constant.
    """
    origin, entries, pending, seen = Origin.WEIGHTS, [], [root], {root}
    while pending:
        node = pending.pop()
        note = note_on(node)
        found = note.origin if note else _own_origin(node, trusts_products)
        if found is Origin.ROWS:
            return Ancestry(found, [])
        if found:
            origin = max(origin, found)
            entries.append(node)
        for child, _ in () if note else node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                pending.append(child)
    return Ancestry(origin, entries)


def _own_origin(node: Node, trusts_products: bool) -> Origin:
    name, edges = operation_of(node), node.next_functions
    if name == "_Tap" or name in _ROWS:
        return Origin.WEIGHTS if name == "_Tap" else Origin.ROWS
    has_constant, is_spread = (None, 0) in edges, name in ("Expand", "Repeat")
    if name in _PICKS or (has_constant and name in _PRODUCTS):
        is_times_vector = name == "Mv" and edges[0][0] is not None
        return Origin.CONSTANTS if trusts_products or is_times_vector else Origin.ROWS
    if not (has_constant or is_spread or name in _MASKS):
        return Origin.WEIGHTS
    size = output_shape(node).numel()
    if all(child is None or output_shape(child, number).numel() < size for child, number in edges):
        return Origin.ROWS
    if is_spread:
        return Origin.WEIGHTS
    return Origin.CONSTANTS if name in _ELEMENTWISE and not function_of(node) else Origin.ROWS
