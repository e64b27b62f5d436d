"""One microbatch's pass through a loss or a stage, and what cutting the batch would change in it."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

from purescale.comm.backend import Backend, local_backend
from purescale.comm.group import CollectiveError, Group
from purescale.comm.scope import LOSS_SCOPE
from purescale.gradients.batches.cutting import CutBatch
from purescale.gradients.batches.rows import batch_tensors
from purescale.gradients.losses.graph_scan import GraphScan, original_behind, scan_graph
from purescale.gradients.losses.linearity import MIXING, Dependence, LinearityWatch
from purescale.gradients.losses.origins import Note, Origin, annotate, origin_of
from purescale.gradients.losses.tracing import Tracer
from purescale.gradients.private import hooks_made
from purescale.modules.original import Original
from purescale.modules.replaying import Replay
from purescale.trees.private import nodes_made, write_count
from purescale.zero.graphs import nodes_behind

T = TypeVar("T")
_MOST_CACHED = 1024
IDLE_RANK = "batch norm and balancing losses need every rank to run, even with no rows: pass run_empty=True"


@dataclass
class LossCache:
    """What a function has learnt of its loss, so that a steady step need not look again."""

    has_local_statistics: bool
    counts_first: bool = False
    """Whether backward needs the true counts, and so a forward pass of its own. All ranks agree on it."""
    runs_empty: bool = False
    """Whether a rank with no rows must run it, to take part in batch norm. All ranks agree on it."""
    needs_tracing: bool = True
    compared_buffers: set[Hashable] = field(default_factory=set)
    """The `own_buffers` that are known to be the same on all ranks."""
    buffer_paths: dict[int, set[int]] = field(default_factory=dict)
    """For each stage, the paths on which it was tried whether its buffers depend on the number of rows."""
    checked: set[str] = field(default_factory=set)
    """The checks of values on the device that have been made before."""
    answers: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, ask: Callable[[], T]) -> T:
        if key not in self.answers:
            if len(self.answers) == _MOST_CACHED:
                self.answers.clear()
            self.answers[key] = ask()
        return cast(T, self.answers[key])


class MicrobatchPass:
    """It is the `LossScope` of the pass. With one rank and one microbatch, it looks at nothing.

    Attributes:
        problem: Why the result would not be one process's, if that is known.
        is_nonlinear: Whether its backward pass was right only if it started from the true count.
        draws: The generators' states before the latest `call`.
        replies: What it got from other ranks, other than by collectives.
        needs_peers: Whether it made any call with other ranks. `has_communicated` leaves out batch norm's.
    """

    is_rerun = has_communicated = needs_peers = False

    def __init__(
        self, cache: LossCache, rows: Backend, batch: CutBatch, index: int, *, traces: bool, stage: int = 0
    ) -> None:
        """`traces` is for a pass that builds no graph."""
        self.rows, self.has_local_statistics = rows, cache.has_local_statistics
        self.mesh = rows
        self.problem: str | None = None
        self.own_buffers: dict[Any, Any] = {}
        self.originals: set[Original] = set()
        self.cache, self.batch, self.index, self.stage = cache, batch, index, stage
        self.is_cut = rows.size > 1 or batch.count > 1
        self.tracer = Tracer() if traces and self.is_cut else None
        self.weights: Iterable[Tensor] = ()
        self._start, self._scan = (nodes_made(), hooks_made()), GraphScan()
        self.replies: list[Any] = []
        self._notes: dict[int, tuple[Tensor, int, Note]] = {}
        self._has_statistic = self.is_nonlinear = False
        self._watch: LinearityWatch | None = None

    @property
    def nodes(self) -> int:
        """How many autograd has made since the pass began. It tells one path through a model from another."""
        return nodes_made() - self._start[0]

    @property
    def row_count(self) -> int:
        return self.batch.rows(self.index)

    @contextmanager
    def forward(self, weights: Iterable[Tensor]) -> Iterator[None]:
        """Run the pass in here, and then ask about its results."""
        self.weights, token = weights, LOSS_SCOPE.set(self)
        try:
            if self.tracer is not None:
                self.tracer.declare(weights, Note(Origin.WEIGHTS))
            with torch.autograd.set_multithreading_enabled(False):  # For a backward pass inside the loss.
                yield
        except Exception as error:
            if self.problem is None or isinstance(error, CollectiveError):
                raise
            raise ValueError(self.problem) from error  # A loss may trip over a list that was wrongly cut.
        finally:
            LOSS_SCOPE.reset(token)
            self.weights, self.replies, self._notes = (), [], {}
            if self.tracer is not None:
                self.tracer.forget()

    def call(self, fn: Callable[..., Any], *inputs: Any) -> Any:
        """`fn(*inputs)`, where the inputs hold rows unless `receive` has said otherwise."""
        if self.is_cut:
            self.draws, self.replies = Replay(self.rows.device), []
        if (tracer := self.tracer) is None:
            return fn(*inputs)
        tracer.declare(
            [x for x in batch_tensors(inputs) if x.dim() and not tracer.knows(x)], Note(Origin.ROWS)
        )
        with tracer:
            return fn(*inputs)

    def among(self, group: Group) -> Group:
        self.has_communicated = self.needs_peers = True
        return group

    def transfer(self, send: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return send(x) if self._watch is None else self._watch.transfer(send, x)

    def communicate(self, call: Callable[[], T]) -> T:
        reply, self.has_communicated, self.needs_peers = call(), True, True
        self.replies += [reply] if self.is_cut and self.weights else []
        return reply

    @contextmanager
    def backward(self, roots: Iterable[Node], seeds: Iterable[Tensor | None]) -> Iterator[None]:
        """Run autograd in here. It stays on this thread, so that what it recomputes finds the scope."""
        scan = self._scan
        with torch.autograd.set_multithreading_enabled(False):
            if scan.may_be_nonlinear:
                with (watch := LinearityWatch()).over(list(nodes_behind(roots)), seeds):
                    self._watch = watch
                    yield
                self._watch = None
                scan.may_be_nonlinear, scan.dependence = not watch.is_final, watch.dependence
            else:
                yield
        self.is_nonlinear = scan.dependence is not Dependence.LINEAR
        if scan.dependence is Dependence.MIXED:
            self.problem = self.problem or MIXING

    def share_statistic(self, name: str) -> Backend:
        if self.batch.count > 1:
            self._refuse_partial(name)
        elif not self.is_rerun:
            return self.running_rows()
        return local_backend(self.rows.device)

    def running_rows(self) -> Backend:
        if not self.batch.has_idle_rank:
            return self.rows
        self.problem = self.problem or IDLE_RANK
        return local_backend(self.rows.device)

    def note_statistic(self, statistic: Tensor, source: Tensor, name: str) -> None:
        if not self.is_cut:
            return
        is_partial = self.batch.count > 1 and not self.has_local_statistics
        note = Note(Origin.STATISTIC, name if is_partial else None, name=name)
        self._has_statistic |= is_partial
        if self.tracer is not None:
            if self.tracer.note_of(source).origin is not Origin.WEIGHTS:
                self.tracer.declare([statistic], note)
        elif source.grad_fn is not None and origin_of(source.grad_fn).origin is not Origin.WEIGHTS:
            annotate(statistic, note)

    def receive(self, tensors: Iterable[Tensor], notes: Iterable[tuple[Tensor, Note]]) -> None:
        """Take in an earlier stage's outputs, and what its `notes_on` said of them."""
        if self.tracer is not None:
            self.tracer.declare(tensors, Note(Origin.ROWS, name="entrance"))
        for tensor, note in notes:
            self._has_statistic |= note.statistic is not None
            self.declare(tensor, note)

    def check(self, totals: Sequence[Tensor], *, is_plain: bool) -> None:
        """Look for a `problem` behind the loss."""
        if self.originals:
            find = partial(original_behind, totals, self.originals)
            self.problem = self.problem or self.cache.once(("originals", self.nodes), find)
        if not self.is_cut:
            return
        self.cache.needs_tracing = is_plain or self._has_statistic
        if statistic := next(filter(None, self.statistics(totals)), None):
            self._refuse_partial(statistic)

    def _refuse_partial(self, statistic: str) -> None:
        self.problem = self.problem or (
            f"the loss uses {statistic}, which each of the {self.batch.count} microbatches would "
            "take over its own rows. Use one microbatch, or pass local_statistics=True"
        )

    def declare(self, x: Tensor, note: Note) -> None:
        if self.tracer is None:
            annotate(x, note)
            self._notes[id(x)] = x, write_count(x), note
        else:
            self.tracer.declare([x], note)

    def known_note(self, x: Tensor) -> Note | None:
        """What was declared of a tensor. It may have no node of its own to keep that."""
        _, writes, note = self._notes.get(id(x), (x, 0, None))
        return note if note and writes == write_count(x) else None

    def statistics(self, outputs: Sequence[Tensor]) -> Sequence[str | None]:
        """The partial statistic behind each output. A graph is looked through only when its path is new."""
        if self.tracer is not None:
            return [self.tracer.note_of(x).statistic for x in outputs]
        nodes, hooks = self.nodes, hooks_made() != self._start[1]
        key = "scan", nodes, hooks, len(outputs), self.batch.count > 1, self._has_statistic, self.stage
        options = {"has_statistic": self._has_statistic, "is_local": self.has_local_statistics}
        self._scan = self.cache.once(key, partial(scan_graph, outputs, has_hooks=hooks, **options))
        self.problem = self.problem or self._scan.problem
        return self._scan.statistics
