"""One call of a loss over a batch: what `value_and_grad`, `evaluate` and pipelines do around its passes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purescale.comm.deferred import Verdict
from purescale.comm.group import CollectiveError
from purescale.comm.scope import LOSS_SCOPE, refuse
from purescale.comm.undispatched import requiring_dispatch
from purescale.gradients.accumulation import WRONG_TYPE, LossAccumulator, Outcome, verdict_on
from purescale.gradients.arguments import Arguments
from purescale.gradients.batches.cutting import CutBatch
from purescale.gradients.batches.same_rows import require_same_rows
from purescale.gradients.closing import ClosingVote
from purescale.gradients.draws import Draws
from purescale.gradients.losses.passes import IDLE_RANK, LossCache, MicrobatchPass
from purescale.gradients.steady import CallPath
from purescale.layout.axes import IN_MODEL_AXES, ROW_AXES, SEQUENCE_AXES
from purescale.layout.layout import ShardLayout
from purescale.layout.sharded import Sharded
from purescale.modules.autocast import mixed_precision, outside_autocast
from purescale.modules.empty_batches import allowing_no_rows
from purescale.trees.devices import outside_inference_mode
from purescale.trees.dry import note_role
from purescale.trees.generators import ambient_generators, forked
from purescale.trees.outline import PyTree, tensors_in
from purescale.trees.params import Structure
from purescale.trees.private import is_transformed
from purescale.trees.ranges import named_range
from purescale.trees.split_value import with_whole_values
from purescale.zero.graphs import leaves_behind
from purescale.zero.session import SKIPPED_FUNCTION, Session
from purescale.zero.workspace import Workspace

_BACKWARD = {"B": "backward", "I": "backward for inputs", "W": "backward for weights"}
_VOID = "some rank did not take the path of its last call, so the call must run again"
# The loss runs even on no rows if the model has such a module, as all ranks take part in its statistics.
_TAKES_STATISTICS = {"purescale.moe.layers.Layer"}
Passes = Callable[["LossCall", Session, CutBatch, bool], tuple[Outcome, PyTree]]
"""Runs all microbatches, backward too if the flag is set, and closes the vote. It gives the new buffers."""


@dataclass(frozen=True)
class Objective:
    """A loss function with its options. If it `is_scheduled`, a pipeline runs exactly those microbatches."""

    fn: Callable[..., Any]
    microbatches: int
    has_aux: bool
    run_empty: bool
    cache: LossCache
    sequence_dim: int
    is_scheduled: bool = False


class Caller(NamedTuple):
    """The function that the user called. It `is_nested` inside a loss that takes gradients."""

    name: str
    differentiates: bool
    is_nested: bool

    def refuse_lost_gradient(self, results: Any, own: Any = ()) -> None:
        """Results are cut off from the graph, so they may depend only on the call's `own` tensors."""
        if self.is_nested and _trained_leaves(results) - _trained_leaves(own):
            refuse(
                f"{self.name} was called inside a loss, on tensors that the loss's gradient needs, "
                "and none would pass through it. Call the function itself, on weights that are among the "
                "parameters (frozen=, if they are not to move), with torch.func.grad for an inner gradient. "
                "If none should pass, call it under torch.no_grad()"
            )


@contextmanager
def calling(name: str, params: PyTree, spaces: Iterable[Workspace], differentiates: bool) -> Iterator[Caller]:
    """Set torch's modes for a call. However it ends, the copies of offloaded weights in `spaces` have."""
    if is_transformed():
        raise ValueError(
            f"{name} does not work under torch.func transforms. Use torch.func.grad on the loss or on the "
            "chained stages, with ps.unshard for sharded parameters"
        )
    caller = Caller(name, differentiates, is_nested=LOSS_SCOPE.get() is not None and torch.is_grad_enabled())
    caller.refuse_lost_gradient(params)
    has_waited = False
    try:
        with outside_inference_mode(), torch.set_grad_enabled(differentiates or caller.is_nested):
            yield caller
        has_waited = differentiates  # For its gradients.
    finally:
        for offload in () if has_waited else filter(None, (space.offload for space in spaces)):
            offload.synchronise()


