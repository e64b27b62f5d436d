"""`shard`: from whole parameters on every rank to each rank's slices."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any, cast

import optree
import torch
from torch import Tensor

from purescale.comm.agreement import on_any_rank, raising_together
from purescale.comm.backend import Backend
from purescale.comm.devices import take_share_of_cores
from purescale.layout.axes import STAGE_AXES
from purescale.layout.buckets import Bucket, Piece
from purescale.layout.layout import Placement, ShardLayout
from purescale.layout.ownership import empty_in_room, empty_pinned
from purescale.layout.planning import default_bucket_bytes, plan_layout, plan_splits
from purescale.layout.precision import as_stored
from purescale.layout.sharded import Sharded, fill, is_sharded
from purescale.layout.tensor_plan import TensorPlan
from purescale.sharding.mesh import along, axes_of, lone_backend, require_same_layout
from purescale.trees.dry import IS_DRY, note_role
from purescale.trees.dtypes import cast_in_range
from purescale.trees.generators import fold_key, seeded
from purescale.trees.outline import Outline, PyTree, outline_of
from purescale.trees.selectors import Selector, select_parameters

Init = Callable[[str, Tensor, torch.Generator], Tensor]

if TYPE_CHECKING:

    class ShardedTree(Sharded, Any):  # type: ignore[misc]
        """A `Sharded` that may take the name of the tree it came from: `params = shard(params, ...)`."""


def shard(
    params: PyTree,
    backend: Backend | None,
    *,
    zero: int = 3,
    units: Selector | None = None,
    frozen: Selector | None = None,
    experts: Selector | None = None,
    tensor_plan: TensorPlan | None = None,
    placement: Placement | None = None,
    init: Init | None = None,
    seed: int = 0,
    param_dtype: torch.dtype | None = None,
    compute_dtype: torch.dtype | None = None,
    full_precision: Selector | None = None,
    reduce_dtype: torch.dtype | None = None,
    offload: bool = False,
    prefetch: int = 1,
    bucket_bytes: int | None = None,
) -> "ShardedTree":
    """This rank's part of `params`, always a copy. Every rank calls it, with the same tree and options.

    Where ranks' values differ, the lowest rank that holds a parameter wins.

    Args:
        params: A `Params`, or any other pytree of tensors.
        backend: A backend or mesh. None stands for one rank, on the parameters' device or, with `offload`,
            on the current GPU if there is one.
        zero: 0 keeps everything on each rank. 1 shards parameters, gradients and optimizer state between
            calls; 2 also reduces gradients in each backward; 3 also gathers weights unit by unit.
        units: The parts that are gathered and freed together. By default, repeated blocks and other large
            children. What is left is the root unit.
        frozen: Parameters that get no gradient or optimizer state, besides those that the module froze.
        experts: Stacked parameters to cut along dim 0 over the mesh's `expert` axis.
        tensor_plan: For each selector, a `Split` along the mesh's `tensor` axis, or None. Other parameters
            stay whole, and a bias follows its weight. By default a plan is chosen. Any gives one result.
        placement: A pipeline's `param_placement`. A rank then holds only its own stages.
        init: `init(path, meta_tensor, generator)` returns the whole value of a meta parameter. It is called
            for one at a time, only where needed. The generator depends on `seed` and the path alone.
        seed: Seeds `init`.
        param_dtype: The type in which floating parameters are stored; by default, their own. If it
            changes any, it is also the default `compute_dtype`.
        compute_dtype: The loss runs under `torch.autocast` to this type, and the weights that autocast would
            round are gathered in it.
        full_precision: Modules that neither type narrows, and that run outside autocast, besides those that
            the model lists itself.
        reduce_dtype: The type in which gradients travel between ranks; by default float32 or wider.
        offload: Keep the shards in host memory, and stream them through the device.
        prefetch: How many units are gathered ahead of the one in use, at level 3 or with `offload`.
        bucket_bytes: The size at which a unit is split into several flat buffers. The default suits the
            device and the number of ranks.

    Example:
        >>> tree = {"w": torch.arange(4.0)}
        >>> ps.launch(lambda backend: ps.shard(tree, backend).leaves, ranks=2, engine="simulated")
        [(tensor([0., 1.]),), (tensor([2., 3.]),)]
    """
    _check_options(params, zero, prefetch, bucket_bytes)
    _check_dtypes(param_dtype=param_dtype, compute_dtype=compute_dtype, reduce_dtype=reduce_dtype)
    outline, tensors = outline_of(params)
    if sparse := [path for path, tensor in tensors.items() if tensor.layout != torch.strided]:
        raise ValueError(f"the parameter {sparse[0]!r} is sparse; only dense tensors can be sharded")
    backend = backend or lone_backend(tensors.values(), offload=offload)
    axes = dict(axes_of(backend, pipeline=placement is not None))
    if placement is None and axes.get("pipe", 1) > 1:
        raise ValueError("this mesh has a pipe axis; pass placement=pipe.param_placement")
    if frozen is not None:
        outline = outline.freeze(select_parameters(frozen, outline, role="frozen"))
    stored = as_stored(outline, param_dtype, full_precision)
    if stored.dtypes != outline.dtypes:
        raising_together(backend, partial(_require_in_range, tensors, stored))
        compute_dtype = compute_dtype or param_dtype  # Inputs, buffers and some weights keep their types.
    layout = plan_layout(
        stored,
        axes,
        backend.rank,
        zero=zero,
        units=units,
        splits=plan_splits(outline, tensor_plan, experts, axes),
        placement=placement,
        compute_dtype=compute_dtype,
        reduce_dtype=reduce_dtype,
        offload=offload,
        prefetch=prefetch,
        bucket_bytes=bucket_bytes or default_bucket_bytes(backend.device, axes, offload=offload),
    )
    require_same_layout(layout, backend)
    if offload:
        take_share_of_cores()
    return cast("ShardedTree", scatter(layout, tensors, backend, init, seed))


def _check_options(params: PyTree, zero: int, prefetch: int, bucket_bytes: int | None) -> None:
    leaves = optree.tree_leaves(params, is_leaf=is_sharded)
    if any(isinstance(leaf, Sharded) for leaf in leaves):
        raise TypeError("these parameters are sharded already; call ps.unshard first")
    if any(isinstance(leaf, torch.nn.Module) for leaf in leaves):
        raise TypeError("shard takes parameters, not a module: apply, params = ps.functional(module)")
    if not leaves:
        raise ValueError("there are no parameters to shard")
    if zero not in (0, 1, 2, 3):
        raise ValueError(f"zero must be 0, 1, 2 or 3, not {zero!r}")
    if not isinstance(prefetch, int) or prefetch < 0:
        raise ValueError(f"prefetch is a number of units, 0 or more, not {prefetch!r}")
    if bucket_bytes is not None and bucket_bytes < 1:
        raise ValueError(f"bucket_bytes must be positive, not {bucket_bytes}")


def _check_dtypes(**dtypes: object) -> None:
    for name, dtype in dtypes.items():
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"{name} must be a floating torch.dtype, such as torch.bfloat16, not {dtype!r}")


def _require_in_range(tensors: Mapping[str, Tensor], stored: Outline) -> None:
    for path, tensor in tensors.items():
        cast_in_range(tensor, stored.dtype(path), f"the parameter {path!r}")


def scatter(
    layout: ShardLayout,
    tensors: Mapping[str, Tensor],
    backend: Backend,
    init: Init | None = None,
    seed: int = 0,
) -> Sharded:
    """Each bucket's lowest holder sends the others their slices; all make their own of what it lacks."""
    sources: dict[str, int] = {}
    for bucket in layout.buckets:
        sources |= dict.fromkeys((entry.path for entry in bucket.entries), _first_holders(layout, bucket)[0])
    speaks_for = {*sources.values()} if IS_DRY.get() else {backend.rank}  # In a dry run, no source may run.
    lacks = [source in speaks_for and tensors[path].is_meta for path, source in sources.items()]
    meta = set(compress(sources, on_any_rank(backend, lacks, "meta")))
    if meta and init is None:
        path = next(path for path in layout.outline.paths if path in meta)
        raise ValueError(f"the parameter {path!r} is on the meta device; pass init= to fill it")
    if hasattr(init, "check"):
        init.check(layout.outline, meta)  # type: ignore[union-attr]
    if hasattr(init, "with_seed"):  # Some parameters are drawn together, as an adapter's two matrices are.
        init = init.with_seed(seed)  # type: ignore[union-attr]

    def initialise(init: Init) -> None:
        value_of = partial(_initialise, init, seed, layout.outline, backend.device)
        for leaf, pieces in zip(leaves, layout.held_pieces, strict=True):
            fill(leaf, (piece for piece in pieces if piece.path in meta), value_of)

    leaves = _empty_leaves(layout, backend.device)
    note_role("weights", [*leaves, *tensors.values()])
    values = {path: x for path, x in tensors.items() if path not in meta}
    for bucket, leaf in zip(layout.held, leaves, strict=True):
        if not meta.issuperset(entry.path for entry in bucket.entries):
            _hand_out(layout, bucket, leaf, values, backend)
    if meta and init is not None:  # Only the ranks that hold a parameter call `init` for it.
        raising_together(backend, partial(initialise, init))
    return Sharded(layout, leaves)


