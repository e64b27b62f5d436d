"""The buffers that a call gives back: those that one process would have after the whole batch."""

import json
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor

from purescale.comm.collectives import all_gather_json
from purescale.comm.group import as_bytes
from purescale.gradients.calls import LossCall
from purescale.gradients.losses.origins import Origin
from purescale.gradients.losses.passes import MicrobatchPass
from purescale.gradients.losses.rerun import Rerun
from purescale.trees.devices import to_device
from purescale.trees.dry import IS_DRY
from purescale.trees.dtypes import dtype_named, name_of
from purescale.trees.outline import PyTree, cloned, walk
from purescale.trees.split_value import with_whole_values
from purescale.zero.lazy_weights import materialise

Fn = Callable[..., Any]
_MOST_PATHS_TRIED = 4
_FROM_ROWS = (
    "the buffer {!r} is written from the batch's rows or from random draws, or differed between ranks before "
    "the call, so it would not be one process's. Pass local_statistics=True to keep that of the first rank "
    "with rows; or use one microbatch, and write it from sums that backend.all_reduce gives"
)


class BufferUpdates:
    """Those of a loss, or of one stage, in one call. All ranks that take different rows make one.

    Each microbatch starts from the same buffers, and all must end with the same. With local statistics, they
    pass through the microbatches in turn. `own` is the part of the call's that this loss or stage takes.
    """

    def __init__(self, call: LossCall, own: PyTree) -> None:
        self._call, self._cache, self._names = call, call.cache, sorted(dict(walk(call.buffers)))
        self._batch: object = None
        self._is_written = self._has_rows = False
        self.faults: list[Tensor] = []
        # As for the weights, the first rank's values win over those that the others were built with.
        self.latest = self._start = (
            own if "buffers" in self._cache.checked else self._from_first(own, True)[0]
        )

    def run(self, run: Fn, scope: MicrobatchPass, fn: Fn, x: Any) -> tuple[Any, Fn]:
        if scope.has_local_statistics or scope.batch is not self._batch:
            self._start, self._batch, self._is_written = self.latest, scope.batch, False
        # A loss of the user's own may write to them in place, and may have to run on them again.
        start, written = (
            cloned(self._start) if scope.batch.count * self._call.backend.size > 1 else self._start,
            [],
        )

        def output(x: Any) -> Any:
            y, buffers = self._paired(fn(start, x))
            written.append(with_whole_values(buffers) if self._call.space.mesh else buffers)
            return y

        y = run(scope, output, x, output)
        if not scope.batch.is_empty(scope.index):
            if self._is_written:
                self._compare(self.latest, written[0])
            elif scope.is_cut and not scope.has_local_statistics:
                self._try_more_rows(scope, fn, x)
            self.latest, self._is_written, self._has_rows = written[0], True, True
        return y, output

    def finish(self) -> PyTree:
        """Call it before the closing vote."""
        rows, path = self._call.rows, self._call.path
        if rows.size == 1:
            return self.latest
        said = self._has_rows, _form(self.latest)
        if (last := path.assumed()) is None:
            shared, heard = self._from_first(self.latest, self._has_rows)
            path.note(said, heard)
        elif path.note(said, last.heard):
            source, size = last.heard
            rows.group.broadcast(self._bytes({}).new_zeros(size), source, label="buffers").wait()
            return self.latest
        else:
            shared = self._broadcast(self.latest, last.heard[0])
        if self._has_rows and not self._cache.has_local_statistics:
            self._compare(self.latest, shared)
        return shared

    def _paired(self, result: Any) -> tuple[Any, PyTree]:
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not is_pair or (self._call.objective.is_scheduled and not isinstance(result[1], Mapping)):
            raise TypeError(
                "given buffers=, loss_fn(params, buffers, batch) must return a pair (loss, buffers), and a "
                "stage fn(params, buffers, x) must return a pair (y, buffers)"
            )
        return result[0], optree.tree_map(materialise, result[1])

    def _try_more_rows(self, scope: MicrobatchPass, fn: Fn, x: Any) -> None:
        """Equal shares agree on a count of their rows. A loss that communicates may have added them up."""
        tried, results = self._cache.buffer_paths.setdefault(scope.stage, set()), []
        if scope.has_communicated or scope.nodes in tried or len(tried) == _MOST_PATHS_TRIED:
            return
        tried.add(scope.nodes)
        for times in (1, 2):
            rerun, given = Rerun(scope, Origin.CONSTANTS), x if scope.stage else scope.batch[scope.index]
            with rerun.running():
                more = rerun.with_more_rows([given], scope.row_count, times)
                results.append(self._paired(fn(cloned(self._start), *more))[1])
        if len(results) == 2:
            self._compare(*results)

    def _compare(self, ours: PyTree, theirs: PyTree) -> None:
        form, other = _form(ours), _form(theirs)
        if differing := [name for name in form | other if form.get(name) != other.get(name)]:
            self._call.vote.refuse(_FROM_ROWS.format(differing[0]))
        elif len(differs := self._bytes(ours) != self._bytes(theirs)):
            tensors, (has_any, first) = _tensors(ours), differs.max(0, keepdim=True)
            table = [[x.nbytes for x in tensors.values()], [bisect_left(self._names, x) for x in tensors]]
            sizes, numbers = to_device(torch.tensor(table), differs.device)
            self.faults.append(
                numbers[torch.bucketize(first, sizes.cumsum(0), right=True)].where(has_any, -1)
            )

    def _from_first(self, buffers: PyTree, has_rows: bool) -> tuple[PyTree, tuple[int, int] | None]:
        """Those of the first rank that has rows; and that rank and their size, if all have one form."""
        rows, form = self._call.rows, _form(buffers)
        if rows.size == 1:
            return buffers, None
        digest = zlib.crc32(json.dumps(form).encode())
        vote = torch.tensor([-(rows.rank + rows.size * (not has_rows)), digest, -digest], device="cpu")
        rows.group.all_reduce(vote, "max", label="first with buffers").wait()
        source = 0 if IS_DRY.get() else -int(vote[0]) % rows.size  # In a dry run, all ranks are alike.
        if vote[1] != -vote[2] and (theirs := all_gather_json(rows.group, form)[source]) != form:
            blanks = {name: _blank(*x) if isinstance(x, list) else x for name, x in theirs.items()}
            if theirs.keys() != form.keys() and not all(name in buffers for name in form):
                self._call.vote.refuse("only some ranks add a buffer: give it a tensor from the start")
            buffers = _filled(buffers, blanks) if theirs.keys() == form.keys() else blanks
        size = sum(x.nbytes for x in _tensors(buffers).values())
        return self._broadcast(buffers, source), (source, size) if vote[1] == -vote[2] else None

    def _broadcast(self, buffers: PyTree, source: int) -> PyTree:
        flat, tensors = self._bytes(buffers), _tensors(buffers)
        self._call.rows.group.broadcast(flat, source, label="buffers").wait()
        parts = zip(tensors.items(), flat.split([x.nbytes for x in tensors.values()]), strict=False)
        return _filled(buffers, {name: part.clone().view(x.dtype).view(x.shape) for (name, x), part in parts})

    def _bytes(self, buffers: PyTree) -> Tensor:
        device = self._call.backend.device
        parts = [as_bytes(to_device(x, device).contiguous()) for x in _tensors(buffers).values()]
        return torch.cat([torch.empty(0, dtype=torch.uint8, device=device), *parts])


