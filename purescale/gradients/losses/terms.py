"""Reading, from autograd's graph, the terms that a scalar loss is a sum of."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from purescale.gradients.batches.rows import batch_tensors
from purescale.gradients.losses import nodes
from purescale.gradients.losses.counts import means_of, without_count
from purescale.gradients.losses.means import Divisor, divisor_of_kernel, divisor_of_mean, divisor_of_quotient
from purescale.gradients.losses.nodes import Edge, edges_of, input_shape, operation_of
from purescale.gradients.losses.origins import (
    MOST_ASSIGNED,
    NOTHING,
    Inside,
    Origin,
    Term,
    note_on,
    origin_of,
)
from purescale.gradients.losses.passes import MicrobatchPass
from purescale.gradients.mean import Scalar
from purescale.gradients.private import output_shape, saved, saved_tensors
from purescale.zero.graphs import nodes_behind

_Factors = tuple[Scalar, ...]
_SUMS = ("Add", "Sub", "Rsub", "Lerp", "Stack", "Cat")
_PICKS = ("Select", "Unbind")


class _Addend(NamedTuple):
    node: Node
    factors: _Factors
    divisor: Divisor | None
    """Only a mean has one."""


@dataclass
class Reading:
    """A scalar of one pass, as its graph shows it, or the trace of a pass without one.

    Attributes:
        is_loss: Another scalar of a stage may be one row's, and then has no terms.
        microbatch: What the pass was given.
        penalties: The places of terms that are known to read no rows.
        terms: Those that are not constant.
        means: The nodes of those that are means.
        dividers: Nodes whose gradient is NaN, and should be 0, where the count is 0.
        opaque: Those that hide terms: compiled code, or an assignment into a tensor.
        is_bare: Whether it has no sum of scalars, and no factor.
    """

    scope: MicrobatchPass
    value: Tensor
    rows: int
    is_loss: bool
    microbatch: Any = ()
    are_rows_listed: bool = False
    penalties: frozenset[int] = frozenset()

    def __post_init__(self) -> None:
        tracer, self.is_bare = self.scope.tracer, True
        self.dividers, self.opaque, self.means = list[Node](), list[Node](), list[Node]()
        shadow = self.value if tracer is None else tracer.shadow_of(self.value)
        root = None if shadow is None else shadow.grad_fn
        self.terms = [] if shadow is None or root is None else self._terms(root, shadow.output_nr)
        if tracer is None and self.dividers:
            self.zero_nans(self.dividers)

    def zero_nans(self, dividers: Iterable[Node]) -> None:
        """A mean of nothing has a gradient of 0, where these nodes would give NaN."""
        for node, mean in product(dividers, means_of(self.terms)[:1]):
            node.register_hook(partial(_zeroed_if_empty, mean.count))

    def _terms(self, root: Node, number: int) -> list[Term]:
        found = list(self._addends((root, number), ()))
        means = [each for each in found if each.divisor]
        if not self.is_loss and not all(map(_covers_rows, means)):
            return []
        if not self.is_loss and output_shape(root) and not any(map(_is_loss, found)):
            return []
        self.means = [each.node for each in means]
        terms: list[Term] = []
        for node, factors, divisor in found:
            if (note := note_on(node)) and note.terms:
                terms += [replace(term, factors=factors + term.factors) for term in note.terms]
                continue
            count, gives_nan, is_miscounted = divisor or (None, False, None)
            self.dividers += [node] * gives_nan
            # Whatever a lone mean reads, its count is a right weight.
            is_lone = self.is_loss and divisor and len(found) == 1
            rivals = None if len(terms) in self.penalties else [] if divisor else self.means
            origin, constants = (Origin.ROWS, ()) if is_lone else self._origin(node, rivals)
            name = re.sub("(?<=[a-z])(?=[A-Z])", "_", operation_of(node).lstrip("_")).lower()
            name = "weight" if name == "tap" or not node.next_functions else name
            name = note.name if note and note.name else name
            inside = node.metadata.get(Inside, NOTHING)  # type: ignore[attr-defined]
            terms.append(Term(name, origin, factors, count, constants, is_miscounted, inside))
        self.is_bare &= not any(term.factors for term in terms)
        return terms

    def _addends(self, root: Edge, factors: _Factors, element: int = 0) -> Iterator[_Addend]:
        """Those of one element of the node's result."""
        pending = [(root, factors)]
        while pending:
            (node, number), factors = pending.pop()
            name = operation_of(node)
            if note_on(node):
                yield _Addend(node, factors, None)
            elif name == "Div" and (divisor := divisor_of_quotient(node, is_scaled=bool(factors))):
                yield _Addend(node, factors, divisor)
            elif (operands := self._summed_operands(node, name, element)) is not None:
                self.is_bare &= name not in _SUMS
                pending += [(edge, factors + own) for edge, own in reversed(operands) if edge]
            elif name in ("Mean", "Sum", "Dot", *_PICKS) and _is_scalar(node):
                yield from self._reduced(node, name, factors, number)
            else:
                self.opaque += [node] if name == "CompiledFunction" else []
                yield _Addend(node, factors, divisor_of_kernel(node))

    def _summed_operands(
        self, node: Node, name: str, element: int
    ) -> list[tuple[Edge | None, _Factors]] | None:
        """If that element is a weighted sum of the operands': each of them, with its factors."""
        edges = edges_of(node)
        factors: list[_Factors]
        match name:
            case "Add" | "Sub" | "Rsub":
                alpha = saved(node, "alpha", 1)
                weights = {"Add": (1, alpha), "Sub": (1, -alpha), "Rsub": (-alpha, 1)}[name]
                factors = [() if weight == 1 else (weight,) for weight in weights]
            case "Neg":
                factors = [(-1,)]
            case "Lerp" if _is_scalar(node) and not any(edges[2:]):
                share = saved(node, "weight")
                share = share.reshape(()) if isinstance(share, Tensor) else share
                factors = [(1 - share,), (share,)]
            case "Where" | "MaskedFill" if _is_scalar(node):
                picks = (saved(node, "condition") if name == "Where" else ~saved(node, "mask")).reshape(())
                factors = [(picks,), (~picks,)]
            case "Stack" | "Cat" if _is_stack(node):
                return [(edges[element % len(edges)], ())]
            case "Mul" | "Div" if scaled := self._scaled(node, name, element):
                edge, factor = scaled
                return [(edge, (factor,))] if isinstance(factor, Tensor) or factor else []
            case _ if name in nodes.SAME_VALUE and input_shape(node).numel() == output_shape(node).numel():
                factors = [()]
            case _:
                return None
        return list(zip(edges, factors, strict=False))

    def _scaled(self, node: Node, name: str, element: int) -> tuple[Edge, Scalar] | None:
        """The side of a product or quotient that is scaled, and what by: a number, or a learnt weight."""
        left, right = [*edges_of(node), None][:2]
        operand = "tensor" if name == "Dot" else "other"
        if left is None or (right and _reads_rows(right[0])):
            if name == "Div" or (left and _reads_rows(left[0])):
                return None
            left, right, operand = right, left, "self"
        if right is not None:
            self.dividers.append(node)
        factor = saved(node, operand)
        if isinstance(factor, Tensor):
            factor = factor.detach().flatten()[element % factor.numel()]
            factor = factor.item() if factor.is_cpu and right is None else factor
        if name == "Div":
            factor = 1 / factor if isinstance(factor, Tensor) or factor else torch.inf
        return None if left is None else (left, factor)

    def _reduced(self, node: Node, name: str, factors: _Factors, number: int) -> list[_Addend]:
        """A mean, a sum, a dot product or a choice of elements, which may themselves be whole losses."""
        size, inner = input_shape(node).numel(), list[_Addend]()
        sources = nodes.sources_of(node, size)
        self.opaque += filter(_assigns_scalar, sources)
        plain = [
            _Addend(node, factors, divisor_of_mean(sources, size, self.rows) if name == "Mean" else None)
        ]
        if not (has_stack := any(map(_is_stack, sources))) and size != 1:
            return plain
        factors += (1 / size,) if has_stack and name == "Mean" else ()
        for element in [nodes.signed(saved(node, "index", number)) % size] if name in _PICKS else range(size):
            if name != "Dot":
                inner += self._addends(next(filter(None, edges_of(node))), factors, element)
            elif scaled := self._scaled(node, name, element):
                inner += self._addends(scaled[0], (*factors, scaled[1]), element)
        if has_stack and size == self.rows and all(map(self._fits_one_row, inner)):
            return plain
        # One scalar that an earlier stage made of several rows is no row's own.
        if size == 1 < self.rows and any((note := note_on(x.node)) and note.terms for x in inner):
            return inner
        has_losses = bool(inner) if name in _PICKS else any(map(_is_loss, inner))
        return inner if has_losses and all(map(_covers_rows, inner)) else plain

    def _fits_one_row(self, found: _Addend) -> bool:
        """Whether this is a mean over as many positions as a row has, give or take a shift of the labels."""
        if self.are_rows_listed or not found.divisor or not _reads_rows(found.node):
            return self.are_rows_listed
        length = (input_shape(found.node) or [1])[0]
        lengths = [x.size(1) for x in self._tensors if x.dim() > 1]
        return length == 1 or (length != self.rows and any(n - length in (0, 1) for n in lengths))

    def _origin(self, node: Node, means: list[Node] | None) -> tuple[Origin, tuple[Tensor, ...]]:
        """With the sums of the constants that it reads. `means` is None for what is known to be a penalty."""
        origin, entries = origin_of(node, trusts_products=means is None)
        if origin is Origin.ROWS and means:
            # A penalty may multiply a weight by a constant matrix. The model's products lead to means too.
            origin, entries = origin_of(node, trusts_products=True)
            if origin is not Origin.ROWS and not set(entries).isdisjoint(nodes_behind(means)):
                origin = Origin.ROWS
        if origin is not Origin.CONSTANTS:
            return origin, ()
        kept = ([note.value] if (note := note_on(entry)) else saved_tensors(entry) for entry in entries)
        constants = [x for tensors in kept for x in tensors if x is not None and not x.requires_grad]
        if any(_memory_of(x) in self._batch_memory for x in constants):
            return Origin.ROWS, ()
        return origin, tuple(x.sum(dtype=torch.float64) if x.dim() else x for x in constants)

    @cached_property
    def _tensors(self) -> list[Tensor]:
        return [*(x for _, x in self.scope.batch.tensors()), *batch_tensors(self.microbatch)]

    @cached_property
    def _batch_memory(self) -> set[int]:
        return set(map(_memory_of, self._tensors)) - {0}


