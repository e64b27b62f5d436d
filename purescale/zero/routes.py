"""How each bucket travels: with whom a rank all-gathers its weights, and reduces its gradients."""

from functools import cached_property

import torch
from torch import Tensor

from purescale.comm.backend import Backend
from purescale.comm.group import Group
from purescale.layout.buckets import Bucket
from purescale.layout.layout import ShardLayout
from purescale.sharding.mesh import along


class BucketRoute:
    """One bucket of one tree, on this rank. It is worked out once, so that a step only looks it up."""

    def __init__(
        self,
        bucket: Bucket,
        tree: int,
        layout: ShardLayout,
        backend: Backend,
        is_streamed: bool,
        spread: bool,
    ) -> None:
        """With `spread`, the pipeline devices that do not hold the bucket read it too."""
        self.bucket, self.tree, self.is_streamed = bucket, tree, is_streamed
        self.layout, self._backend = layout, backend
        self.paths = [entry.path for entry in bucket.entries]
        self.source = layout.devices(bucket)[0] if spread else None
        """The pipeline device that sends it to the others."""
        self.is_held = not spread or layout.holds(bucket)
        self.shards = along(backend, layout, layout.shard_axes(bucket)).group
        self.span, self.padded_size = layout.span(bucket), bucket.chunk * self.shards.size
        self.common_size = bucket.buffers[0].chunk * self.shards.size
        """Shares may differ in size, but their ranks must wait for the same reductions at the same turns."""
        self.sum_dtype = torch.promote_types(bucket.dtype, torch.float32)
        here = layout.position("pipe")
        self.stages = {stage for stage in bucket.stages if layout.stage_devices[stage] == here} or {0}
        """This device's stages that give it gradients."""

    @cached_property
    def copies(self) -> Group:
        """The ranks that hold the same slice, and sum its gradient."""
        return along(self._backend, self.layout, self.layout.all_reduce_axes(self.bucket)).group

    @cached_property
    def position(self) -> int:
        """When its first parameter was registered, which is mostly when its module runs."""
        return min(map(self.layout.outline.structure.positions.__getitem__, self.paths))

    @cached_property
    def meta_views(self) -> tuple[Tensor, ...]:
        """Meta tensors that lie in a buffer as its gathered weights do."""
        return self.bucket.views(
            torch.empty(self.padded_size, dtype=self.bucket.compute_dtype, device="meta")
        )