def call_with_buffers(
    run: Fn, scope: MicrobatchPass, fn: Fn, weights: PyTree, x: Any, updates: BufferUpdates | None
) -> tuple[Any, Fn]:
    """A loss's or a stage's output for `x`, and that function of `x` with no effect on the buffers.

    `run(scope, fn, x, again)` makes the call. Given `updates`, `fn` also takes and returns buffers.
    """
    fn = partial(fn, weights)
    return (run(scope, fn, x, fn), fn) if updates is None else updates.run(run, scope, fn, x)


def share_faults(call: LossCall, updates: Iterable[BufferUpdates]) -> None:
    """Every rank will raise what any has found. A fault is the number of a buffer, or -1."""
    faults = [torch.full([1], -1, device=call.backend.device), *(x for own in updates for x in own.faults)]
    if call.backend.size > 1 or len(faults) > 1:
        fault = torch.stack(faults).amax(0)
        call.backend.group.all_reduce(fault, "max", label="buffers").wait()
        verdict = partial(_verdict, sorted(dict(walk(call.buffers))))
        call.afterwards.append(lambda call: call.check("buffers", fault, verdict))


def _verdict(names: list[str], faults: list[int]) -> str | None:
    return None if faults[0] < 0 else _FROM_ROWS.format([*names, "that is new"][faults[0]])


def _tensors(buffers: PyTree) -> dict[str, Tensor]:
    found = {name: x for name, x in walk(buffers) if isinstance(x, Tensor) and x.layout == torch.strided}
    return {name: found[name] for name in sorted(found)}


def _form(buffers: PyTree) -> dict[str, Any]:
    """Each tensor's type and shape, and each Python number."""
    numbers = {name: x for name, x in walk(buffers) if isinstance(x, int | float)}
    return numbers | {name: [name_of(x.dtype), *x.shape] for name, x in _tensors(buffers).items()}


def _blank(dtype: str, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=dtype_named(dtype))


def _filled(buffers: PyTree, values: Mapping[str, Any]) -> PyTree:
    leaves, treespec = optree.tree_flatten(buffers)
    for name, index in walk(treespec.unflatten(range(len(leaves)))):
        leaves[index] = values.get(name, leaves[index])
    return treespec.unflatten(leaves)
