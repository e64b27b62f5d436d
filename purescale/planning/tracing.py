"""Dry runs of a short copy of a model, which stand for the whole."""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import count, groupby
from typing import Any

import numpy as np
import optree
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purescale.comm import Backend
from purescale.gradients import Sum, value_and_grad
from purescale.layout.axes import VALUE_AXES, Mesh
from purescale.layout.buckets import Bucket
from purescale.layout.layout import ShardLayout
from purescale.layout.planning import default_bucket_bytes
from purescale.modules import functional
from purescale.modules.apply import cloner_of
from purescale.modules.compilation import called_blocks
from purescale.pipelining import split
from purescale.pipelining.splitting.balancing import natural_places
from purescale.planning.dry_run import dry_run
from purescale.planning.recording import PieceCosts, Recorder
from purescale.sharding import shard
from purescale.trees.outline import PyTree, ancestors, join, tensors_in
from purescale.trees.selectors import select_parameters

LossFn = Callable[[Any, PyTree], Any]


@dataclass(frozen=True, eq=False)
class Trace:
    """One rank's part in a microbatch, for the pieces that were run."""

    layout: ShardLayout
    pieces: list[PieceCosts]
    weights: list[dict[Bucket, Any]]
    """For each piece and kind of bucket: its elements and its buckets, and those that it borrows by a tie."""
    places: list[str]
    """Where each piece of the whole model begins."""
    order: list[int]
    """The piece that stands for each of those."""
    blocks: list[bool]
    compiles_loss: bool