def _first_holders(layout: ShardLayout, bucket: Bucket) -> list[int]:
    """For each of the bucket's buffers on each of its pipeline devices, the lowest rank that holds some."""
    ranks = [0]
    for axis, size in layout.axes:
        places = layout.devices(bucket) if axis == "pipe" else range(size if axis in bucket.split_axes else 1)
        ranks = [rank * size + place for rank in ranks for place in places]
    return ranks


def _hand_out(
    layout: ShardLayout, bucket: Bucket, leaf: Tensor, values: Mapping[str, Tensor], backend: Backend
) -> None:
    """Fill the leaf in two calls: each first holder gets its whole buffer, and broadcasts it."""
    (source, *others), label = _first_holders(layout, bucket), f"shard {bucket.entries[0].path}"

    def buffer_for(rank: int) -> Tensor:
        entries = bucket.buffers[layout.position(*bucket.split_axes, rank=rank)].entries
        is_leaf = rank == backend.rank and len(leaf) == entries[-1].stop
        flat = leaf if is_leaf else leaf.new_empty(entries[-1].stop)
        for path, share, start, stop in entries if backend.rank == source else ():
            if start < stop and path in values:
                fill(flat, [Piece(path, share, range(stop - start), slice(start, stop))], values.__getitem__)
        return flat

    flat, span = buffer_for(backend.rank), layout.span(bucket)
    sends = [(rank, buffer_for(rank)) for rank in others if backend.rank == source]
    backend.group.exchange(sends, [(source, flat)] * (backend.rank in others), label=label).wait()
    sharers = along(backend, layout, (axis for axis in STAGE_AXES if axis not in bucket.split_axes))
    sharers.group.broadcast(flat, 0, label=label).wait()
    if flat is not leaf:
        leaf.copy_(flat[span.start : span.stop])


