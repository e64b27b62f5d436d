"""Reading a step into the layout of a given tree, which is resharding if it was saved in another."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor

from purescale.checkpoint.data_files import StepReader
from purescale.checkpoint.lookup import slices_for
from purescale.checkpoint.matching import Match
from purescale.checkpoint.names import NamedTree, nodes_in
from purescale.checkpoint.regions import Region, region_of
from purescale.checkpoint.steps import checked_backend, read_step
from purescale.checkpoint.storage import Damaged, Location
from purescale.comm import Backend
from purescale.comm.agreement import raising_together
from purescale.layout.ownership import empties_like, is_adoptable, release
from purescale.layout.sharded import Sharded, local_pieces
from purescale.optim.state import COUNT, LAGS
from purescale.trees.dry import refuse_in_dry_run
from purescale.trees.lags import Lags
from purescale.trees.outline import PyTree, join, tensors_in, without_wrappers


def restore(
    directory: Location,
    like: PyTree,
    backend: Backend | None = None,
    *,
    step: int | None = None,
    strict: bool = True,
    missing: Literal["error", "keep"] = "error",
    donate: bool = False,
) -> tuple[PyTree, int]:
    """Read a checkpoint into a new tree that is laid out as `like`, and return it with its step.

    Every rank calls this, and reads only what it needs. The checkpoint may come from any layout, and a run
    may be saving to the folder meanwhile.

    Args:
        directory: The folder or URL that `save` was given, or one step's folder.
        like: Gives names, shapes, types, devices and sharding. It may leave out top-level entries of the
            saved tree, but no part of a model. Meta tensors are restored to the backend's device. Any number,
            string, bytes or None stands for the saved one.
        backend: The ranks that restore together; None for one process.
        step: By default the newest.
        strict: With False, `like` may leave out anything, such as some of a model's layers.
        missing: With "keep", what the checkpoint lacks keeps the value that it has in `like`. Parameters
            that `save(frozen=False)` left out must have the values that they had then.
        donate: Read into the memory of `like`, so that none is needed twice. That consumes its tensors once
            they are known to fit, even if a file then proves damaged.

    Raises:
        ValueError: On every rank, if there is no such step, if `like` does not fit, or if a file is damaged
            (the error then names the last good step). Also if a value that differs by rank is asked for on
            another number of ranks.

    Example:
        >>> ps.save("resumed", {"w": torch.ones(2), "epoch": 3}, None, step=100)
        >>> ps.restore("resumed", {"w": torch.zeros(2), "epoch": 0})
        ({'w': tensor([1., 1.]), 'epoch': 3}, 100)
    """
    refuse_in_dry_run("reading a checkpoint")
    backend, is_consumed = checked_backend(backend), False
    if missing not in ("error", "keep"):
        raise ValueError(f"missing must be 'error' or 'keep', not {missing!r}")

    def read(reader: StepReader) -> PyTree:
        nonlocal is_consumed
        keeps = missing == "keep"
        match = raising_together(
            backend, lambda: Match(NamedTree(like), reader, backend, strict, keeps=keeps)
        )
        match.require_same_base()
        is_consumed = donate
        return Restore(match, donate).read()

    try:
        return read_step(directory, backend, step, read)[:2]
    finally:
        for _, node in nodes_in(like) if is_consumed else ():
            release(*(x for x in tensors_in(node) if type(x) is Tensor and not x.is_meta))


class Restore:
    """Reads this rank's part of a tree that fits. Every rank makes one, to learn where its elements lie."""

    def __init__(self, match: Match, donate: bool) -> None:
        self._match, self._donate = match, donate
        self._tensors: dict[tuple[int, str], Tensor] = {}
        regions: dict[str, Region] = {}
        for path, node in match.like.nodes:
            if isinstance(node, Sharded):
                regions |= {join(path, x.path): region_of(x) for x in chain(*node.layout.held_pieces)}
            elif isinstance(node, Tensor) and node.numel():
                regions[path] = Region(0, node.numel())
        wanted = {
            name: (match.sources[name].names[0], x) for name, x in regions.items() if name in match.sources
        }
        found = slices_for(match.reader, list(wanted.values()), match.backend)
        self._stored = {name: entry.copy_of(match.backend.rank) for name, entry in match.sources.items()}
        self._stored |= zip(wanted, found, strict=True)

    def read(self) -> PyTree:
        # What is made in inference mode could never be trained.
        with torch.inference_mode(False), torch.no_grad():
            return raising_together(
                self._match.backend, lambda: self._match.like.map(self._read), kinds=[Damaged]
            )

    def _read(self, path: str, like: Any) -> Any:
        if isinstance(like, Lags):
            return self._read_lags(path, like)
        if isinstance(like, Tensor):
            return self._read_tensor(path, like)
        if not isinstance(like, Sharded):
            return self._stored.get(path, like)
        tree = Sharded(like.layout, self._allocate(like.leaves))
        for (_, piece, values), (*_, given) in zip(local_pieces(tree), local_pieces(like), strict=True):
            if (name := join(path, piece.path)) in self._match.kept:
                values.copy_(given)
            else:
                self._fill(values, name, region_of(piece))
        return tree

    def _read_lags(self, path: str, like: Lags) -> Lags:
        stored, count = self._match.lags, COUNT.join(path.rsplit(LAGS, 1))
        if count in self._match.kept:
            return like.holding(like.numbers())
        lags = {own: stored.get(without_wrappers(join(path, own)), 0) for own in like.paths} if stored else {}
        if unfrozen := self._match.unfrozen.get(path):  # They start as in torch.optim, with a count of 0.
            lags |= dict.fromkeys(unfrozen, int(self._match.reader.flat(count, self._stored[count])))
        return like.holding(lags)

    def _read_tensor(self, path: str, like: Tensor) -> Tensor:
        if path in self._match.kept:  # A value may be shared, unless it is about to be consumed.
            return like.detach().requires_grad_(like.requires_grad) if self._donate else like
        entry = self._match.sources.get(path)
        key = id(like), entry.names[0] if entry else path
        if key not in self._tensors:  # Leaves that are one tensor both here and there stay one.
            (out,) = self._allocate([like])
            self._fill(out.view(-1), path, Region(0, out.numel()))
            if not like.is_contiguous():
                # A memory format chooses kernels, and so decides the last bits of a resumed run.
                out = torch.empty_like(like, device=out.device).copy_(out)
            self._tensors[key] = out.requires_grad_(like.requires_grad)
        return self._tensors[key]

    def _fill(self, out: Tensor, name: str, region: Region) -> None:
        if name in self._stored:
            self._match.reader.read_into(out, name, self._stored[name], region)
        else:
            out.fill_(self._match.fills[name])

    def _allocate(self, likes: Sequence[Tensor]) -> list[Tensor]:
        found = {}
        for index, like in enumerate(likes):
            if like.is_meta:
                found[index] = torch.empty(like.shape, dtype=like.dtype, device=self._match.backend.device)
            elif self._donate and not like.is_inference() and is_adoptable(like):
                found[index] = like.detach()
        new = iter(empties_like([like for index, like in enumerate(likes) if index not in found]))
        return [found[index] if index in found else next(new) for index in range(len(likes))]
