"""What is kept from one call to the next, for one set of layouts: nothing that a result depends on."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor

from purescale.comm.backend import Backend
from purescale.comm.collectives import vote
from purescale.layout.axes import REDUCE_AXES, ROW_AXES, STAGE_AXES, VALUE_AXES, WEIGHT_AXES
from purescale.layout.layout import ShardLayout
from purescale.sharding.mesh import along, require_fit, require_same_layout
from purescale.spmd.resharding import SplitMesh
from purescale.spmd.weights import SplitWeights
from purescale.zero.offload import OffloadStreams
from purescale.zero.ordering import Transfer
from purescale.zero.pool import Pool
from purescale.zero.routes import BucketRoute


class Unit(NamedTuple):
    """The buckets that are gathered together, by their place among the routes."""

    tree: int
    path: str
    stages: tuple[int, ...]
    buckets: list[int]


class Workspace:
    """Buffers, streams, groups and learnt plans. All peers keep theirs in step.

    Tree 0 is the parameters, and the `others` are only read. `routes` has their buckets, tree after tree.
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
        ranks = partial(along, backend, layout)
        self.rows, self.peers = ranks(ROW_AXES), ranks([*REDUCE_AXES, *["pipe"] * all_stages])
        self.pipe, self.sharers = ranks(["pipe"]), ranks(VALUE_AXES)
        self.mesh = SplitMesh(backend, sequence_dim) if self.sharers.size > 1 else None
        self.split_weights = [SplitWeights(x, self.mesh) for x in self.layouts] if self.mesh else []
        self.pool = Pool(backend.device)
        self.offload = OffloadStreams(backend.device) if any(x.offload for x in self.layouts) else None

        # The ZeRO levels are two choices: whether weights are streamed, and whether each backward reduces.
        self.routes = [x for n in range(len(self.layouts)) for x in self._routes(n, all_stages, may_stream)]
        streamed = [route.layout for route in self.routes if route.is_streamed]
        self.streams_weights, self.prefetch = bool(streamed), streamed[0].prefetch if streamed else 0
        self.moves_gradients = layout.offload or self.peers.size > 1
        self.reduces_each = self.moves_gradients and (layout.offload or layout.zero >= 2)

        self.units = _units_of(self.routes)
        self.unit_of = {index: number for number, unit in enumerate(self.units) for index in unit.buckets}
        self.trainable = [entry.path for x in layout.held if not x.frozen for entry in x.entries]
        self.has_ties = any(len(layout.devices(x)) > 1 and not x.frozen for x in layout.buckets)

        self.plans: dict[Hashable, list[Transfer]] = {}
        self._gather_order: list[int] = []
        self.last_calls: dict[Hashable, Any] = {}
        """For each kind of call, the path that the last one took."""
        self.may_hide_weights: dict[int, bool] = {}
        """For each path through the loss, whether it has Functions that lead to no weight."""
        self.has_reached = False
        """Whether any call's loss has reached a weight."""

    def _routes(self, tree: int, all_stages: bool, may_stream: bool) -> list[BucketRoute]:
        layout, has_stages = self.layouts[tree], self.layouts[tree].size("pipe") > 1
        among = require_fit(
            layout, self.backend if has_stages else along(self.backend, self.layout, STAGE_AXES)
        )
        if tree:
            require_same_layout(layout, among)  # A rank may have been given other trees than its peers.
        spread = all_stages and has_stages
        is_cut = layout.zero == 3 and self.peers.size > layout.size(*WEIGHT_AXES)
        is_streamed = may_stream and (spread or layout.offload or is_cut)
        buckets = layout.buckets if all_stages else layout.held
        return [BucketRoute(bucket, tree, layout, among, is_streamed, spread) for bucket in buckets]

    def as_whole(self, tree: int, path: str, share: Tensor) -> Tensor:
        """A gathered weight as the model sees it, which on the tensor and context axes is a split value."""
        return self.split_weights[tree](path, share)

    def gather_order(self) -> list[int]:
        """The buckets that are not streamed, in the order of their modules. Peers agree on it."""
        routes = {index: route for index, route in enumerate(self.routes) if not route.is_streamed}
        if routes and not self._gather_order:
            positions = [route.position for route in routes.values()]
            if len(routes) > 1 and any(x.shards.size > 1 or x.source is not None for x in routes.values()):
                positions = vote(self.peers.group, positions, "max", "order of all-gathers")
            self._gather_order = [index for _, index in sorted(zip(positions, routes, strict=True))]
        return self._gather_order

    @cached_property
    def most_in_flight(self) -> int:
        """The elements being reduced at a time. Waiting sooner than memory requires would only tie ranks."""
        units = [unit for unit in self.units if not unit.tree]
        sizes = [sum(self.routes[index].common_size for index in unit.buckets) for unit in units]
        blocks = [size for size, unit in zip(sizes, units, strict=True) if unit.path]
        return max(blocks or sizes, default=0) if self.layout.zero or self.layout.offload else sum(sizes)


def _units_of(routes: Sequence[BucketRoute]) -> list[Unit]:
    members = defaultdict(list)
    for index, route in enumerate(routes):
        members[route.tree, route.bucket.unit, route.bucket.stages].append(index)
    return [Unit(*key, buckets) for key, buckets in members.items()]
