"""`unshard`: from each rank's slices back to whole tensors."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import optree
import torch
from torch import Tensor

from purescale.comm.backend import Backend
from purescale.comm.collectives import all_gather_json
from purescale.comm.differentiable import linear_map
from purescale.comm.scope import needs_peers
from purescale.layout.buckets import Bucket
from purescale.layout.layout import ShardLayout
from purescale.layout.sharded import Sharded, bucket_leaves, describe, take_part
from purescale.layout.split import join_shares
from purescale.layout.unreached import unmarked, unused_in, with_marks
from purescale.sharding.mesh import require_fit
from purescale.trees.dtypes import dtype_named, name_of
from purescale.trees.lags import Lags
from purescale.trees.outline import Outline, PyTree
from purescale.trees.params import Params
from purescale.trees.selectors import Selector, select_parameters


def unshard(
    tree: PyTree,
    backend: Backend | None,
    *,
    only: Selector | None = None,
    to_rank: int | None = None,
    device: torch.device | str | None = None,
) -> PyTree:
    """The whole tree of parameters, gradients or state, in new tensors. Every rank calls it.

    Each `Sharded` in `tree` is replaced, one bucket at a time; other leaves pass through. With `to_rank`,
    the other ranks get None. With `device="cpu"`, the GPU never holds more than a bucket of it. With
    `only`, each `Sharded` or `Params` gives a `Params` of just the selected parameters, such as an adapter's.

    It is differentiable: a slice's gradient is that of the sum of all ranks' results.

    Example:
        >>> ps.unshard(ps.shard({"w": torch.ones(2)}, None), None)
        {'w': tensor([1., 1.])}
    """
    size = 1 if backend is None else backend.size
    if to_rank is not None and not 0 <= to_rank < size:
        raise ValueError(f"to_rank must be from 0 to {size - 1}, not {to_rank}")
    if backend is not None:
        backend.checks.require()

    if only is not None:
        tree = with_only(tree, partial(select_parameters, only, role="only"))

    def join(node: PyTree) -> PyTree:
        if isinstance(node, Lags):
            return whole_lags(node, backend)
        if isinstance(node, Sharded):
            return _join(node, require_fit(node.layout, backend), to_rank, device)
        return node.to(device) if device is not None and isinstance(node, Tensor) else node

    whole = optree.tree_map(join, tree, is_leaf=lambda node: isinstance(node, Sharded | Lags))
    return whole if backend is None or to_rank in (None, backend.rank) else None


def with_only(tree: PyTree, choose: Callable[[Outline], frozenset[str]]) -> PyTree:
    """The tree with views of just the chosen parameters of each `Sharded` and `Params`."""

    def part(node: PyTree) -> PyTree:
        if isinstance(node, Sharded):
            return take_part(node, choose(describe(node)))
        return node.select(choose(describe(node))) if isinstance(node, Params) else node

    return optree.tree_map(part, tree, is_leaf=lambda node: isinstance(node, Sharded | Params | Lags))


def whole_lags(lags: Lags, backend: Backend | None) -> Lags:
    """The lags of all pipeline devices' parameters."""
    if not lags.is_local or backend is None:
        return optree.tree_map(torch.clone, lags)  # type: ignore[arg-type,return-value]
    return Lags(lags.paths).holding(*all_gather_json(backend.group, lags.numbers()))


@needs_peers
def _join(tree: Sharded, backend: Backend, to_rank: int | None, device: torch.device | str | None) -> PyTree:
    layout = tree.layout
    receivers = list(range(backend.size)) if to_rank is None else [to_rank]
    values: dict[str, Tensor] = {}
    leaves, unused = _all_leaves(tree, backend)
    for bucket, leaf in zip(layout.buckets, leaves, strict=True):
        arguments = (layout, bucket, backend, receivers)
        flat = linear_map(leaf, partial(_gather, *arguments), partial(_sum_back, *arguments))
        if backend.rank in receivers:
            values |= _wholes(bucket, flat.to(device or leaf.device))
    values = with_marks(values, unused, sorted(values)) if unused else values
    return layout.outline.build(values) if backend.rank in receivers else None


