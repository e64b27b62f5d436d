"""Which nodes of autograd's graph are torch's means, and what each has divided by."""

from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from purescale.gradients.losses.nodes import input_shape, operation_of, reduces_first_dim, sources_of
from purescale.gradients.losses.origins import Origin, origin_of
from purescale.gradients.mean import Scalar
from purescale.gradients.private import output_shape, saved

_MEAN = 1  # As torch numbers its reductions.
_BY_DIM = ("MeanBackward1", "SumBackward1")


class Divisor(NamedTuple):
    value: Scalar
    gives_nan: bool = False
    """Whether the gradient is NaN, and should be 0, where the count is 0."""
    is_miscounted: Tensor | None = None
    """For what only looks like one of torch's means: whether it was divided by something else."""


def divisor_of_mean(sources: list[Node], size: int, rows: int) -> Divisor | None:
    """For a `mean` of `size` elements. An earlier reduction may have taken the rows away already."""
    for node in sources:
        if node.name() in _BY_DIM and origin_of(node).origin is not Origin.WEIGHTS:
            whole, name = input_shape(node), reduces_first_dim(node) and operation_of(node)
            # Where the rows come second, and are as many as the first dim has, they are still there.
            if name == "Sum" and whole[:1] == (rows,) != output_shape(node)[:1]:
                return None
            size = whole.numel() if name == "Mean" else size
            return divisor_of_mean(sources_of(node, whole.numel()), size, rows)
    return Divisor(size)


def divisor_of_kernel(node: Node) -> Divisor | None:
    """For a loss function with `reduction="mean"` and a kernel of its own."""
    if saved(node, "reduction") != _MEAN:
        return None
    if (name := operation_of(node)).startswith("NllLoss"):
        return Divisor(saved(node, "total_weight").detach(), gives_nan=saved(node, "weight") is not None)
    shape = input_shape(node)
    return Divisor((shape[:-1] if name.startswith("Multi") else shape).numel())


def divisor_of_quotient(node: Node, *, is_scaled: bool) -> Divisor | None:
    """For those of torch's means that it makes by dividing a sum."""
    if output_shape(node).numel() != 1 or any(child for child, _ in node.next_functions[1:]):
        return None
    chain = [total := _below(node)]
    while len(chain) < 4 and any(child for child, _ in chain[-1].next_functions):
        chain.append(_below(chain[-1]))
    match list(map(operation_of, chain)):
        # Only C++ divides by a bare number: probabilities as targets.
        case ["Sum" | "Nansum", *_] | ["Neg", "Sum", *_] if node.name() == "DivBackward1":
            return Divisor(saved(node, "other"))
        case ["Sum", "MaskedFill", "Neg", "Sum"] if is_scaled:  # Label smoothing.
            return Divisor(saved(node, "other"))
        case ["Sum", _, *_] if _is_kl_div(chain[1]):  # "batchmean"
            rows, divisor = (input_shape(total) or [1])[0], saved(node, "other")
            return Divisor(rows) if divisor.is_cpu and divisor.item() == rows else None
        case ["Nansum", *_]:
            count = saved(total, "self").isnan().logical_not().sum()
        case ["Sum", "Mul", "Pow" | "Abs", "Sub"] if chain[1].next_functions[1][0] is None:
            if (weights := saved(chain[1], "other")).shape != input_shape(total):
                return None
            count = weights.sum()  # The `weight=` of mse_loss and l1_loss.
        case _:
            return None
    return Divisor(count, gives_nan=True, is_miscounted=(count != saved(node, "other")) & (count != 0))


def _below(node: Node) -> Node:
    return next(child for child, _ in node.next_functions if child is not None)


def _is_kl_div(node: Node) -> bool:
    """It is xlogy(t, t) - t * x or, with `log_target`, exp(t) * (t - x). A constant t makes no nodes."""
    form = operation_of(node), *(child and operation_of(child) for child, _ in node.next_functions)
    if form in (("Sub", None, "Mul"), ("Mul", None, "Sub")):
        return _below(node).next_functions[0][0] is None
    return form in (("Sub", "Xlogy", "Mul"), ("Mul", "Exp", "Sub"))
