"""The time and memory of a step in one layout, from a trace, the links, and the schedule's simulation."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from purescale.layout.axes import ROW_AXES, VALUE_AXES, Mesh
from purescale.pipelining.splitting.balancing import even_starts
from purescale.planning.cluster import Cluster
from purescale.planning.recording import FORWARD, INPUTS, WEIGHTS
from purescale.planning.tracing import Trace
from purescale.schedules import Costs, Schedule, schedule_microbatches, simulate
from purescale.schedules.simulation import held_activations

_AS_FLOPS = 1, 1, 12, 0
_ADAM_MOMENTS = 2
_STEP_PASSES = 8  # Over a slice: the norm reads the gradient, and AdamW reads four tensors and writes three.
_RULE_KERNELS = 5  # For each kernel, the rules of split values take the host as long as so many tiny ones.


class Choice(NamedTuple):
    """Without a pipeline, the schedule is 1F1B on one device."""

    mesh: Mesh
    zero: int
    microbatches: int
    schedule: str
    stages_per_device: int
    remat: str


class _Weights(NamedTuple):
    """What a piece's parameters take on one rank: seconds, and then bytes."""

    gather: Any
    reduce: Any
    sum_copies: Any
    stored: Any
    trained: Any
    """This rank's slice of the gradients."""
    gathered: Any
    gradients: Any


