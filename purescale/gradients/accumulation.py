"""Adding up losses and auxiliary results over microbatches and ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purescale.comm.scope import refuse
from purescale.gradients.auxiliary import Auxiliary
from purescale.gradients.closing import Agreed, ClosingVote, PathVote
from purescale.gradients.losses.counts import described, differs_in_form, explain_forms
from purescale.gradients.losses.finding import find_count
from purescale.gradients.losses.origins import Term
from purescale.gradients.losses.passes import MicrobatchPass
from purescale.gradients.mean import (
    Counted,
    Scalar,
    Sum,
    SumOfMeans,
    as_float64,
    divisor_of,
    terms_of,
    without_empty_nan,
)
from purescale.gradients.steady import CallPath
from purescale.zero.workspace import Workspace

MOST_MEANS = 31
WRONG_TYPE = "the loss function must return "
"""How a refusal begins that is raised as a TypeError."""
_UNPAIRED = (
    "the loss adds other Means and Sums in one rank or microbatch than in another, so they cannot be paired. "
    "Return the same terms everywhere, with ps.Mean(0 * total, 0) for one that is absent"
)


class Outcome(NamedTuple):
    """What all ranks learn of one batch."""

    loss: Any
    """With its aux, if any."""
    factor: Tensor | None
    """What the gradients must still be multiplied by."""
    counts: Tensor
    needs_counts: bool
    """Whether the gradients are right only if each backward pass started from the true counts."""
    faults: Tensor | None
    """Whether the terms differ in form, and whether the counts were misguessed. Only the device knows."""
    terms: str
    agreed: Agreed


@dataclass
class LossAccumulator:
    """One call's losses, among the ranks that take different rows. Nothing here waits for the device."""

    space: Workspace
    vote: ClosingVote
    microbatches: int
    has_aux: bool
    loss_scale: Any
    true_counts: Tensor | None
    path: CallPath
    closes_call: bool
    """Whether its vote is the call's last. A pipeline's last stage has one that others do not take."""

    def __post_init__(self) -> None:
        self.rows = self.space.rows
        self._wide, scale = partial(as_float64, device=self.rows.device), self.loss_scale
        self._scale = None if scale is None else self._wide(getattr(scale, "value", scale))
        self._aux = Auxiliary(self.rows, self.microbatches) if self.has_aux else None
        # A total and a count for the Sum and for each Mean, then the sums that check plain losses' counts.
        self._sums = torch.zeros(2 * (1 + MOST_MEANS) + 4, dtype=torch.float64, device=self.rows.device)
        self._pairs, self._form_sums = self._sums[:-4].view(-1, 2), self._sums[-4:]
        self._slots: int | slice = 1
        self._forms: list[int] = []  # For each microbatch: twice its terms, and 1 if the first is a Sum.
        self._has_many_counts = self._has_checks = False
        self._terms: Sequence[Term] | None = None
        self._guesses: Tensor | None = None

    def add(self, output: Any, scope: MicrobatchPass, loss_fn: Callable[..., Any], *inputs: Any) -> Tensor:
        """Count a microbatch's `output = loss_fn(*inputs)`, and give the totals to differentiate."""
        if self._aux is not None:
            if not isinstance(output, tuple) or len(output) != 2:
                refuse(f"{WRONG_TYPE}a pair (loss, aux), with has_aux=True")
                output = output, None
            self._aux.add(output[1])
            output, with_aux, loss_fn = output[0], loss_fn, lambda *inputs: with_aux(*inputs)[0]
        if isinstance(output := _usable(output), Tensor):
            scope.check([output], is_plain=True)
            count, terms, form_sums = find_count(scope, output, loss_fn, *inputs)
            has_sum, pairs, self._terms = (
                False,
                [(output.double() * count, count)],
                terms or self._terms or (),
            )
            if form_sums is not None:
                self._form_sums.add_(form_sums)
                self._has_checks = True
        else:
            has_sum, pairs = output.sum is not None, output.pairs()
            scope.check([total for total, _ in pairs], is_plain=False)
        totals, values, first = [], [], int(not has_sum)
        for slot, (total, count) in enumerate(pairs, start=first):
            total, wide = total.reshape(()).double(), self._wide(count).reshape(())
            may_be_empty = slot and (isinstance(count, Tensor) or not count)
            totals.append(without_empty_nan(total, wide) if may_be_empty else total)
            values += [self._wide(totals[-1]), wide]
            self._has_many_counts |= slot > first and (has_sum or _may_differ(count, pairs[0][1]))
        self._sums[2 * first : 2 * first + len(values)].add_(torch.stack(values))
        self._forms.append(2 * len(pairs) + has_sum)
        self._slots = first if len(pairs) == 1 else slice(first, first + len(pairs))
        return totals[0] if len(totals) == 1 else torch.stack([x.to(self.rows.device) for x in totals])

    def seed(self) -> Tensor:
        """The cotangent for the latest totals. Every rank first asks for it after the same microbatch.

        Unless the true counts were given, a guess at them keeps 16-bit gradients in range.
        """
        if self._guesses is None:
            if (counts := self.true_counts) is None:
                counts = self._pairs[:, 1] * self.microbatches
                self.rows.group.all_reduce(counts, "sum", label="loss").wait()
            self._guesses = divisor_of(counts)
        return (1 if self._scale is None else self._scale) / self._guesses[self._slots]

    def finish(self, dtype: torch.dtype) -> Outcome:
        """Every rank calls it. The sums ride on the call's vote."""
        forms, aux_forms = self._forms, [self._aux.join()] if self._aux is not None else []
        own = [any(form % 2 for form in forms), self._has_many_counts, self._has_checks]
        agreed, fits = self._agree([*own, *_moments(forms), *_moments(aux_forms)])
        has_sum, has_many_counts, has_checks, *moments = agreed.flags
        totals, counts = self._pairs.unbind(1)
        divisors, has_counted = divisor_of(counts), self.true_counts is not None
        loss, factor, faults = (totals / divisors).sum(), None, None
        is_guessed = self._guesses is not None and self.microbatches > 1
        if self._guesses is not None and (is_guessed or self._scale is not None):
            factor = self._guesses[1] / divisors[1]
        checks_guesses = is_guessed and (has_many_counts or has_counted)
        if has_checks or checks_guesses:
            is_misguessed = counts[0] != 0  # Never: a Sum has no count.
            if checks_guesses and self._guesses is not None:
                ratios = self._guesses / divisors  # One factor is right only if it is that of every term.
                errors = (ratios - (1 if has_sum or has_counted else ratios[1])).abs().where(counts != 0, 0)
                is_misguessed = (errors > 1e-9 * ratios).any()
            faults = torch.stack([differs_in_form(self._form_sums, divisors[1]), is_misguessed])
            if not faults.is_cpu:  # The host will hear of it late. Meanwhile, nothing must look right.
                poison = torch.ones_like(loss).masked_fill(faults.any(), torch.nan)
                loss, factor = loss * poison, poison if factor is None else factor * poison
        if factor is not None and self._scale is not None:
            factor = factor / self._scale
        result: Any = loss.to(dtype)
        problem = None if _are_equal(*moments[:3]) else _UNPAIRED
        if self._aux is not None and fits:
            aux, mismatch = self._aux.finish(is_alike=_are_equal(*moments[3:]))
            result, problem = (result, aux), problem or mismatch
        if problem is not None and agreed.problem is None:
            self.vote.refuse(problem)
            agreed = agreed._replace(problem=problem)
        terms = described(self._terms) if self._terms is not None and faults is not None else ""
        needs_counts = is_guessed and bool(has_many_counts)
        return Outcome(result, factor, counts, needs_counts, faults, terms, agreed)

    def _agree(self, flags: list[int]) -> tuple[Agreed, bool]:
        """Add up the sums and the flags. It also says whether this rank's fit what was assumed of them."""
        if self.closes_call:
            if self.space.sharers.rank:  # The first of them speaks for their rows.
                self._sums.zero_()
            return self.vote.start(self.space.peers, flags, self._sums).wait(), True
        if self.rows.size == 1:
            return replace(self.vote, path=PathVote).start(self.rows, flags, self._sums).wait(), True
        if (last := self.path.assumed()) is None:
            agreed = replace(self.vote, path=PathVote).start(self.rows, flags, self._sums).wait()
            heard = agreed, 0 if self._aux is None else self._aux.summed_size()
            return agreed, not self.path.note(flags, heard if _are_equal(*agreed.flags[-3:]) else None)
        agreed, aux_size = last.heard
        self.rows.group.all_reduce(self._sums, "sum", label="loss").wait()
        if (is_wrong := self.path.note(flags, last.heard)) and aux_size:
            self.rows.group.all_reduce(self._sums.new_zeros(aux_size), "sum", label="aux").wait()
        return agreed, not is_wrong


