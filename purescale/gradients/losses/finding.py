"""Finding the terms and counts of a pass's plain scalars, if need be by calling the loss again."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from purescale.gradients.batches.rows import Batch, batch_tensors
from purescale.gradients.losses.counts import LossCount, count_loss, means_of, problem_with, without_count
from purescale.gradients.losses.graph_scan import statistic_behind
from purescale.gradients.losses.insides import may_be_over_no_rows
from purescale.gradients.losses.lists import call_on_rows, depth_of_rows
from purescale.gradients.losses.origins import Note, Origin, Term, origin_of
from purescale.gradients.losses.passes import MicrobatchPass
from purescale.gradients.losses.probing import Findings, compare_with_rerun, form_of, has_unsure_counts, probe
from purescale.gradients.losses.rerun import Rerun
from purescale.gradients.losses.terms import Reading

T = TypeVar("T")
_UNREPEATED = "counts that a rerun does not repeat"


def find_count(scope: MicrobatchPass, loss: Tensor, loss_fn: Callable[..., Any], *inputs: Any) -> LossCount:
    """That of the plain scalar that `loss_fn(*inputs)` gave. The last input is the microbatch."""
    if not scope.is_cut:
        return LossCount(1)
    scalar = _Scalar(scope, loss, None, loss_fn, inputs[:-1], inputs[-1:])
    terms = scalar.true_terms() or scalar.shown.terms
    if not (problem := problem_with(terms, scope.rows.size)):
        return count_loss(loss, terms, not scope.batch.is_empty(scope.index), scope.rows.device)
    if (whole := scope.batch.source(scope.index)).doubt or scalar.depth is not None:
        problem += ". Rows in lists are cut by hand, as ps.Microbatches([first, second])"
        problem += "" if whole.doubt else ", and fields go in a dict"
    scope.problem = scope.problem or problem
    return LossCount(1)


def call_stage(scope: MicrobatchPass, fn: Callable[[Any], Any], x: Any, again: Callable[[Any], Any]) -> Any:
    """`scope.call`, where scalars among the results may become terms of the loss. `again` has no effects."""
    output = scope.call(fn, x) if scope.stage else call_on_rows(scope, fn, x, again)
    key = "is plain", scope.stage, scope.tracer is None, scope.nodes
    if not scope.is_cut or key in scope.cache.answers or scope.batch.is_empty(scope.index):
        return output
    inputs, is_plain = ([x], []) if scope.stage else ([], [x]), True
    for place, y in enumerate(_scalars_in(output)):
        if scope.known_note(y) is None and (terms := _Scalar(scope, y, place, again, *inputs).true_terms()):
            statistic = statistic_behind(y) if scope.tracer is None else scope.tracer.note_of(y).statistic
            scope.declare(y, Note(Origin.ROWS, statistic, tuple(terms)))
            is_plain = False
    if is_plain:
        scope.cache.once(key, bool)
    return output


def notes_on(scope: MicrobatchPass, outputs: Sequence[Tensor]) -> list[tuple[Tensor, Note]]:
    """What a later stage must know of these tensors, besides that they hold rows."""
    if not scope.is_cut:
        return []
    pairs = zip(outputs, scope.statistics(outputs), strict=True)
    notes = [(x, _note_of(scope, x)._replace(statistic=statistic)) for x, statistic in pairs]
    return [(x, note) for x, note in notes if note != Note(Origin.ROWS)]


class _Scalar:
    """A result of `fn(*others, *batch)`: the loss, or the one at a `place` among a stage's scalars.

    Attributes:
        shown: What the pass's own graph or trace shows of it.
        depth: That of the batch's lists which may hold its rows.
    """

    def __init__(
        self, scope: MicrobatchPass, x: Tensor, place: int | None, fn: Any, others: Any, batch: Sequence[Any]
    ) -> None:
        self._scope, self._place, self._fn, self._others, self._batch = scope, place, fn, others, batch
        self.depth: int | None = None
        self.shown = Reading(scope, x, scope.row_count, place is None, batch)
        has_no_graph = x.grad_fn is None if scope.tracer is None else scope.tracer.has_met_compiled
        self._is_opaque = has_no_graph or bool(self.shown.opaque)
        # A loss may ask for its own rows' statistics, or gather all and divide by their number.
        self._may_mix_rows = scope.has_local_statistics or scope.has_communicated

    def true_terms(self) -> list[Term]:
        """Empty if they are those shown."""
        if self.shown.is_bare and not self._is_opaque and not self._is_doubtful(self.shown):
            return []
        scope, whole = self._scope, self._scope.batch.source(self._scope.index)
        if self._batch and self.shown.rows == whole.rows:
            self.depth = depth_of_rows(scope, self._fn, self._others)
        if self.depth is not None and whole.doubt:  # Then they cannot be fields.
            self.shown = replace(self.shown, rows=len(whole.like_lists[self.depth][0]), are_rows_listed=True)

        best = self.shown
        if self._is_opaque:
            # A loss may be a constant in one call, and come from a frozen part of the model in the next.
            is_hidden = self._place is None and (scope.tracer is None or not best.terms)
            found = Findings(hides_terms=True) if is_hidden else self._once(compare_with_rerun, best.terms)
            if found.refused:
                return [found.refused]
            best = self._hidden() if found.hides_terms else best

        found = self._probe(best)
        if found.refused:
            return [found.refused]
        if best is self.shown and found.hides_terms:
            best = self._hidden()
        elif best is self.shown and found.penalties:
            best = replace(best, penalties=found.penalties)
        if found.has_mean_per_row and self.depth is not None and (means := means_of(best.terms)):
            # Items weigh alike if they are rows, and by their counts if they are fields.
            return [*best.terms, Term("rows or fields", Origin.WEIGHTS, constants=(means[0].count or 0,))]
        return [] if best is self.shown else best.terms

    def _probe(self, reading: Reading) -> Findings:
        is_doubtful = self._is_doubtful(reading)
        if not reading.terms or without_count(reading.terms) or (reading.is_bare and not is_doubtful):
            return Findings()
        ask = partial(probe, rows=self.shown.rows, may_mix_rows=self._may_mix_rows)
        return self._once(ask, reading.terms, key=is_doubtful)

    def _is_doubtful(self, reading: Reading) -> bool:
        """Whether something inside its means calls for a probe."""
        if self._may_mix_rows or not reading.rows:
            return False
        if reading.scope.tracer is not None:
            return any(any(term.inside) for term in means_of(reading.terms))
        key = "inside", self._scope.stage, self._place, self._scope.nodes
        return self._scope.cache.once(key, partial(may_be_over_no_rows, reading.means))

    def _once(self, ask: Callable[..., T], terms: list[Term], key: Hashable = None) -> T:
        """`ask(terms, traced)`, or its answer for an earlier scalar of this form."""
        scope = self._scope
        form = scope.tracer is None, self._is_opaque, self.depth, not self.shown.rows, form_of(terms)
        key = getattr(ask, "func", ask), key, scope.stage, self._place, form
        return scope.cache.once(key, partial(ask, terms, self._traced))

    def _hidden(self) -> Reading:
        """That of a rerun, unless it shows nothing. Every step must then make one."""
        if not (rerun := self._rerun()) or not rerun.terms:
            return self.shown
        rerun.zero_nans(self.shown.opaque if rerun.dividers else ())
        is_unsure = self._once(has_unsure_counts, rerun.terms) if means_of(rerun.terms) else False
        if is_unsure:
            again, first = rerun.value, self.shown.value.detach().to(rerun.value)
            differs = ~again.isclose(first, 16 * torch.finfo(again.dtype).eps, equal_nan=True).reshape(())
            rerun.terms.append(Term(_UNREPEATED, Origin.WEIGHTS, is_miscounted=differs))
        return rerun

    def _traced(self, times: int = 1, variation: int | None = None) -> list[Term]:
        return rerun.terms if (rerun := self._rerun(times, variation)) else []

    def _rerun(self, times: int = 1, variation: int | None = None) -> Reading | None:
        scope, others, shown = self._scope, self._others, self.shown
        rerun = Rerun(scope, Origin.ROWS if self._is_opaque else Origin.CONSTANTS, variation)
        notes = [_note_of(scope, x) for x in _scalars_in(others)]
        batch = [scope.batch[scope.index] for _ in self._batch]  # The first call may have edited its own.
        with rerun.running():
            if self.depth is None:
                inputs = rerun.with_more_rows([*others, *batch], shown.rows, times)
            else:
                inputs = rerun.with_longer_lists(others, Batch(batch[0]), self.depth, times)[0]
            rerun.receive((), zip(_scalars_in(inputs[: len(others)]), notes, strict=True))
            result = rerun.call(self._fn, *inputs)
            value = result if self._place is None else _scalars_in(result)[self._place]
            rows = shown.rows * (times if self.depth is None or shown.are_rows_listed else 1)
            return Reading(rerun, value, rows, True, self._batch, shown.are_rows_listed)
        return None


def _note_of(scope: MicrobatchPass, x: Tensor) -> Note:
    if x.dim() > 1:
        return Note(Origin.ROWS)
    if note := scope.known_note(x):
        return note
    if x.numel() == 1 and (terms := Reading(scope, x, scope.row_count, is_loss=False).terms):
        return Note(max(term.origin for term in terms), terms=tuple(terms))
    if scope.tracer is not None:
        return Note(scope.tracer.note_of(x).origin)
    if x.grad_fn is None:
        return Note(Origin.ROWS if x.dim() else Origin.CONSTANTS)
    origin = origin_of(x.grad_fn).origin
    return Note(Origin.ROWS if origin is Origin.CONSTANTS else origin)


def _scalars_in(value: Any) -> list[Tensor]:
    return [x for x in batch_tensors(value) if not x.dim() and x.is_floating_point()]
