"""A function of whole weights as one of sharded parameters. A plain tree counts as sharded at level 0."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import optree
import torch
from torch import Tensor

from purescale.comm.agreement import Difference, raising_together, require_same
from purescale.comm.backend import Backend
from purescale.comm.scope import LOSS_SCOPE, needs_peers, refuse, requiring_dispatch
from purescale.gradients.arguments import Arguments
from purescale.gradients.batches.cutting import CutBatch
from purescale.gradients.batches.same_rows import require_same_rows
from purescale.gradients.calls import calling
from purescale.gradients.closing import ClosingVote
from purescale.gradients.losses.passes import LossCache, MicrobatchPass
from purescale.layout.axes import IN_MODEL_AXES
from purescale.layout.layout import ShardLayout
from purescale.layout.planning import plan_layout
from purescale.layout.sharded import Sharded, bucket_leaves, is_sharded
from purescale.layout.unreached import as_gradients, unmarked, unused_in
from purescale.modules.autocast import mixed_precision, outside_autocast
from purescale.sharding.mesh import along, axes_of, lone_backend, require_fit, require_same_layout
from purescale.trees.generators import ambient_generators, seeded
from purescale.trees.outline import Outline, PyTree, outline_of
from purescale.trees.split_value import with_whole_values
from purescale.trees.templates import Survey
from purescale.zero.lazy_weights import materialise
from purescale.zero.session import Session
from purescale.zero.workspace import Workspace

_KEPT_LAYOUTS = 4
R = TypeVar("R")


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
        require_same(backend, {path: _sum_of_bytes(x) for path, x in tensors.items()}, _explain_values)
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


def _sum_of_bytes(x: Tensor) -> int:
    """Exact in any order of adding. It goes by parts, since `sum` first widens each byte to eight."""
    parts = x.detach().flatten().contiguous().view(torch.uint8).split(2**24)
    return int(sum(part.sum() for part in parts))


def with_weights(
    fn: Callable[..., R], backend: Backend | None = None, *, gather: Literal["once"] | None = None
) -> Callable[..., R]:
    """Make `run(params, *args, **kwargs)`, which calls `fn` on whole weights, without gradients.

    It is for generating and predicting. Weights are gathered as the ZeRO level says, and a pipeline's unit by
    unit. With `gather="once"` the whole model is gathered at the start, and freed at the end. Tensors among
    the arguments are moved to the device, and sharded trees read like whole ones.

    Every rank calls `run` and gets its own result; one that finishes early serves the others until they have.
    That covers weights only. If `fn` itself communicates, as a mixture of experts does, every rank must make
    the same calls, on no rows once it has finished; otherwise a `CollectiveError` is raised.

    Example:
        >>> apply, params = ps.functional(nn.Linear(3, 2))
        >>> ps.with_weights(apply)(ps.shard(params, None), torch.ones(5, 3)).shape
        torch.Size([5, 2])
    """
    if gather not in (None, "once"):
        raise ValueError(f'gather must be "once" or None, not {gather!r}')
    return WithWeights("with_weights", fn, backend, all_stages=True, may_stream=gather is None)


class WithWeights(OfWeights):
    """What `with_weights` returns."""

    @needs_peers
    def __call__(self, params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(*args, **kwargs)
        with calling("ps.with_weights", (params, arguments.trees), self._spaces.values(), False) as caller:
            params, space = self._prepare(params, arguments.layouts)
            backend, layout = space.backend, space.layout
            session = Session(params, space, arguments.trees, differentiate=False)
            alone = along(backend, layout, ())
            # Its rows are no part of a global batch.
            scope = MicrobatchPass(LossCache(False), alone, CutBatch(None, 1, alone).agree(), 0, traces=False)
            scope.mesh = backend
            dispatch = requiring_dispatch(layout.size(*IN_MODEL_AXES) > 1)
            autocast = mixed_precision(layout.precision, backend.device)
            draws = seeded(_shared_seed(space, (args, kwargs)), backend.device)
            with autocast, session.phase(None), scope.forward(()), dispatch, draws:
                result = arguments.bound(self._fn, session, backend.device)(session.tree())
                caller.refuse_lost_gradient(result)
                result = optree.tree_map(materialise, with_whole_values(result) if space.mesh else result)
            session.close()
            if not self._options["may_stream"]:
                space.pool.clear()
        # An enclosing loss has a vote of its own, and may run on some ranks only.
        voters = backend if LOSS_SCOPE.get() is None else alone
        if problem := ClosingVote(problem=scope.problem).start(voters).wait().problem:
            refuse(problem)
        return result


def _shared_seed(space: Workspace, inputs: Any) -> int | None:
    """The ranks that split values must have one input, and sample one token. In a loss they have and do."""
    if space.mesh is None or LOSS_SCOPE.get() is not None:
        return None
    tensors = Survey(
        inputs, lambda x: isinstance(x, Tensor), opens=lambda x: not isinstance(x, Sharded)
    ).holes
    own = [ambient_generators(space.backend.device)[0].draw()]
    return raising_together(
        space.backend, lambda: require_same_rows(space.sharers, tensors, own, may_wait=True)
    )[0]
