"""Calling a loss or a stage again on one rank alone: traced, eager, with no gradients or messages."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from purescale.comm.group import Call, Group, Wait
from purescale.gradients.batches.rows import Batch, batch_tensors, repeat_rows
from purescale.gradients.losses.origins import Note, Origin
from purescale.gradients.losses.passes import MicrobatchPass
from purescale.gradients.losses.tracing import Tracer
from purescale.trees.generators import seeded
from purescale.trees.private import forcing_eager

_OUT_OF_MEMORY = (
    "That was in a further call of the loss, which checks it on more rows. Use more microbatches, or "
    "return a ps.Mean: then only buffers and lists in the batch are checked so."
)


class Rerun(MicrobatchPass):
    """One more call in a pass. It draws what the first did, and other ranks seem to hold the same rows.

    With a `variation`, all that might not repeat exactly is different instead: the draws, what other ranks
    hold, and the numbers that are read from tensors.
    """

    is_rerun = True

    def __init__(self, first: MicrobatchPass, unseen: Origin, variation: int | None = None) -> None:
        super().__init__(first.cache, first.rows, first.batch, first.index, traces=False, stage=first.stage)
        self.tracer: Tracer = Tracer(unseen, alters_reads=variation is not None)
        self._first, self._variation, self._replies = first, variation, iter(first.replies)

    @contextmanager
    def running(self) -> Iterator[None]:
        """`call` the loss in here, and ask about its results. If it raises, the block just ends."""
        first, varied = self._first, seeded(self._variation, self.rows.device)
        try:
            with torch.no_grad(), forcing_eager(), first.draws.again(), varied, self.forward(first.weights):
                yield
        except (torch.OutOfMemoryError, MemoryError) as error:  # A verdict must not depend on free memory.
            error.add_note(_OUT_OF_MEMORY)
            raise
        except Exception:  # A loss need not run on other rows or lists, nor without a graph.
            pass

    def with_more_rows(self, inputs: Sequence[Any], rows: int, times: int) -> list[Any]:
        """Copies, which the call may write to, with each row so many times."""
        self._repeats = rows, times
        return [repeat_rows(x, rows, times, kept=self.weights)[0] for x in inputs]

    def with_longer_lists(
        self, others: Sequence[Any], batch: Batch, depth: int, times: int
    ) -> tuple[list[Any], list[Any]]:
        """The same, if the rows are the items of the batch's lists at this depth. Those come second."""
        rows, inputs = len(batch.like_lists[depth][0]), []
        self._repeats = rows, times
        for other in others:
            alike = [x for lists in Batch(other).like_lists.values() for x in lists if len(x) == rows]
            inputs.append(repeat_rows(other, rows, times, alike, kept=self.weights)[0])
        longer, lists = repeat_rows(batch.value, rows, times, batch.like_lists[depth])
        return [*inputs, longer], lists

    def next_reply(self) -> Any:
        return repeat_rows(next(self._replies), *self._repeats)[0]

    def among(self, group: Group) -> Group:
        return _Mirror(group, holds_zeros=self._variation is not None)

    def communicate(self, call: Callable[[], Any]) -> Any:
        reply = self.next_reply()
        self.tracer.declare([x for x in batch_tensors(reply) if x.dim()], Note(Origin.ROWS))
        return reply


class _Mirror(Group):
    """A group whose other ranks are imagined."""

    def __init__(self, group: Group, *, holds_zeros: bool) -> None:
        super().__init__(group.ranks, group.rank)
        self._holds_zeros = holds_zeros

    def start(self, call: Call) -> Wait:
        if call.op:
            call.output.copy_(call.own if self._holds_zeros else call.own * self.size)
        for _, received in () if call.op else call.transfers()[1]:
            if call.kind == "all_gather" and not self._holds_zeros:
                received.copy_(call.input)
            else:
                received.zero_()
        return lambda: None
