"""`plan`: the search for a layout, and the code that runs one."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from torch import nn

from purescale.layout.axes import IN_MODEL_AXES, ROW_AXES, SHARD_AXES, VALUE_AXES, Mesh
from purescale.planning.cluster import Cluster
from purescale.planning.dry_run import dry_run
from purescale.planning.prediction import Choice, Prediction, places_for_cuts
from purescale.planning.recording import ATTENTION
from purescale.planning.tracing import LossFn, Trace, TracedModel
from purescale.schedules import KINDS
from purescale.schedules.data import positive_count
from purescale.schedules.kinds import takes_stages
from purescale.trees.outline import PyTree

REMATS = ("none", "selective", "full")
_SIMULATED = 100


class Plan(NamedTuple):
    """A layout, with predictions for a step of AdamW in it.

    Attributes:
        mesh, zero: For `backend.mesh` and `shard`.
        microbatches: For each rank of `mesh.rows`.
        schedule: A kind of schedule, or None without a pipeline.
        remat: What the repeated blocks recompute: "none", "selective" or "full".
        peak_bytes: Of the tensors on the fullest device.
        cuts: The modules at which the stages after the first begin.
        seconds: Where `step_seconds` go.
        utilisation: The model's FLOPs, without recomputation, as a share of the devices' peak.
        code: Lines that make `params` and `grad_fn`, given `backend`, `model`, `init` (or None), `example`,
            `loss_fn(output, batch)` and any `inputs`.

    Example:
        >>> cluster = ps.Cluster.of("a100", devices=8)
        >>> ps.plan(nn.Linear(4, 4), torch.ones(1, 4), cluster, rows=8, zero=2)[0].mesh
        {'data': 8}
    """

    mesh: dict[str, int]
    zero: int
    microbatches: int
    schedule: str | None
    remat: str
    step_seconds: float
    peak_bytes: int
    fits: bool
    stages_per_device: int
    cuts: tuple[str, ...]
    seconds: dict[str, float]
    utilisation: float
    code: str


def plan(
    model: nn.Module,
    example: PyTree,
    cluster: Cluster,
    *,
    rows: int,
    loss_fn: LossFn | None = None,
    inputs: Callable[[PyTree], Any] | None = None,
    experts: str | None = None,
    compile: bool | None = None,
    mesh: Mapping[str, int] | None = None,
    zero: int | None = None,
    microbatches: int | None = None,
    schedule: str | None = None,
    remat: str | None = None,
) -> list[Plan]:
    """Layouts that fit, fastest first: the best hundred or so, and slower ones that take less memory.

    Args:
        model: Any module. No weight is read, so they may be on the meta device.
        example: A batch of any number of rows, whose other sizes are the real ones.
        rows: The rows of the global batch.
        loss_fn, inputs: As for `split`. By default the loss is the cross-entropy of the first output, and is
            taken to be a `Mean`.
        experts: A regex for `shard`'s `experts`, which adds the `expert` axis to the search.
        compile: Whether the repeated blocks are compiled; by default they are on GPUs, unless experts break
            their graphs. So is a loss that is a `Mean` or `Sum`.
        mesh, zero, microbatches, schedule, remat: Each fixes that choice. If all are fixed, that one plan is
            returned even if it does not fit.

    Raises:
        ValueError: Nothing fits, or a choice does not suit the cluster, the batch or the model.

    Example:
        >>> with ps.meta_parameters():
        ...     model = ps.models.language_model(width=4096, layers=32)
        >>> cluster, tokens = ps.Cluster.of("a100-40gb", devices=8), torch.zeros(1, 2048).long()
        >>> ps.plan(model, tokens, cluster, rows=8, mesh={"data": 8}, remat="none")[0].zero > 0
        True
    """
    traced = TracedModel(model, example, cluster.device, loss_fn, inputs, experts, compile)
    return Search(traced, cluster, rows, mesh, zero, microbatches, schedule, remat).run()


class Search(NamedTuple):
    """A job, and the choices that are fixed."""

    traced: TracedModel
    cluster: Cluster
    rows: int
    mesh: Mapping[str, int] | None
    zero: int | None
    microbatches: int | None
    schedule: str | None
    remat: str | None

    def run(self, track: Callable[[list[Any]], Any] = iter) -> list[Plan]:
        """Bound every choice's time, and simulate those that may be among the fastest or the smallest."""
        self._check()
        bounds: list[tuple[float, int, Choice]] = []
        refusals: list[ValueError] = []
        for mesh in track([tuple(self.mesh.items())] if self.mesh else self._meshes()):
            try:
                for choice in self._choices(mesh):
                    guess = self._predict(choice)
                    bounds.append((sum(guess.seconds(exact=False).values()), guess.peak_bytes(), choice))
            except ValueError as error:  # The model may refuse an axis.
                refusals.append(error)
        if not bounds:
            raise refusals[0] if refusals else ValueError(self._why_none())
        fitting = [bound for bound in bounds if bound[1] <= self.cluster.memory_bytes]
        if not fitting and not self._fixes_all():
            raise ValueError(self._why_too_large(self._plan(min(bounds, key=lambda x: x[1])[2])))
        plans: dict[object, Plan] = {}  # Of those that differ only in their stages, the fastest.
        best = least = math.inf
        for number, (bound, peak, choice) in enumerate(sorted(fitting or bounds)):
            if number < _SIMULATED or bound < best or peak < 0.95 * least:
                found, key = self._plan(choice), choice._replace(stages_per_device=0)
                plans[key] = min(found, plans.get(key, found), key=lambda x: x.step_seconds)
                best, least = min(best, found.step_seconds), min(least, peak)
        return sorted(plans.values(), key=lambda x: x.step_seconds)

    def _fixes_all(self) -> bool:
        choices = self.mesh, self.zero, self.microbatches, self.remat
        return None not in choices and bool(self.schedule or (self.mesh or {}).get("pipe", 1) == 1)

    def _check(self) -> None:
        positive_count("rows", self.rows)
        positive_count("microbatches", 1 if self.microbatches is None else self.microbatches)
        allowed = {"zero": range(4), "remat": REMATS, "schedule": [x for x in KINDS if x != "ampnet"]}
        for name, values in allowed.items():
            if (value := getattr(self, name)) not in (None, *values):
                raise ValueError(f"{name} must be one of {', '.join(map(str, values))}, not {value!r}")
        if self.remat not in (None, "none") and not self.traced.blocks:
            raise ValueError("the model has no repeated blocks to recompute: leave remat out")
        if (mesh := self.mesh) is None:
            return
        dry_run(lambda backend: backend.mesh(**mesh), ranks=self.cluster.devices)  # It refuses a bad one.
        if mesh.get("expert", 1) > 1 and not self.traced.experts:
            raise ValueError("the mesh has an expert axis, and the model has no experts to put on it")

    def _meshes(self) -> list[Mesh]:
        """The axes that talk the most come last. `tensor` and hybrid sharding stay within a node."""
        traced, devices, node = self.traced, self.cluster.devices, self.cluster.devices_per_node
        attends = any(piece.work[:, ATTENTION].any() for piece in traced.plain.pieces)
        inner_sizes = {
            "expert": _divisors(math.gcd(devices, traced.count_experts())),
            "context": _divisors(devices, max(traced.length // 2048, 2) if attends else 1),
            "tensor": _divisors(math.gcd(devices, node) if traced.blocks else 1),
        }
        meshes = []
        for pipe, *inner in product(_divisors(devices, len(traced.plain.order)), *inner_sizes.values()):
            data, spare = divmod(devices, pipe * math.prod(inner))
            within = math.gcd(data, max(node // math.prod(inner), 1))
            for shards in () if spare else sorted({data, within if within > 1 else data}):
                mesh = {"pipe": pipe, "replica": data // shards, "data": shards}
                mesh |= zip(inner_sizes, inner, strict=True)
                meshes.append(tuple(x for x in mesh.items() if x[1] > 1) or (("data", 1),))
        return meshes

    def _choices(self, mesh: Mesh) -> Iterator[Choice]:
        sizes, traced = dict(mesh), self.traced
        rows = self.rows / math.prod(sizes.get(axis, 1) for axis in ROW_AXES)
        devices, is_sharded = sizes.get("pipe", 1), any(sizes.get(axis, 1) > 1 for axis in SHARD_AXES)
        if rows < (self.microbatches or 1):
            return
        counts = [self.microbatches] if self.microbatches else _divisors(math.ceil(rows))
        if not self.microbatches and not traced.takes_microbatches:
            counts = [1]
        if devices > 1 and not (self._fixes_all() or traced.takes_cuts):
            return
        levels = range("replica" in sizes and not self.mesh, 4) if is_sharded else [0]
        kinds = ["1f1b", "interleaved_1f1b", *([] if traced.compile else ["zb_h1", "zb_v"])]
        schedules = [
            (kind, stages)
            for kind, stages in product([self.schedule] if self.schedule else kinds, range(1, 5))
            if takes_stages(kind, stages) and (stages > 1 or kind not in ("interleaved_1f1b", "looped_bfs"))
            if devices * stages <= len(places_for_cuts(traced.plain))
        ]
        for remat, zero, count, (kind, stages) in product(
            [self.remat] if self.remat else REMATS[: 3 if traced.blocks else 1],
            levels if self.zero is None else [self.zero],
            counts,
            schedules if devices > 1 else [("1f1b", 1)],
        ):
            yield Choice(mesh, zero, count, kind, stages, remat)

    def _trace(self, choice: Choice) -> Trace:
        axes = tuple(x for x in choice.mesh if x[0] in IN_MODEL_AXES + VALUE_AXES and x[1] > 1)
        return self.traced.trace(axes, choice.remat)

    def _predict(self, choice: Choice) -> Prediction:
        return Prediction(self._trace(choice), self.traced.plain, self.cluster, choice, self.rows)

    def _plan(self, choice: Choice) -> Plan:
        (mesh, zero, microbatches, kind, stages, remat), cluster = choice, self.cluster
        prediction, plain = self._predict(choice), self.traced.plain
        seconds, peak = prediction.seconds(exact=True), prediction.peak_bytes()
        step, cuts = sum(seconds.values()), tuple(plain.places[start] for start in prediction.starts[1:])
        flops = self.rows * sum(plain.pieces[n].work[:, : ATTENTION + 1, 1].sum() for n in plain.order)
        share = float(flops / (step * cluster.devices * (cluster.peak_flops or cluster.flops)))
        head = dict(mesh), zero, microbatches, kind if cuts else None, remat
        fits, code = peak <= cluster.memory_bytes, _code(self.traced, self._trace(choice), choice, cuts)
        return Plan(*head, step, peak, fits, stages, cuts, seconds, share, code)

    def _why_none(self) -> str:
        places = len(places_for_cuts(self.traced.plain)) if self.traced.takes_cuts else 1
        return (
            f"no layout has these choices. The batch's {self.rows:,} rows must give one to each microbatch "
            f"of each rank, and a pipeline can cut this model into at most {places} stages"
        )

    def _why_too_large(self, least: Plan) -> str:
        have, need = self.cluster.memory_bytes / 2**30, least.peak_bytes / 2**30
        fixed = [name for name in self._fields[3:] if getattr(self, name) is not None]
        helps = [f"leave {' and '.join(fixed)} to the search"] * bool(fixed)
        helps += [f"use {math.ceil(need / have)} times the devices or more", "shorten the rows"]
        return (
            f"no plan fits in {have:.4g} GiB. The smallest is {need - have:.4g} GiB over: {least.mesh}, "
            f"zero {least.zero}, microbatches {least.microbatches}, remat {least.remat}. "
            f"To fit, {', '.join(helps)}, or choose devices with more memory"
        )


def _divisors(number: int, most: float = math.inf) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0 and n <= most]


def _code(traced: TracedModel, trace: Trace, choice: Choice, cuts: tuple[str, ...]) -> str:
    mesh, zero, microbatches, kind, stages, remat = choice
    options = f', remat=r"{traced.blocks}", remat_policy="{remat}"' * (remat != "none")
    shard = f"zero={zero}, init=init" + f", compute_dtype={traced.dtype}" * bool(traced.dtype)
    shard += f', experts=r"{traced.experts}"' * (dict(mesh).get("expert", 1) > 1)
    lines = [
        f"mesh = backend.mesh({', '.join(f'{axis}={size}' for axis, size in mesh)})",
        f"apply, params = ps.functional(model{options}{', compile=True' * traced.compile})",
        *["loss_fn = torch.compile(loss_fn)"] * trace.compiles_loss,
    ]
    if cuts:
        sizes = f"devices={dict(mesh)['pipe']}, microbatches={microbatches}, stages_per_device={stages}"
        inputs = ", inputs=inputs" * bool(traced.inputs)
        lines += [
            f"stages = ps.split(apply, at={list(cuts)}, example=example{inputs})",
            f'schedule = ps.schedule_microbatches("{kind}", {sizes})',
            "pipe = ps.pipeline(stages, loss_fn, schedule, mesh)",
            f"params = ps.shard(params, mesh, {shard}, placement=pipe.param_placement)",
            "grad_fn = pipe.value_and_grad",
        ]
    else:
        buffers, apply = (", buffers", "apply.with_buffers") if traced.writes_buffers else ("", "apply")
        lines += [
            f"params = ps.shard(params, mesh, {shard})",
            f"def loss(params{buffers}, batch):",
            f"    output{buffers} = {apply}(params{buffers}, {traced.arguments})",
            f"    return loss_fn(output, batch){buffers}",
            f"grad_fn = ps.value_and_grad(loss, mesh, microbatches={microbatches})",
        ]
    return "\n".join(lines)