def _all_leaves(tree: Sharded, backend: Backend) -> tuple[list[Tensor], frozenset[str]]:
    """A leaf for every bucket (an empty one for other devices' stages), and the unreached gradients."""
    layout, unused = tree.layout, unused_in(tree, ())
    held = {bucket.entries[0].path: unmarked(leaf) for bucket, leaf in bucket_leaves(tree)}
    if layout.size("pipe") > 1:
        mine = {path: (leaf.shape[1:], name_of(leaf.dtype), leaf.is_cpu) for path, leaf in held.items()}
        # Backward must reach the empty leaves too, since this rank has a share in their gradient.
        anchor = tree.leaves[0][:0].reshape(0) if tree.leaves else torch.empty(0)
        for theirs, their_unused in all_gather_json(backend.group, (mine, sorted(unused))):
            unused = unused.union(their_unused)
            for path, (extra, dtype, is_cpu) in theirs.items():
                if path not in held:
                    device = "cpu" if is_cpu else backend.device
                    held[path] = anchor.to(device, dtype_named(dtype)).reshape(0, *extra)
    return [held[bucket.entries[0].path] for bucket in layout.buckets], unused


def _wholes(bucket: Bucket, flat: Tensor) -> dict[str, Tensor]:
    """Each parameter, from all of the bucket's buffers end to end."""
    entries, count = [entry for buffer in bucket.buffers for entry in buffer.entries], len(bucket.entries)
    if len(entries) == 1:
        return {entries[0].path: flat.reshape(entries[0].share.whole + flat.shape[1:])}
    shares, parts = [x.share for x in entries], flat.split([x.stop - x.start for x in entries])
    return {entries[at].path: join_shares(shares[at::count], parts[at::count]) for at in range(count)}


def _widths(bucket: Bucket) -> list[int]:
    return [buffer.entries[-1].stop - buffer.entries[0].start for buffer in bucket.buffers]


def _slots(layout: ShardLayout, bucket: Bucket, ranks: list[int], flat: Tensor) -> list[tuple[int, Tensor]]:
    """These ranks, each with where its leaf lies in all of the bucket's buffers end to end."""
    starts, slots = list(accumulate(_widths(bucket), initial=0)), []
    for rank in ranks:
        position, span = layout.position(*bucket.split_axes, rank=rank), layout.span(bucket, rank)
        shift = starts[position] - bucket.buffers[position].entries[0].start
        slots.append((rank, flat[span.start + shift : span.stop + shift]))
    return slots


def _gather(
    layout: ShardLayout, bucket: Bucket, backend: Backend, receivers: list[int], leaf: Tensor
) -> Tensor:
    devices, copy_axes = layout.devices(bucket), layout.copy_axes(bucket)

    def supplies(holder: int, receiver: int) -> bool:
        device = layout.position("pipe", rank=receiver)
        same_copy = layout.position(*copy_axes, rank=holder) == layout.position(*copy_axes, rank=receiver)
        return same_copy and layout.position("pipe", rank=holder) == (
            device if device in devices else devices[0]
        )

    me, leaf = backend.rank, leaf.contiguous()
    flat = leaf.new_empty((sum(_widths(bucket)) * (me in receivers), *leaf.shape[1:]))
    sends = [(receiver, leaf) for receiver in receivers if supplies(me, receiver)]
    suppliers = [holder for holder in range(backend.size) if me in receivers and supplies(holder, me)]
    recvs = _slots(layout, bucket, suppliers, flat)
    backend.group.exchange(sends, recvs, label=f"unshard {bucket.entries[0].path}").wait()
    return flat


def _sum_back(
    layout: ShardLayout, bucket: Bucket, backend: Backend, receivers: list[int], flat: Tensor
) -> Tensor:
    """The adjoint of `_gather`. Copies of a slice are one value, so each gets the whole sum."""
    flat, is_holder = flat.contiguous(), layout.holds(bucket)
    terms = flat.new_empty((len(receivers), len(layout.span(bucket)) * is_holder, *flat.shape[1:]))
    sends = _slots(layout, bucket, layout.holders(bucket), flat) if backend.rank in receivers else []
    recvs = list(zip(receivers, terms, strict=True)) if is_holder else []
    backend.group.exchange(sends, recvs, label=f"gradient of unshard {bucket.entries[0].path}").wait()
    return terms.sum(0)
