"""Taking parameters in any layout, where a plain tree counts as sharded at level 0."""

from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor

from purescale.comm.agreement import Difference, require_same
from purescale.comm.backend import Backend
from purescale.gradients.batches.same_rows import checksum_of
from purescale.layout.layout import ShardLayout
from purescale.layout.planning import plan_layout
from purescale.layout.sharded import Sharded, bucket_leaves, is_sharded
from purescale.layout.unreached import as_gradients, unmarked, unused_in
from purescale.modules.autocast import outside_autocast
from purescale.sharding.mesh import axes_of, lone_backend, require_fit, require_same_layout
from purescale.trees.outline import Outline, PyTree, outline_of
from purescale.zero.lazy_weights import materialise
from purescale.zero.workspace import Workspace

_KEPT_LAYOUTS = 4


class OfWeights:
    """What the function called `name` makes of `fn`. It keeps the last few layouts' workspaces."""

    def __init__(self, name: str, fn: Callable[..., Any], backend: Backend | None, **options: Any) -> None:
        """`options` are those of a `Workspace`."""
        if not callable(fn) or not isinstance(backend, Backend | None):
            found = f"{type(fn).__name__} and {type(backend).__name__}"
            raise TypeError(f"the arguments of {name} must be a function and a backend, not {found}")
        self._name, self._fn, self._backend, self._options = name, fn, backend, options
        self._spaces: dict[object, Workspace] = {}

    def __repr__(self) -> str:
        fn = getattr(self._fn, "func", self._fn)
        return f"{self._name}({getattr(fn, '__name__', type(fn).__name__)})"

    def _prepare(self, params: PyTree, others: tuple[ShardLayout, ...]) -> tuple[Sharded, Workspace]:
        if len(self._spaces) > _KEPT_LAYOUTS:
            del self._spaces[next(iter(self._spaces))]
        if isinstance(params, Sharded):
            if (key := (layout := params.layout, others)) not in self._spaces:
                if layout.size("pipe") > 1 and not self._options.get("all_stages"):
                    raise ValueError(
                        "these parameters are placed on a pipeline; use the pipeline's own methods"
                    )
                require_fit(layout, self._backend)
                backend = self._backend or lone_backend(params.leaves, offload=layout.offload)
                self._spaces[key] = Workspace(layout, backend, others, **self._options)
            return params, self._spaces[key]
        nodes = optree.tree_leaves(params, is_leaf=is_sharded)
        if not nodes or any(isinstance(node, Sharded) for node in nodes):
            raise TypeError(
                "params must be a tree of tensors, or the result of one ps.shard call on them all"
            )
        (outline, tensors), backend = outline_of(params), self._backend or lone_backend(nodes)
        if (form := (outline, backend.device, others)) not in self._spaces:
            self._spaces[form] = Workspace(
                _plain_layout(outline, tensors, backend), backend, others, **self._options
            )
        return _as_sharded(self._spaces[form].layout, tensors), self._spaces[form]


def _plain_layout(outline: Outline, tensors: dict[str, Tensor], backend: Backend) -> ShardLayout:
    """The layout of an unsharded tree, once it is known that all ranks hold the same one."""
    if len(outline.leaf_paths) > len(outline.paths):
        first, second, *_ = max(outline.names_of.values(), key=len)
        raise ValueError(
            f"{first!r} and {second!r} are one tensor, and would get two gradients. "
            "Put them in one ps.Params, which holds a tied weight once, or shard the tree"
        )
    for path, tensor in tensors.items():
        if tensor.device.type != backend.device.type:
            raise ValueError(
                f"the parameter {path!r} is on {tensor.device}, but this rank computes on {backend.device}. "
                "ps.shard moves parameters, and fills meta ones from init="
            )
    if (axes := dict(axes_of(backend, pipeline=False))).get("pipe", 1) > 1:
        raise ValueError("this mesh has a pipe axis; use ps.pipeline, or pass the mesh's other axes")
    # A tensor with a bucket of its own is used where it lies, and the others are copied in each call.
    layout = plan_layout(outline, axes, backend.rank, zero=0)
    require_same_layout(layout, backend)
    if backend.size > 1:
        checksums = {path: int(checksum_of([x], x.device)) for path, x in tensors.items()}
        require_same(backend, checksums, _explain_values)
    return layout


def _as_sharded(layout: ShardLayout, tensors: dict[str, Tensor]) -> Sharded:
    flats = [[materialise(tensors[x.path]).reshape(-1) for x in bucket.entries] for bucket in layout.held]
    with outside_autocast(flats[0][0].device):
        return Sharded(layout, [parts[0] if len(parts) == 1 else torch.cat(parts) for parts in flats])


def as_plain(grads: Sharded) -> PyTree:
    values = {
        entry.path: view.detach()
        for bucket, leaf in bucket_leaves(grads)
        for entry, view in zip(bucket.entries, bucket.views(unmarked(leaf)), strict=True)
    }
    return grads.layout.outline.build(as_gradients(values, unused_in(grads, ()), sorted(values)))


def _explain_values(difference: Difference) -> str:
    return (
        f"the parameter {difference.keys[0]!r} differs between rank 0 and rank {difference.rank}. "
        "ps.shard(params, backend, zero=0) gives every rank the first one's values"
    )
