"""What all calls of one pipeline share, synchronous or not."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from torch import Tensor

from purescale.comm import Backend, CollectiveError
from purescale.gradients.arguments import Arguments
from purescale.gradients.calls import LossCall, Objective, calling
from purescale.layout.layout import Placement, ShardLayout
from purescale.layout.sharded import Sharded
from purescale.pipelining.p2p import P2P
from purescale.pipelining.program import Step, lower
from purescale.pipelining.stage import Stage
from purescale.schedules import Schedule
from purescale.schedules.simulation import global_order
from purescale.sharding.mesh import require_fit
from purescale.zero.workspace import Workspace

Buffers = Mapping[str, Tensor]
_SHARD = "ps.shard(params, backend, placement=pipe.param_placement)"


@dataclass(eq=False, repr=False)
class PipelineBase:
    stages: Sequence[Stage]
    schedule: Schedule
    objective: Objective
    backend: Backend
    p2p: P2P

    def __post_init__(self) -> None:
        self.pipe, self.updates = self.p2p.pipe, self.schedule.updates
        self.param_placement = Placement(tuple(stage.names for stage in self.stages), self.schedule.placement)
        self.own_stages = [n for n, device in enumerate(self.schedule.placement) if device == self.pipe.rank]
        self._spaces: dict[tuple[ShardLayout, ...], Workspace] = {}
        self._modes: dict[bool, Self] = {}

    @cached_property
    def program(self) -> list[Step]:
        return lower(self.schedule, global_order(self.schedule), self.pipe.rank)

    @cached_property
    def forward_program(self) -> list[Step]:
        count = self.objective.microbatches
        order = [a for a in global_order(self.schedule) if a.kind == "F" and a.microbatch < count]
        return lower(self.schedule, order, self.pipe.rank)

    def workspace(self, layout: ShardLayout, *others: ShardLayout) -> Workspace:
        if (key := (layout, *others)) not in self._spaces:
            self._spaces[key] = Workspace(
                layout, self.backend, others, sequence_dim=self.objective.sequence_dim
            )
        return self._spaces[key]

    @contextmanager
    def new_call(
        self, params: Sharded, differentiates: bool, args: Sequence[Any] = (), **options: Any
    ) -> Iterator[LossCall]:
        """It refuses arguments that do not fit this pipeline."""
        if self.p2p.is_out_of_step:
            raise CollectiveError(
                "An earlier call of this pipeline failed on this rank, and the other devices are still in "
                "it. Let that error end the rank, and resume from a checkpoint."
            )
        if not isinstance(params, Sharded):
            raise TypeError(f"a pipeline takes placed parameters, not {type(params).__name__}: call {_SHARD}")
        if not isinstance(buffers := options.get("buffers"), Mapping | None):
            raise TypeError(f"buffers must be a mapping like apply.buffers, not {type(buffers).__name__}")
        for n, stage in enumerate(self.stages):
            if buffers is not None and (missing := set(stage.buffers) - buffers.keys()):
                raise ValueError(f"stage {n} names the buffer {min(missing)!r}, which is not in buffers=")
        arguments = Arguments(*args)
        if any(x.size("pipe") > 1 for x in arguments.layouts):
            raise ValueError(
                "a sharded tree among the loss's arguments is placed on a pipeline, but the last stage reads "
                'all of it. Shard it over the other axes, as in ps.shard(tree, mesh.along("data"))'
            )
        if all(key[0] != params.layout for key in self._spaces):
            self._require_placed(params.layout)
            self._spaces.clear()
        with calling("a pipeline", params, self._spaces.values(), differentiates) as caller:
            space = self.workspace(params.layout, *arguments.layouts)
            yield LossCall(self.objective, space, caller, arguments=arguments, **options)

    def _require_placed(self, layout: ShardLayout) -> None:
        positions = layout.outline.structure.positions
        wanted = {(positions.get(name), n) for n, stage in enumerate(self.stages) for name in stage.names}
        found = {(positions[e.path], n) for b in layout.buckets for e in b.entries for n in b.stages}
        if layout.stage_devices != self.schedule.placement or wanted != found:
            raise ValueError(
                f"these parameters were not placed for this pipeline's stages and devices: call {_SHARD}, "
                "on the result of ps.unshard if they are sharded already"
            )
        require_fit(layout, self.backend)