def _zeroed_if_empty(count: Any, grads: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
    return tuple(x if x is None else x.masked_fill(torch.as_tensor(count) == 0, 0) for x in grads)


def _is_scalar(node: Node) -> bool:
    return output_shape(node).numel() == 1


def _is_stack(node: Node) -> bool:
    """Whether it joins scalars."""
    return operation_of(node) in ("Stack", "Cat") and len(node.next_functions) == output_shape(node).numel()


def _assigns_scalar(node: Node) -> bool:
    """The graph does not say to which element."""
    if not node.name().endswith("CopySlices") or len(shape := output_shape(node)) != 1:
        return False
    return shape[0] <= MOST_ASSIGNED and any(x and not output_shape(*x) for x in edges_of(node)[1:])


def _covers_rows(found: _Addend) -> bool:
    """Whether this may be a term of the whole microbatch, rather than a value for one row."""
    if note := note_on(found.node):
        return not without_count(note.terms) if note.terms else note.origin is not Origin.ROWS
    return (bool(found.divisor) and nodes.reduces_first_dim(found.node)) or not _reads_rows(found.node)


def _is_loss(found: _Addend) -> bool:
    """Whether this is a mean or a statistic, and no mere element that a weight and a row have made."""
    if note := note_on(found.node):
        return note.origin is Origin.STATISTIC or any(term.count is not None for term in note.terms)
    return bool(found.divisor) and origin_of(found.node).origin is not Origin.WEIGHTS


def _reads_rows(node: Node) -> bool:
    return origin_of(node).origin is Origin.ROWS


def _memory_of(x: Tensor) -> int:
    return x.untyped_storage().data_ptr() if type(x) is Tensor and x.layout == torch.strided else 0
