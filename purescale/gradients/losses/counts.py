"""The count by which one microbatch's plain scalar loss is weighted in the whole batch's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from purescale.gradients.losses.origins import Origin, Term
from purescale.gradients.mean import Scalar, as_float64

_ADVICE = (
    "Return ps.Mean(total, count) for a mean, such as ps.Mean((losses * mask).sum(), mask.sum()), or "
    "ps.Sum(total) for a sum. They add, as in ps.Mean(a, tokens) + 0.1 * ps.Mean(b, rows) + penalty"
)
_OF_ONE = math.asinh(1e9)
_GATHERED = ("sum", "all_reduce", "all_gather")
_SHARED_OUT = (
    "the loss divides a term that all ranks share by their number, but the mean over the ranks is taken "
    "anyway. Do not divide by backend.size; to keep that factor, return ps.Mean(loss, 1)"
)


class LossCount(NamedTuple):
    """Weighting by its `value` is right if all microbatches of all ranks have the same *form*.

    That is a hash of the terms' factors, the ratios of their counts, and the penalties' constants.
    """

    value: Scalar
    terms: Sequence[Term] = ()
    form_sums: Tensor | None = None
    """To be added up for `differs_in_form`. A bare mean has none."""


def means_of(terms: Sequence[Term]) -> list[Term]:
    """The means over the rows. Rows that came in element by element look like constants."""
    means = [term for term in terms if term.count is not None]
    over_rows = [term for term in means if term.origin is Origin.ROWS]
    return over_rows or [term for term in means if term.origin is not Origin.WEIGHTS]


def without_count(terms: Sequence[Term]) -> Term | None:
    """The first term that reads the rows, and is no mean."""
    return next((term for term in terms if term.count is None and term.origin is Origin.ROWS), None)


def problem_with(terms: Sequence[Term], ranks: int) -> str | None:
    """Why these have no count, whatever the other microbatches hold."""
    if unknown := without_count(terms):
        return f"{unknown.problem or _unknown(unknown.name)}. {_ADVICE}"
    for term in terms:
        is_shared = term.origin is Origin.STATISTIC and term.count is None and term.name in _GATHERED
        if is_shared and ranks > 1 and 1 / ranks in _numbers(term.factors):
            return _SHARED_OUT
    return None


def count_loss(loss: Tensor, terms: Sequence[Term], has_rows: bool, device: torch.device) -> LossCount:
    """A sum of means whose counts go together, and of terms that are the same everywhere, has one weight."""
    means, facts, misses = means_of(terms), [x for term in terms for x in term.factors], []
    counts = [term.count for term in means if term.count is not None]
    coarse: list[Scalar] = []
    if not means:
        # A constant 0 is how a loss says that it had nothing to count.
        counts = [float(has_rows) if terms else loss.detach().reshape(()) != 0]
        if all(term.origin is not Origin.STATISTIC for term in terms):
            coarse = [loss.detach().reshape(())]
            facts += coarse
    elif len(counts) > 1:
        coarse = counts
        first, *others = (as_float64(n, device) if isinstance(n, Tensor) else n for n in counts)
        facts += [len(counts)] + [other / (first + (first == 0)) for other in others]
        misses += [torch.as_tensor((first == 0) & (other != 0)) for other in others]
    for term in terms:
        facts += () if term in means else term.constants
        misses += () if term.is_miscounted is None else [term.is_miscounted]
    count = as_float64(counts[0], device) if isinstance(counts[0], Tensor) else counts[0]
    if not isinstance(form := _hash(facts, device), Tensor) and not form and not misses:
        return LossCount(count, terms)
    form = as_float64(form, device).nan_to_num(0, 0, 0)  # Where nothing was counted, a factor may be NaN.
    missed = sum(as_float64(x, device) for x in misses)
    sums = count * form, count * form**2, count * sum(map(_rounding, coarse)) ** 2, missed
    return LossCount(count, terms, torch.stack([as_float64(x, device) for x in sums]))


def differs_in_form(form_sums: Tensor, count: Tensor) -> Tensor:
    """Whether the form varies by more than rounding, or a count was wrong."""
    mean, mean_square, rounding = (form_sums[:3] / count).unbind()
    return (mean_square - mean**2 > 1e-14 * (1 + mean_square) + 16 * rounding) | (form_sums[3] != 0)


def explain_forms(terms: str) -> str:
    """For a loss that `differs_in_form`, with its terms as `described`, if this rank has seen them."""
    if terms == described([]):
        return (
            "the loss differs between ranks or microbatches, and shows no mean to take a count from, as "
            f"when it went through a Python number. {_ADVICE}"
        )
    return (
        f"the loss{f', {terms},' if terms else ''} has no one count: its means' counts do not go "
        f"together, or a factor or another term differs between ranks or microbatches. {_ADVICE}"
    )


def described(terms: Sequence[Term]) -> str:
    """Such as "nll_loss + 0.1 * mean"."""
    factors = [math.prod(_numbers(term.factors)) for term in terms[:4]]
    words = [x.name if k == 1 else f"{k:.4g} * {x.name}" for k, x in zip(factors, terms, strict=False)]
    return " + ".join(words + ["..."] * (len(terms) > len(words))) or "a constant"


def _unknown(name: str) -> str:
    if name == "compiled_function" or "." in name:  # A trace may see its operators.
        return "the loss ends in compiled code, and fails without gradients or uncompiled"
    what = "an earlier stage" if name == "entrance" else repr(name)
    return (
        f"the loss has a term that reads the batch's rows and ends in {what}, not in one of torch's means, "
        "so its count over ranks and microbatches cannot be told"
    )


def _numbers(scalars: Sequence[Scalar]) -> list[float]:
    return [x for x in scalars if not isinstance(x, Tensor)]


def _hash(facts: Sequence[Scalar], device: torch.device) -> Scalar:
    """Near 0 where all are 1. A change of any by a small share of itself changes the hash about as much."""
    total: Scalar = sum(_mix(n) * (math.asinh(1e9 * x) - _OF_ONE) for n, x in enumerate(_numbers(facts)))
    if tensors := [as_float64(x, device) for x in facts if isinstance(x, Tensor)]:
        places = torch.arange(len(tensors), dtype=torch.float64, device=device)
        mixers = (1.5 + 0.5 * (places + 0.5).sin()) * (1 - 2 * (places % 2))
        total = total + mixers.dot((1e9 * torch.stack(tensors)).asinh() - _OF_ONE)
    return total


def _mix(place: int) -> float:
    """Unrelated weights, so that two changes do not cancel. Signs alternate, so the hash stays small."""
    return (1.5 + 0.5 * math.sin(place)) * (1 - 2 * (place % 2))


def _rounding(x: Scalar) -> float:
    is_narrow = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
    return max(torch.finfo(x.dtype).eps, 1e-6) if is_narrow and isinstance(x, Tensor) else 0.0