class Prediction:
    """For one choice. Arrays end in a dim of pieces, of stages or of devices."""

    def __init__(self, trace: Trace, plain: Trace, cluster: Cluster, choice: Choice, rows: int) -> None:
        mesh, zero, count, kind, per_device, _ = self.choice = choice
        self._cluster, self._order, devices = cluster, np.array(trace.order), dict(mesh).get("pipe", 1)
        self._schedule, self._held = _short_schedule(kind, devices, count, per_device)
        self.starts = _starts(plain, self._schedule.stages)
        """The piece at which each stage begins."""
        self._stages_of = np.argsort(self._schedule.placement, kind="stable").reshape(devices, -1)
        size = np.array([1, -(-rows // (count * math.prod(n for axis, n in mesh if axis in ROW_AXES)))])
        work, waits, self._memory = _piece_costs(trace, cluster, mesh)
        self._work, self._waits = work @ size, waits @ size
        self._kept, self._working, self._given = self._memory @ size
        self._weights = _weight_costs(trace, cluster, mesh, zero)
        self._of_stages = _Weights(*self._by_stage(np.array(self._weights)))
        self._of_devices = _Weights(*np.array(self._of_stages)[:, self._stages_of].sum(-1))

    def seconds(self, *, exact: bool) -> dict[str, float]:
        """Where the busiest device's time goes. Unless `exact`, it is a lower bound, and quick."""
        (mesh, zero, count, *_), own = self.choice, self._stages_of
        weights, total, memory_pace = self._of_stages, self._of_devices, 1 / self._cluster.memory_bandwidth
        compute, waits = self._by_stage(self._work), self._by_stage(self._waits)
        last = WEIGHTS if any(action.kind == "W" for action in self._schedule.actions[0]) else INPUTS
        added_up = weights.gradients if zero < 2 else weights.trained
        compute[last] += memory_pace * (weights.gradients + 2 * added_up * (1 - 1 / count))
        if last == INPUTS:
            compute[INPUTS], compute[WEIGHTS] = compute[INPUTS] + compute[WEIGHTS], 0
        beside = np.zeros_like(compute)  # The transfers of each pass that run beside its kernels.
        beside[:WEIGHTS] += weights.gather * (zero == 3)
        beside[last] += weights.reduce * (zero >= 2)
        passes = compute + waits + (exposed := self._exposed(beside, compute + waits))

        # Once a step: the all-gather before the first forward, and the reductions in the last backward.
        forward, backward = passes[FORWARD, own].sum(1), passes[INPUTS:, own].sum((0, 2))
        once = self._exposed(total.gather * (zero < 3), forward * (len(own) == 1))
        once += self._exposed(total.reduce * (zero < 2) + total.sum_copies, backward)
        busy = forward + backward
        if exact and len(own) > 1:
            sent = self._given[self._order[list(self.starts[1:])]].max()
            link = self._cluster.transfer_seconds(mesh, ["pipe"], "send", sent, 1)
            timeline = simulate(self._schedule, Costs._make([*passes, link]))
            makespan = timeline.makespan + (count - self._schedule.microbatches) * busy.max()
        else:
            makespan = (count * busy + (passes[FORWARD].cumsum() - passes[FORWARD])[own[:, 0]]).max()
        stages = own[busy.argmax()]
        return {
            "compute": float(count * compute[:, stages].sum()),
            "activation transfers": float(count * waits[:, stages].sum()),
            "weight transfers": float(count * exposed[:, stages].sum() + once.max()),
            "bubble": float(max(makespan - count * busy.max(), 0)),
            "optimizer": float(_STEP_PASSES * total.trained.max() * memory_pace),
        }

    def peak_bytes(self) -> int:
        """Below level 2 whole gradients add up. Level 3 holds two units' weights, and the others hold all."""
        (_, zero, count, *_), each, total, own = self.choice, self._weights, self._of_devices, self._stages_of
        gradients = total.gradients if zero < 2 and count > 1 else total.trained
        reducing = (each.gradients + np.median(each.gradients[self._order])) * (zero >= 2 or count == 1)
        streaming = (each.gathered + np.median(each.gathered[self._order])) * (zero == 3)
        activations = (self._held @ self._by_stage(self._kept)[own][..., None]).max((1, 2))
        if self._cluster.device == "cpu":  # It keeps its buffers between uses.
            passing, varying = self._working + reducing, activations + gradients
        else:  # With one microbatch, gradients appear only as the activations go.
            passing = np.maximum(self._working, self._memory[1, :, 0] + reducing)
            varying = activations + gradients if count > 1 else np.maximum(activations, gradients)
        lasting = total.stored + _ADAM_MOMENTS * total.trained + total.gathered * (zero < 3)
        return int((lasting + varying + self._by_stage(passing + streaming, np.maximum)[own].max(1)).max())

    def _by_stage(self, of_pieces: Any, how: np.ufunc = np.add) -> Any:
        return how.reduceat(of_pieces[..., self._order], self.starts, axis=-1)

    def _exposed(self, transfer: Any, compute: Any) -> Any:
        """What a transfer adds to the computing beside it."""
        return transfer - self._cluster.overlap * np.minimum(compute, transfer)


@lru_cache(64)
def _piece_costs(trace: Trace, cluster: Cluster, mesh: Mesh) -> tuple[Any, Any, Any]:
    """For each pass, the seconds of kernels and of the model's own transfers. And `PieceCosts.memory`."""
    rates = cluster.flops, cluster.attention_flops or cluster.flops, cluster.memory_bandwidth
    runs_rules = cluster.device == "cpu" and any(axis in VALUE_AXES and size > 1 for axis, size in mesh)
    kernel = cluster.kernel_seconds * (1 + _RULE_KERNELS * runs_rules)
    paces = np.array([*(1 / rate for rate in rates), kernel])
    work = np.stack([paces @ piece.work for piece in trace.pieces], axis=1)
    waits = np.zeros_like(work)
    for index, piece in enumerate(trace.pieces):
        for (phase, kind, axes), (calls, sent) in piece.transfers.items():
            waits[phase, index, 0] += cluster.transfer_seconds(mesh, axes, kind, 0, calls)
            waits[phase, index, 1] += cluster.transfer_seconds(mesh, axes, kind, sent, 0)
    return work, waits, np.stack([piece.memory for piece in trace.pieces], axis=1)


@lru_cache(64)
def _weight_costs(trace: Trace, cluster: Cluster, mesh: Mesh, zero: int) -> _Weights:
    layout, costs = replace(trace.layout, axes=mesh, zero=zero), np.zeros((len(trace.pieces), 7))
    for own, buckets in zip(costs, trace.weights, strict=True):
        for bucket, (first, tied) in buckets.items():
            elements, calls = first + tied * (layout.size("pipe") > 1)
            over, copies = layout.shard_axes(bucket), layout.all_reduce_axes(bucket)
            shards, is_cast = layout.size(*over), bucket.compute_dtype != bucket.dtype
            stored, gathered = elements * bucket.dtype.itemsize, elements * bucket.compute_dtype.itemsize
            gradients, back = (0, 0) if bucket.frozen else (stored, calls)
            sent = gradients * max(4 / bucket.dtype.itemsize, 1)  # They travel in float32 or wider.
            summed = 2 * sent / shards * (1 - 1 / layout.size(*copies))
            own += _Weights(
                cluster.transfer_seconds(mesh, over, "all_gather", gathered * (1 - 1 / shards), calls)
                + is_cast * (stored + gathered) / shards / cluster.memory_bandwidth,
                cluster.transfer_seconds(mesh, over, "reduce_scatter", sent * (1 - 1 / shards), back),
                cluster.transfer_seconds(mesh, copies, "all_reduce", summed, back),
                stored / shards,
                gradients / shards,
                gathered if is_cast else gathered * (1 - 1 / shards),
                gradients,
            )
    return _Weights(*costs.T)


def places_for_cuts(plain: Trace) -> list[int]:
    """The pieces with weights of their own, at which a stage may begin."""
    return [0, *[place for place, piece in enumerate(plain.order) if plain.weights[piece]][1:]]


@lru_cache(256)
def _starts(plain: Trace, stages: int) -> tuple[int, ...]:
    """It balances the forward pass as `split` does, unless equal numbers of blocks are almost as good."""
    places, blocks = places_for_cuts(plain), np.flatnonzero(np.take(plain.blocks, plain.order))
    costs = np.array([piece.work[FORWARD, :, 1] @ _AS_FLOPS for piece in plain.pieces])[plain.order]
    balanced = 0, *(places[n] for n in even_starts(np.add.reduceat(costs, places).tolist(), stages))
    if not len(blocks) or len(blocks) % stages:
        return balanced
    equal = 0, *blocks[:: len(blocks) // stages][1:].tolist()
    if_equal, if_balanced = (np.add.reduceat(costs, starts).max() for starts in (equal, balanced))
    return equal if if_equal < 1.1 * if_balanced else balanced


@lru_cache(256)
def _short_schedule(kind: str, devices: int, microbatches: int, per_device: int) -> tuple[Schedule, Any]:
    """Later microbatches only repeat the steady state, so they are left out.

    It also gives, for each device and moment, how many microbatches each of its stages holds.
    """
    count = min(microbatches, 3 * devices + microbatches % devices)
    schedule = schedule_microbatches(kind, devices=devices, microbatches=count, stages_per_device=per_device)
    held = np.zeros((devices, max(map(len, schedule.actions)), per_device))
    for device, actions in enumerate(schedule.actions):
        stages = np.unique([action.stage for action in actions], return_inverse=True)[1]
        held[device, range(len(actions)), stages] = np.diff([0, *held_activations(actions)])
    held = held.cumsum(1)
    return schedule, held * (microbatches / count if held.sum(2).max() == count * per_device else 1)
