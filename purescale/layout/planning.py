"""Building a layout, as a pure function of shapes and options. Only paths decide the order."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate

import torch

from purescale.layout.axes import VALUE_AXES, WEIGHT_AXES
from purescale.layout.buckets import Bucket, Entry, FlatBuffer
from purescale.layout.layout import Placement, ShardLayout
from purescale.layout.split import Share, Split, share_of, shares_of
from purescale.layout.tensor_plan import TensorPlan, tensor_splits
from purescale.layout.units import assign_units
from purescale.trees.outline import Outline, natural_order
from purescale.trees.selectors import Selector, select_parameters

SMALL_BUCKET_BYTES = 2**18
_Splits = dict[str, dict[str, Split]]
_ALIGNMENT = 64  # Elements. Kernels are faster on aligned memory.


def default_bucket_bytes(device: torch.device, sizes: Mapping[str, int], *, offload: bool) -> int:
    """Sharing a bucket costs a copy of each gradient, and saves transfers, which NCCL wants few and large."""
    if not offload and all(size == 1 or axis in WEIGHT_AXES for axis, size in sizes.items()):
        return SMALL_BUCKET_BYTES
    return 2**22 if device.type == "cpu" else 2**25


def plan_layout(
    outline: Outline,
    sizes: Mapping[str, int],
    rank: int,
    *,
    zero: int,
    units: Selector | None = None,
    splits: Mapping[str, Mapping[str, Split]] | None = None,
    placement: Placement | None = None,
    compute_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    offload: bool = False,
    prefetch: int = 1,
    bucket_bytes: int = SMALL_BUCKET_BYTES,
) -> ShardLayout:
    """One rank's layout on a mesh whose axes have these sizes. `splits` go by path, and then by axis."""
    if sizes.get("expert", 1) > 1 and (others := [axis for axis in VALUE_AXES if sizes.get(axis, 1) > 1]):
        raise ValueError(
            f"the expert axis does not combine with the {others[0]} axis, since tokens are routed whole. "
            "Give its ranks to the data axis, which shards experts too"
        )
    unit_of = assign_units(outline, units)
    stages = {} if placement is None else _stages(outline, placement, sizes.get("pipe", 1))
    devices = () if placement is None else tuple(placement.devices)
    empty = ShardLayout(
        outline, (), tuple(sizes.items()), rank, zero, devices, compute_dtype, reduce_dtype, offload, prefetch
    )

    # Buckets that are still empty, each with the shares of the parameters that are of its kind.
    kinds: dict[Bucket, dict[str, list[Share]]] = defaultdict(dict)
    for path in sorted(outline.paths, key=natural_order):
        shape, dtype, own = outline.shape(path), outline.dtype(path), splits.get(path, {}) if splits else {}
        cast = empty.precision.gathered.get(path, dtype) if empty.precision else dtype
        split_axes = tuple(filter(own.__contains__, sizes))
        kind = Bucket(unit_of[path], dtype, cast, path in outline.frozen, split_axes, stages.get(path, ()))
        kinds[kind][path] = shares_of(path, shape, own, sizes) if own else [share_of(shape)]

    buckets = []
    for kind, shares in kinds.items():
        shards, position = empty.size(*empty.shard_axes(kind)), empty.position(*kind.split_axes)
        # The first position's shares are the largest, and decide the buckets of all.
        elements = {path: math.prod(first.shape) for path, (first, *_) in shares.items()}
        for paths in _groups(elements, bucket_bytes // kind.dtype.itemsize):
            # Round sizes first: that aligns as many parameters as can be, with no padding between them.
            paths.sort(key=lambda path: -math.gcd(elements[path], _ALIGNMENT))
            by_position = zip(*(shares[path] for path in paths), strict=True)
            buffers = tuple(_buffer(paths, own, shards) for own in by_position)
            buckets.append(replace(kind, buffers=buffers, position=position))
    plan = sorted((path, own["tensor"]) for path, own in (splits or {}).items() if "tensor" in own)
    return replace(empty, buckets=tuple(buckets), tensor_plan=tuple(plan))


def plan_replicated(layout: ShardLayout, values: Mapping[str, torch.Tensor]) -> ShardLayout:
    """The layout of a tensor of any shape for each parameter, of which each of its holders has all."""
    outline = layout.outline.select(frozenset(values))
    shapes = tuple(tuple(values[path].shape) for path in outline.paths)
    outline = replace(outline, shapes=shapes, dtypes=tuple(values[path].dtype for path in outline.paths))
    kinds: dict[Bucket, dict[str, Share]] = defaultdict(dict)
    for bucket in layout.buckets:
        for path, *_ in bucket.entries:
            kind = Bucket("", values[path].dtype, values[path].dtype, False, (), bucket.stages)
            kinds[kind][path] = share_of(outline.shape(path))
    buckets = (replace(kind, buffers=(_buffer(own, own.values(), 1),)) for kind, own in kinds.items())
    return replace(layout, outline=outline, buckets=tuple(buckets), zero=0, tensor_plan=())


def plan_splits(
    outline: Outline, tensor_plan: TensorPlan | None, experts: Selector | None, sizes: Mapping[str, int]
) -> _Splits:
    """The `splits` that these options of `shard` ask for."""
    splits = {path: {"tensor": split} for path, split in tensor_splits(outline, tensor_plan, sizes).items()}
    return splits if experts is None else splits | _expert_splits(outline, experts, sizes)


def _expert_splits(outline: Outline, experts: Selector, sizes: Mapping[str, int]) -> _Splits:
    """Experts are stacked along dim 0, and each position on their axis gets equally many."""
    if "expert" not in sizes:
        raise ValueError(
            "experts= needs a mesh with an expert axis, such as backend.mesh(expert=backend.size)"
        )
    paths, positions = sorted(select_parameters(experts, outline, role="experts")), sizes["expert"]
    for path in paths:
        if not outline.shape(path):
            raise ValueError(f"experts selects the scalar {path!r}; experts must be stacked along dim 0")
        if (count := outline.shape(path)[0]) % positions:
            divisors = [n for n in range(1, count + 1) if count % n == 0]
            raise ValueError(
                f"the {count} experts of {path!r} do not divide over an expert axis of size {positions}. "
                f"Use a multiple of {positions} experts, or an axis whose size is one of {divisors}"
            )
    return {path: {"expert": Split(0)} for path in paths}


def _groups(sizes: Mapping[str, int], limit: int) -> Iterator[list[str]]:
    group: list[str] = []
    filled = 0
    for path, size in sizes.items():
        if 2 * size > limit:
            yield [path]
            continue
        if filled + size > limit:
            yield group
            group, filled = [], 0
        group.append(path)
        filled += size
    if group:
        yield group


def _buffer(paths: Iterable[str], shares: Collection[Share], shards: int) -> FlatBuffer:
    offsets = list(accumulate((math.prod(share.shape) for share in shares), initial=0))
    chunk = -(-offsets[-1] // shards)
    padding = -chunk % _ALIGNMENT if shards > 1 and chunk > _ALIGNMENT**2 else 0
    return FlatBuffer(tuple(map(Entry, paths, shares, offsets, offsets[1:])), chunk + padding)


def _stages(outline: Outline, placement: Placement, devices: int) -> dict[str, tuple[int, ...]]:
    if not isinstance(placement, Placement):
        raise TypeError("placement must be a pipeline's param_placement")
    if max(placement.devices) + 1 != devices:
        raise ValueError(
            f"the placement is for {max(placement.devices) + 1} devices, but the pipe axis has {devices}. "
            "Pass the backend or mesh that the pipeline was given"
        )
    readers = defaultdict(set)
    for stage, names in enumerate(placement.names):
        for name in names:
            if name not in outline.structure.positions:
                raise ValueError(f"stage {stage} names {name!r}, which is not among the parameters")
            readers[outline.first_name(name)].add(stage)
    if missing := [path for path in outline.paths if path not in readers]:
        raise ValueError(f"the parameter {missing[0]!r} is in no stage; add it to a stage's names")
    return {path: tuple(sorted(stages)) for path, stages in readers.items()}
