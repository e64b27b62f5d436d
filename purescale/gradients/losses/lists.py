"""Telling a list of rows from a `DataLoader`'s `[x, y]`: a loss uses more rows if it is given more."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from purescale.gradients.batches.cutting import uncuttable
from purescale.gradients.batches.rows import BYTES, Batch, WatchedList, batch_tensors
from purescale.gradients.losses.origins import Note, Origin
from purescale.gradients.losses.passes import MicrobatchPass
from purescale.gradients.losses.rerun import Rerun


def call_on_rows(
    scope: MicrobatchPass, fn: Callable[[Any], Any], microbatch: Any, again: Callable[[Any], Any]
) -> Any:
    """`scope.call`, but refused if a list of rows was cut as fields are. `again` is `fn` without effects."""
    whole = scope.batch.source(scope.index)
    if scope.batch.rows(scope.index) in (0, whole.rows):
        return scope.call(fn, microbatch)
    try:
        output = scope.call(fn, microbatch)
    except Exception as error:
        if WatchedList.__name__ in str(error):  # C code wanted its memory.
            scope.problem = whole.misread(max(whole.lists_like_rows, key=lambda x: isinstance(x, BYTES)))
        if (depth := depth_of_rows(scope, again)) is None and scope.problem is None:
            raise
        output = scope.call(fn, whole.whole(scope.rows.device))  # The other ranks go on, so this one must.
    else:
        depth = depth_of_rows(scope, again, is_whole=not whole.items)
    if depth is not None:
        doubt = whole.rows_or_fields(whole.like_lists[depth][0])
        scope.problem = str(uncuttable(f"{doubt}, and the loss takes any number of them"))
    return output


def depth_of_rows(
    scope: MicrobatchPass, fn: Callable[..., Any], others: Sequence[Any] = (), *, is_whole: bool = True
) -> int | None:
    """Which of the batch's `like_lists` are rows to `fn(*others, batch)`: it uses more, if given more."""
    whole = scope.batch.source(scope.index)

    def search() -> int | None:
        batch = Batch(whole.whole(scope.rows.device) if is_whole else scope.batch[scope.index])
        return next(
            (depth for depth in batch.like_lists if _uses_more(scope, fn, others, batch, depth)), None
        )

    lengths = tuple((depth, *map(len, lists)) for depth, lists in whole.like_lists.items())
    return scope.cache.once(("lists", len(others), is_whole, lengths), search) if lengths else None


class _OnLongerLists(Rerun):
    """Only the added items count as rows in it."""

    def note_statistic(self, statistic: Tensor, source: Tensor, name: str) -> None:
        pass

    def communicate(self, call: Callable[[], Any]) -> Any:
        return self.next_reply()


def _uses_more(
    scope: MicrobatchPass, fn: Callable[..., Any], others: Sequence[Any], batch: Batch, depth: int
) -> bool:
    rerun = _OnLongerLists(scope, Origin.CONSTANTS)
    with rerun.running():  # It raises if fields are unpacked, as in `x, y = batch`.
        inputs, lists = rerun.with_longer_lists(others, batch, depth, times=3)
        # Neither items[1] nor items[-1] is in the middle third.
        added = batch_tensors([items[len(items) // 3 : -len(items) // 3] for items in lists])
        rerun.tracer.declare(batch_tensors(inputs), Note(Origin.CONSTANTS))
        rerun.tracer.declare(added, Note(Origin.ROWS))
        results = set(batch_tensors(rerun.call(fn, *inputs))).difference(added)
        return rerun.tracer.has_read_rows or any(map(rerun.tracer.is_made_of_rows, results))
    return False