class TracedModel:
    """A model and its loss. Of a run of blocks of one shape, the first few stand for the rest."""

    def __init__(
        self,
        model: nn.Module,
        example: PyTree,
        device: str,
        loss_fn: LossFn | None = None,
        inputs: Callable[[PyTree], Any] | None = None,
        experts: str | None = None,
        compile: bool | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"plan takes an nn.Module, not {type(model).__name__}")
        self.shapes = [x.shape for x in tensors_in(example) if x.dim()]
        if not self.shapes or not all(shape[0] for shape in self.shapes):
            raise ValueError("the example must be a batch: tensors with one row or more")
        self.length = max((shape[1] for shape in self.shapes if len(shape) > 1), default=0)
        self.model, self.example, self.device = model, example, torch.device(device)
        self.loss_fn, self.inputs, self.experts = loss_fn or _cross_entropy, inputs, experts
        cloner = cloner_of(functional(model)[0])
        blocks = called_blocks(cloner.snapshot, cloner.outline)
        self.blocks = "|".join(sorted({re.sub(r"\d+", r"\\d+", re.escape(path)) for path in blocks}))
        self.dtype = torch.bfloat16 if device == "cuda" else None
        self.compile = bool(blocks) and (device == "cuda" and not experts if compile is None else compile)
        self._blocks, self._repeats = blocks, dict[str, dict[str, str]]()
        """After the last block that is run: those that are not, each with the one that stands for it."""
        for parent in {path.rpartition(".")[0] for path in blocks}:
            paths = [join(parent, name) for name, _ in model.get_submodule(parent).named_children()]
            for _, (_, *run) in groupby(paths, self._form):
                # Only the tail is left out, since a loop may look up a block's kind by its index.
                kinds = [self._kind(path) for path in run]
                last = max(map(kinds.index, kinds), default=0)
                if run[last + 1 :] and run[last] in blocks:
                    tail = range(last + 1, len(run))
                    self._repeats[run[last]] = {run[n]: run[kinds.index(kinds[n])] for n in tail}
        x = inputs(example) if inputs else example
        stars = 2 * isinstance(x, Mapping) + (type(x) is tuple)
        self._stars = 0 if isinstance(model, nn.Sequential) else stars
        self._has_count = False  # Whether the loss is a `Mean` or `Sum`, which a trace finds.
        norms = (x for x in model.modules() if getattr(x, "track_running_stats", False))
        self.writes_buffers = any(x.training for x in norms)
        self.arguments = "*" * self._stars + ("inputs(batch)" if inputs else "batch")
        """How the model takes a batch, by `split`'s rule."""
        self.trace = cache(self._trace)

    @cached_property
    def plain(self) -> Trace:
        """On one rank. A model that counts on all its blocks being there is run whole."""
        with suppress(Exception):
            return self.trace((), "none")
        self._repeats = {}
        return self.trace((), "none")

    @cached_property
    def takes_microbatches(self) -> bool:
        """Batch norm, for one, needs all rows at once."""

        def run(backend: Backend) -> None:
            apply, params = functional(self._short_model())
            grad_fn = value_and_grad(partial(self._loss, apply), backend, microbatches=2)
            grad_fn(shard(params, backend, zero=0, init=_blank), self._batch(4))

        return _runs(run)

    @cached_property
    def takes_cuts(self) -> bool:
        model, places = self._short_model(), set(self.plain.places[1:])
        at = [re.escape(path) for path, _ in model.named_modules() if path in places]
        return _runs(lambda _: split(model, at=at, example=self._batch(2), inputs=self.inputs))

    def count_experts(self) -> int:
        outline = self.plain.layout.outline
        stacks = select_parameters(self.experts, outline, role="experts") if self.experts else ()
        return math.gcd(*(outline.shape(path)[0] for path in stacks)) or 1

    def _trace(self, axes: Mesh, remat: str) -> Trace:
        """`axes` are those that the model itself communicates over."""
        shapes = [*(x.shape for x in self.model.parameters()), *(shape[1:] for shape in self.shapes)]
        sizes = {size for shape in shapes for size in shape if size}
        first = 11 if self.length <= 2**18 else 3  # A dry run computes only so many positions.
        rows = next(n for n in count(first) if all(size % n for size in sizes) and _is_prime(n))
        batch, traces = self._batch(rows), []

        def run(backend: Backend) -> None:
            model, mesh = self._short_model(), backend.mesh(data=1, **dict(axes))
            recorder, cloner = Recorder(mesh, rows), cloner_of(functional(model)[0])
            places = cloner.outline.names_within.keys() & natural_places(cloner)
            for place, module in model.named_modules():
                if place in self._blocks or (place in places and self._blocks.isdisjoint(ancestors(place))):
                    module.register_forward_pre_hook(partial(recorder.enter, place))
                if place in self._repeats:
                    module.register_forward_hook(partial(recorder.enter, f"after {place}"))
            policy: Any = {} if remat == "none" else {"remat": self.blocks, "remat_policy": remat}
            apply, whole = functional(model, **policy)
            params = shard(
                whole,
                mesh,
                zero=0,
                init=_blank,
                compute_dtype=self.dtype,
                experts=self.experts if "expert" in mesh.axes else None,
                bucket_bytes=default_bucket_bytes(self.device, {"data": 2}, offload=False),
            )

            def loss(params: Any, batch: PyTree) -> Any:
                recorder.begin()
                value = self._loss(apply, params, batch)
                recorder.end_forward()
                return value

            with recorder:
                value_and_grad(loss, mesh)(params, batch)
            traces.append(self._whole(recorder, params.layout, remat != "none"))

        dry_run(run, ranks=math.prod(size for _, size in axes))
        return traces[0]

    def _whole(self, recorder: Recorder, layout: ShardLayout, recomputed: bool) -> Trace:
        places = recorder.places
        weights: list[dict[Bucket, Any]] = [defaultdict(lambda: np.zeros((2, 2))) for _ in places]
        for bucket in layout.buckets:
            for path, _, start, stop in bucket.entries:
                names = layout.outline.names_of[path]
                readers = {max(places.index(x) for x in ancestors(name) if x in places) for name in names}
                for piece in readers:
                    own = weights[piece][replace(bucket, unit="", buffers=())][int(piece > min(readers))]
                    own += stop - start, 1 / len(bucket.entries)
        blocks = [place in self._blocks for place in places]
        # The count of a compiled mean would take another forward pass, and split values are not compiled.
        compiles_loss = self.compile and self._has_count and layout.size(*VALUE_AXES) == 1
        compiled = [self.compile and is_block for is_block in blocks]
        compiled[-1] |= compiles_loss
        pieces = recorder.costs(compiled, [is_block and (self.compile or recomputed) for is_block in blocks])
        pairs = (x for place in places for x in ({place: place} | self._repeats.get(place, {})).items())
        whole = {place: places.index(twin) for place, twin in pairs if twin in places}
        return Trace(layout, pieces, weights, list(whole), list(whole.values()), blocks, compiles_loss)

    def _form(self, path: str) -> object:
        block = self.model.get_submodule(path)
        return type(block), [(x.shape, x.requires_grad) for x in block.parameters()]

    def _kind(self, path: str) -> object:
        """A block's switches, such as whether its attention has a sliding window."""
        values = (x for part in self.model.get_submodule(path).modules() for x in vars(part).values())
        return [x for x in values if isinstance(x, str | bool | None)]

    def _short_model(self) -> nn.Module:
        dropped = [path for run in self._repeats.values() for path in run]
        memo: dict[int, Any] = {id(self.model.get_submodule(path)): None for path in dropped}
        memo |= {id(x): nn.Parameter(x.detach().to("meta"), x.requires_grad) for x in self.model.parameters()}
        memo |= {id(x): torch.zeros_like(x, device="cpu") for x in self.model.buffers()}
        model = copy.deepcopy(self.model, memo)
        for parent, _, name in (path.rpartition(".") for path in dropped):
            delattr(model.get_submodule(parent), name)
        for module in model.modules() if self.device.type == "cuda" else ():
            # A GPU's attention drops out inside its kernel, where a dry run's would keep all the scores.
            module.training &= "Attention" not in type(module).__name__
        return model

    def _batch(self, rows: int) -> PyTree:
        def repeated(x: Any) -> Any:
            return x.cpu()[[0] * rows] if isinstance(x, Tensor) and x.dim() else x

        return optree.tree_map(repeated, self.example)

    def _loss(self, apply: Any, params: Any, batch: PyTree) -> Any:
        x = self.inputs(batch) if self.inputs else batch
        args, kwargs = ((), x) if self._stars == 2 else (x if self._stars else [x], {})
        if self.writes_buffers:
            output, _ = apply.with_buffers(params, apply.buffers, *args, **kwargs)
        else:
            output = apply(params, *args, **kwargs)
        loss: Any = self.loss_fn(output, batch)
        self._has_count = not isinstance(loss, Tensor)
        return loss if self._has_count else Sum(loss)  # That spares the search for its count.


def _cross_entropy(output: Any, _: PyTree) -> Sum:
    """Of the first output, as logits. A scalar is the loss itself."""
    first = tensors_in(list(output.values()) if isinstance(output, dict) else output)[0]
    if first.dim() < 2:
        return Sum(first.sum())
    targets = torch.zeros(first.shape[:-1], dtype=torch.long).flatten()
    return Sum(F.cross_entropy(first.flatten(0, -2), targets, reduction="sum"))


def _runs(fn: Callable[[Backend], object]) -> bool:
    with suppress(ValueError):
        return bool(dry_run(fn, ranks=1))
    return False


def _blank(_: str, like: Tensor, __: object) -> Tensor:
    return torch.empty_like(like, device="cpu")


def _is_prime(number: int) -> bool:
    return all(number % n for n in range(2, number))