@dataclass
class LossCall:
    """One rank's part in a call. Whoever runs the passes gets their microbatches, seeds and scopes here."""

    objective: Objective
    space: Workspace
    caller: Caller
    key: int | None = None
    loss_scale: Any = None
    buffers: PyTree = None
    arguments: Arguments = field(default_factory=Arguments)

    def __post_init__(self) -> None:
        self.backend, self.rows, self.cache = self.space.backend, self.space.rows, self.objective.cache
        self.draws = Draws(self.key, self.backend)
        self.path = CallPath(self.space)
        self.vote = ClosingVote(self.draws.drawn, self.cache.compared_buffers, self.path.vote)
        self.true_counts: Tensor | None = None
        self.afterwards: list[Callable[[LossCall], object]] = []
        """What is done with the new buffers, once the ranks know that the call stands."""
        self._alternates = False  # Whether each forward pass is followed at once by its backward pass.

    def run(self, params: Sharded, batch: PyTree, passes: Passes) -> Any:
        """The loss, then the gradients and the new buffers if there are any.

        Backward passes start from a guess at the counts, and the gradients are corrected at the end. A loss
        for which that proves wrong is run again, and from then on has its counts found by forward passes
        first. So is one whose batch norm missed a rank with no rows, or in which autograd skipped a Function,
        and a call that was wrongly assumed to take the path of the last.
        """
        note_role("weights", (params, others := self.arguments.trees))
        path, kind = self.path, (self.caller.differentiates, self.buffers is None, self.cache.counts_first)
        path.recall(*kind, communicates=self.objective.run_empty or self._communicates())
        forget_checks = self.backend.checks.mark()
        with self.draws:
            parts = self.cut(batch)  # Its vote travels while the weights are gathered.
            session = Session(params, self.space, others, differentiate=self.caller.differentiates)
            path.follow(session)
            guesses = parts.agree().count > 1 and self.caller.differentiates
            path.note(parts.vote, parts.memory)
            try:
                if guesses and self.cache.counts_first:
                    with forked(ambient_generators(self.backend.device)):  # The next passes repeat its draws.
                        self.true_counts, guesses = passes(self, session, parts, False)[0].counts, False
                self._alternates = self.caller.differentiates and not self.objective.is_scheduled
                outcome, buffers = passes(self, session, parts, self.caller.differentiates)
            except RuntimeError as error:
                session.require_unwritten()  # Autograd trips over such a write, and names no weight.
                if path.dropped_error is not None:
                    error.add_note(f"This rank had left a pass early, after {path.dropped_error}")
                raise
        path.settle(changes := outcome.agreed.path)
        self.draws.use_up(() if changes.is_void else outcome.agreed.drawn)
        session.close()
        problem = _VOID if changes.is_void else outcome.agreed.problem or ""
        session.reach.is_astray &= not problem  # A refused loss may have reached nothing for that reason.
        grads = session.finish(outcome.factor) if self.caller.differentiates else None
        needs_counts = not problem and (outcome.needs_counts or outcome.agreed.is_nonlinear)
        if needs_counts and guesses:
            self.cache.counts_first = True
        elif problem.startswith(IDLE_RANK):
            self.cache.runs_empty = True
        elif changes.is_void:
            self.cache.answers.clear()  # These and its checks may have come from made-up values.
            forget_checks()
        elif problem != SKIPPED_FUNCTION:
            self.require_right(outcome)
            path.remember()
            if self.backend.size > 1 and (path.communicates or changes.has_communicated):
                parts.keep_blank()
            more = [x for x in (grads, buffers) if x is not None]
            return (outcome.loss, *more) if more else outcome.loss
        del session, grads, buffers
        self.cache.buffer_paths.clear()  # What was found on them is dropped with this run.
        return replace(self).run(params, batch, passes)

    def cut(self, batch: PyTree, *, copies: bool = False) -> CutBatch:
        objective, check = self.objective, self._require_shared if self.space.mesh else None
        options: dict[str, Any] = {"is_scheduled": objective.is_scheduled, "runs_empty": objective.run_empty}
        options |= {"communicates": self._communicates(), "copies": copies, "last": self.path.assumed()}
        return CutBatch(batch, objective.microbatches, self.backend, check=check, **options)

    def _require_shared(self, batch: CutBatch) -> None:
        """The ranks that split values must have one batch, and draw one mask for a whole value."""
        is_first, dim = "rows" not in self.cache.checked, self.objective.sequence_dim
        self.cache.checked.add("rows")
        seeds, tensors = [base % 2**63 for base in self.draws.bases], [x for _, x in batch.tensors()]
        self.draws.bases = require_same_rows(
            self.space.sharers, tensors, batch.list_checksums(), seeds, may_wait=is_first
        )
        if (
            self.space.layout.size(*SEQUENCE_AXES) > 1
            and tensors
            and not any(-x.dim() <= dim < x.dim() for x in tensors)
        ):
            raise ValueError(
                f"the context axis cuts dim {dim}, which no tensor of the batch has: their shapes are "
                f"{[tuple(x.shape) for x in tensors]}. Pass the dim of the positions as sequence_dim="
            )

    def _communicates(self) -> bool:
        return self.cache.runs_empty or any(map(_has_collectives, self.space.layouts))

    def loss_fn(self, session: Session) -> Callable[..., Any]:
        """The objective, for one microbatch, with the call's further arguments."""
        fn = self.arguments.bound(self.objective.fn, session, self.backend.device)
        return fn if self.space.mesh is None else lambda *inputs: with_whole_values(fn(*inputs))

    def accumulator(self, batch: CutBatch) -> LossAccumulator:
        options = self.objective.has_aux, self.loss_scale, self.true_counts, self.path
        return LossAccumulator(self.space, self.vote, batch.count, *options, not self.objective.is_scheduled)

    def runs(self, batch: CutBatch, index: int) -> bool:
        """Whether this rank is to call the loss on a microbatch."""
        return (batch.runs_empty or not batch.is_empty(index)) and not self.path.skips

    @contextmanager
    def forward(
        self, session: Session, weights: Iterable[Tensor], batch: CutBatch, index: int, stage: int = 0
    ) -> Iterator[MicrobatchPass]:
        """Run a microbatch's forward pass in here."""
        # Only the last stage learns whether the loss needs a trace.
        traces = not torch.is_grad_enabled() and (self.objective.is_scheduled or self.cache.needs_tracing)
        scope = MicrobatchPass(self.cache, self.rows, batch, index, traces=traces, stage=stage)
        weights = [*weights, *session.other_weights] if session.other_weights else weights
        phase = session.phase(("F", stage), keep=self._alternates)
        autocast = mixed_precision(self.space.layout.precision, self.backend.device)
        dispatch = requiring_dispatch(self.space.layout.size(*IN_MODEL_AXES) > 1)
        named = named_range("forward of stage", stage)
        dropping = self.path.dropping_void_errors()
        with named, autocast, phase, dropping, scope.forward(weights), allowing_no_rows(), dispatch:
            yield scope
        self.vote.own_buffers |= scope.own_buffers
        self.path.has_communicated |= scope.needs_peers
        self.vote.refuse(scope.problem)

    @contextmanager
    def backward(self, session: Session, scope: MicrobatchPass, kind: str, is_last: bool) -> Iterator[None]:
        """Run its backward pass in here, or the half "I" or "W". After the last, the stage is reduced."""
        phase = session.phase((kind, scope.stage), backward=True, closes=[scope.stage] * is_last)
        device, named = self.backend.device, named_range(_BACKWARD[kind], "of stage", scope.stage)
        with named, mixed_precision(self.space.layout.precision, device), outside_autocast(device), phase:
            token = LOSS_SCOPE.set(scope)
            try:
                with self.path.dropping_void_errors():
                    yield
            except RuntimeError as error:
                # A refused pass may have left its graph unfit. This rank must still get to the vote.
                if not (scope.problem or self.vote.problem) or isinstance(error, CollectiveError):
                    raise
            finally:
                LOSS_SCOPE.reset(token)
        self.vote.refuse(scope.problem)
        self.vote.is_nonlinear |= scope.is_nonlinear
        self.path.has_communicated |= scope.needs_peers

    def require_right(self, outcome: Outcome) -> None:
        """Raise what is wrong with an outcome that all ranks have."""
        if outcome.agreed.has_failed_check:
            self.backend.checks.require()
        if outcome.agreed.problem is not None:
            if outcome.agreed.problem.startswith(WRONG_TYPE):
                raise TypeError(outcome.agreed.problem)
            refuse(outcome.agreed.problem)
            return
        if outcome.faults is not None:
            has_counted = self.true_counts is not None
            self.check("counts", outcome.faults, partial(verdict_on, outcome.terms, has_counted))
        for finish in self.afterwards:
            finish(self)

    def check(self, name: str, values: Tensor, verdict: Verdict) -> None:
        """Check values that all ranks have. On a GPU, only the first check of this name waits for them."""
        self.backend.checks.add(values, verdict)
        if values.is_cpu or name not in self.cache.checked:
            self.cache.checked.add(name)
            self.backend.checks.require()


def _has_collectives(layout: ShardLayout) -> bool:
    """Whether the model is known to call collectives, rows or no rows."""
    shares_statistics = layout.size(*ROW_AXES) > 1 and _takes_statistics(layout.outline.structure)
    return shares_statistics or any(axis in IN_MODEL_AXES for axis, _ in layout.axes)


@lru_cache(16)
def _takes_statistics(structure: Structure) -> bool:
    return any(not _TAKES_STATISTICS.isdisjoint(classes) for _, classes in structure.modules)


def _trained_leaves(tree: Any) -> set[Tensor]:
    """Those that take gradients. A module's own parameters, such as a teacher's, are not a loss's."""
    tensors = [x for x in tensors_in(tree) if x.requires_grad]
    leaves = [x for x in tensors if x.grad_fn is None] + list(leaves_behind(tensors))
    return {x for x in leaves if not issubclass(type(x), nn.Parameter)}