def _empty_leaves(layout: ShardLayout, device: torch.device) -> list[Tensor]:
    if layout.offload and device.type == "cuda":
        return empty_pinned([([len(layout.span(bucket))], bucket.dtype) for bucket in layout.held])
    return [_empty_leaf(layout, bucket, device) for bucket in layout.held]


def _empty_leaf(layout: ShardLayout, bucket: Bucket, device: torch.device) -> Tensor:
    span, shards = layout.span(bucket), layout.size(*layout.shard_axes(bucket))
    if layout.zero < 3 and not layout.offload and shards > 1 and bucket.compute_dtype == bucket.dtype:
        # These levels gather everything in each call. Doing so around the slice saves a copy.
        return empty_in_room(span, shards * bucket.chunk, bucket.dtype, device)
    return torch.empty(len(span), dtype=bucket.dtype, device=device)


def _initialise(init: Init, seed: int, outline: Outline, device: torch.device, path: str) -> Tensor:
    key = fold_key(seed, path)
    # An `init` that draws from torch's own generators must give every rank the same value too.
    with seeded(fold_key(key, "ambient"), device), torch.no_grad():
        value = init(path, outline.meta(path), torch.Generator().manual_seed(key))
    if not isinstance(value, Tensor) or value.is_meta:
        raise ValueError(f"init left {path!r} unfilled; it must return a new tensor that is not on meta")
    if value.shape != outline.shape(path):
        raise ValueError(f"init gave {path!r} the shape {tuple(value.shape)}, not {outline.shape(path)}")
    return value
