"""What is kept from one call to the next, for one set of layouts: nothing that a result depends on."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purescale.comm.backend import Backend
from purescale.layout.axes import REDUCE_AXES, ROW_AXES, STAGE_AXES, VALUE_AXES, WEIGHT_AXES
from purescale.layout.layout import ShardLayout
from purescale.sharding.mesh import along, require_fit, require_same_layout
from purescale.spmd.resharding import SplitMesh
from purescale.spmd.weights import SplitWeights
from purescale.zero.offload import OffloadStreams
from purescale.zero.ordering import Transfer
from purescale.zero.pool import Pool


class Unit(NamedTuple):
    """The buckets that are gathered together, by their place among the leaves."""

    tree: int
    path: str
    stages: tuple[int, ...]
    buckets: list[int]


class Workspace:
    """Buffers, streams, groups and learnt plans. All peers keep theirs in step.

    Tree 0 is the parameters, and the `others` are only read. Lists are by bucket read, tree after tree.
    """

    def __init__(
        self,
        layout: ShardLayout,
        backend: Backend,
        others: Sequence[ShardLayout] = (),
        *,
        all_stages: bool = False,
        may_stream: bool = True,
        sequence_dim: int = 1,
    ) -> None:
        """With `all_stages`, which takes no gradients, each rank reads all of a pipeline's weights."""
        self.layout, self.layouts, self.backend = layout, (layout, *others), require_fit(layout, backend)
        ranks, held = partial(along, backend, layout), layout.held
        self.rows, self.peers = ranks(ROW_AXES), ranks([*REDUCE_AXES, *["pipe"] * all_stages])
        self.pipe, self.sharers = ranks(["pipe"]), ranks(VALUE_AXES)
        self.mesh = SplitMesh(backend, sequence_dim) if self.sharers.size > 1 else None
        self.split_weights = [SplitWeights(x, self.mesh) for x in self.layouts] if self.mesh else []
        self.pool = Pool(backend.device)
        self.offload = OffloadStreams(backend.device) if any(x.offload for x in self.layouts) else None
        self.plans: dict[Hashable, list[Transfer]] = {}
        self._gather_order: list[int] = []
        self.last_calls: dict[Hashable, Any] = {}
        """For each kind of call, the path that the last one took."""
        self.may_hide_weights: dict[int, bool] = {}
        """For each path through the loss, whether it has Functions that lead to no weight."""
        self.has_reached = False
        """Whether any call's loss has reached a weight."""

        # The ZeRO levels are two choices: whether weights are streamed, and whether each backward reduces.
        self.moves_gradients = layout.offload or self.peers.size > 1
        is_spread = [all_stages and x.size("pipe") > 1 for x in self.layouts]
        self.is_streamed = [
            may_stream and (spread or x.offload or (x.zero == 3 and self.peers.size > x.size(*WEIGHT_AXES)))
            for x, spread in zip(self.layouts, is_spread, strict=True)
        ]
        self.streams_weights = any(self.is_streamed)
        self.prefetch = self.layouts[self.is_streamed.index(self.streams_weights)].prefetch
        self.reduces_each = self.moves_gradients and (layout.offload or layout.zero >= 2)

        backends = [
            require_fit(x, backend if x.size("pipe") > 1 else ranks(STAGE_AXES)) for x in self.layouts
        ]
        for other, among in zip(others, backends[1:], strict=True):
            require_same_layout(other, among)  # A rank may have been given other trees than its peers.
        read = [x.buckets if all_stages else x.held for x in self.layouts]
        self.tree_of = [tree for tree, buckets in enumerate(read) for _ in buckets]
        self.indices = [range(*ends) for ends in pairwise(accumulate(map(len, read), initial=0))]
        self.buckets = [bucket for buckets in read for bucket in buckets]
        self.sources = {
            index: self.layouts[tree].devices(self.buckets[index])[0]
            for index, tree in enumerate(self.tree_of)
            if is_spread[tree]
        }
        """The pipeline device that sends each bucket to the others."""
        places = [(self.layouts[n], backends[n], b) for n, b in zip(self.tree_of, self.buckets, strict=True)]
        self.shard_groups = [along(among, x, x.shard_axes(bucket)).group for x, among, bucket in places]
        self.spans = [x.span(bucket) for x, _, bucket in places]
        self.padded_sizes = [bucket.chunk * x.size(*x.shard_axes(bucket)) for x, _, bucket in places]
        self.paths = [[entry.path for entry in bucket.entries] for bucket in self.buckets]

        # Shares may differ in size, but their ranks must wait for the same reductions at the same turns.
        self.first_sizes = [b.buffers[0].chunk * layout.size(*layout.shard_axes(b)) for b in held]
        self.copy_groups = [ranks(layout.all_reduce_axes(bucket)).group for bucket in held]
        self.sum_dtypes = [torch.promote_types(bucket.dtype, torch.float32) for bucket in held]
        own_stages = {s for s, device in enumerate(layout.stage_devices) if device == layout.position("pipe")}
        self.stages = [own_stages.intersection(bucket.stages) or {0} for bucket in held]
        self.trainable = [entry.path for bucket in held if not bucket.frozen for entry in bucket.entries]
        self.has_ties = any(len(layout.devices(b)) > 1 and not b.frozen for b in layout.buckets)
        members = defaultdict(list)
        for index, bucket in enumerate(self.buckets):
            members[self.tree_of[index], bucket.unit, bucket.stages].append(index)
        self.units = [Unit(*key, buckets) for key, buckets in members.items()]
        self.unit_of = {index: number for number, unit in enumerate(self.units) for index in unit.buckets}

    def as_whole(self, tree: int, path: str, share: Tensor) -> Tensor:
        """A gathered weight as the model sees it, which on the tensor and context axes is a split value."""
        return self.split_weights[tree](path, share) if self.split_weights else share

    def gather_order(self) -> list[int]:
        """The buckets that are not streamed, in the order of their modules. Peers agree on it."""
        indices = [index for index, tree in enumerate(self.tree_of) if not self.is_streamed[tree]]
        if indices and not self._gather_order:
            firsts = torch.tensor(list(map(self.first_position, indices)), device="cpu")
            if len(firsts) > 1 and (self.sources or any(self.shard_groups[i].size > 1 for i in indices)):
                self.peers.group.all_reduce(firsts, "max", label="order of all-gathers").wait()
            self._gather_order = [indices[at] for at in firsts.argsort(stable=True).tolist()]
        return self._gather_order

    def first_position(self, index: int) -> int:
        """When a bucket's first parameter was registered, which is mostly when its module runs."""
        positions = self.layouts[self.tree_of[index]].outline.structure.positions
        return min(map(positions.__getitem__, self.paths[index]))

    @cached_property
    def meta_views(self) -> list[tuple[Tensor, ...]]:
        """For each bucket, meta tensors that lie in a buffer as its gathered weights do."""
        pairs = zip(self.buckets, self.padded_sizes, strict=True)
        return [b.views(torch.empty(size, dtype=b.compute_dtype, device="meta")) for b, size in pairs]

    @cached_property
    def most_in_flight(self) -> int:
        """The elements being reduced at a time. Waiting sooner than memory requires would only tie ranks."""
        units = [unit for unit in self.units if not unit.tree]
        sizes = [sum(self.first_sizes[index] for index in unit.buckets) for unit in units]
        blocks = [size for size, unit in zip(sizes, units, strict=True) if unit.path]
        return max(blocks or sizes, default=0) if self.layout.zero or self.layout.offload else sum(sizes)