def verdict_on(terms: str, has_counted: bool, faults: list[bool]) -> str | None:
    """What an outcome's `faults` mean, once the host has them."""
    if faults[0]:
        return explain_forms(terms)
    if faults[1] and has_counted:
        return (
            "the loss gave other counts when it was called again on the same batch. Let it depend only on "
            "its arguments and on the generators of torch, NumPy and random, or use one microbatch"
        )
    if faults[1]:
        return (
            "an asynchronous pipeline cannot know the counts of an update's Means and Sums before its first "
            "backward pass, and they differ by microbatch. Return one ps.Mean(total, count), or use a "
            "synchronous schedule"
        )
    return None


def _usable(loss: Any) -> Tensor | SumOfMeans:
    """The loss; or, if it is refused, one with which this rank keeps in step until the others have heard."""
    terms = terms_of(loss) if isinstance(loss, Counted) else None
    for total, count in [(loss, 1)] if terms is None else terms.pairs():
        is_floating = isinstance(total, Tensor) and total.is_floating_point()
        if not is_floating or total.numel() != 1:
            found = f"{total.dtype} {tuple(total.shape)}" if torch.is_tensor(total) else type(total).__name__
            hint = "; pass has_aux=True to return more" if isinstance(total, tuple) else ""
            refuse(f"{WRONG_TYPE}a floating scalar tensor, or a ps.Mean or ps.Sum of one, not {found}{hint}")
        elif isinstance(count, Tensor) and count.numel() != 1:
            refuse(f"{WRONG_TYPE}a Mean whose count is a scalar, not of shape {tuple(count.shape)}")
        elif isinstance(count, Tensor) and count.requires_grad:
            refuse("no gradient can pass through the loss's count; give ps.Mean count.detach()")
        elif terms and len(terms.means) > MOST_MEANS:
            refuse(f"a loss may add at most {MOST_MEANS} Means: add the totals of those with one count")
        else:
            continue
        return terms_of(Sum(total.sum() if is_floating else torch.zeros((), requires_grad=True)))
    return terms or loss


def _may_differ(count: Scalar, other: Scalar) -> bool:
    return count is not other and (isinstance(count, Tensor) or isinstance(other, Tensor) or count != other)


def _moments(values: list[int]) -> list[int]:
    """Summed over the ranks, these tell whether all their values `_are_equal`."""
    return [len(values), sum(values), sum(x * x for x in values)]


def _are_equal(count: int, total: int, squares: int) -> bool:
    return count * squares == total**2
