"""Synchronous pipelines beside torch's, the cost of a split backward, and the simulator's accuracy."""

import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

import purescale as ps
from benchmarks import ours, peers, workloads
from benchmarks.harness import Benchmark, Options, Row, Step, Table, compare
from benchmarks.harness.plots import bars
from benchmarks.workloads import Workload, mean_loss, tokens_of
from purescale.comm import Backend
from purescale.pipelining import Pipeline
from purescale.pipelining.timing import now

# The best cuts between blocks for the reference model at width 512, by the number of stages.
CUTS = {2: ("blocks.7",), 4: ("blocks.3", "blocks.7", "head")}
TORCH_KINDS = {
    "1f1b": "Schedule1F1B",
    "interleaved_1f1b": "ScheduleInterleaved1F1B",
    "zb_v": "ScheduleZBVZeroBubble",
}
MICROBATCHES = 8


def unfilled(workload: Workload) -> nn.Module:
    """Every contender builds on the meta device, and fills just its own stages with `initial`."""
    with torch.device("meta"):
        return workload.model()


def initial(path: str, like: Tensor, _: object = None) -> Tensor:
    if like.dim() == 1:
        return torch.full(like.shape, float(path.endswith("weight")))
    generator = torch.Generator().manual_seed(zlib.crc32(path.encode()))
    bound = like.shape[1] ** -0.5
    return torch.empty(like.shape).uniform_(-bound, bound, generator=generator)


def placed(workload: Workload, stages: Sequence[ps.Stage], schedule: ps.Schedule, backend: Backend) -> Any:
    pipe = ps.pipeline(stages, mean_loss, schedule, backend)
    params = ps.functional(unfilled(workload))[1]
    return pipe, ps.shard(params, backend, placement=pipe.param_placement, init=initial)


def training(workload: Workload, pipe: Pipeline, params: Any, backend: Backend) -> Step:
    opt = ours.optimizer(workload)
    state = opt.init(params)

    def step(number: int) -> Any:
        nonlocal params, state
        loss, grads = pipe.value_and_grad(params, workload.batch(workload.rows, number))
        params, state = ps.step(opt, params, state, grads, backend, donate=True)
        return loss

    return step


def named_kind(
    workload: Workload, kind: str, microbatches: int, cuts: Sequence[str], backend: Backend
) -> Step:
    schedule = ps.schedule_microbatches(kind, devices=backend.size, microbatches=microbatches)
    stages = ps.split(unfilled(workload), at=cuts, inputs=tokens_of)
    return training(workload, *placed(workload, stages, schedule, backend), backend)


def searched(workload: Workload, backend: Backend) -> Step:
    """Cuts balanced by time, and the best schedule that the search finds with one or two stages a device."""
    batch, size = workload.batch(workload.rows, 0), {"devices": backend.size, "microbatches": MICROBATCHES}
    balance = {"example": workload.batch(workload.rows // MICROBATCHES, 0), "loss_fn": mean_loss}

    def search(kind: str, each: int) -> tuple[float, Sequence[ps.Stage], ps.Schedule]:
        count = each * backend.size
        stages = ps.split(unfilled(workload), stages=count, inputs=tokens_of, backend=backend, **balance)
        pipe, params = placed(workload, stages, ps.schedule_microbatches(kind, **size), backend)
        costs = pipe.profile(params, batch, repeats=2)
        schedule = ps.schedule_microbatches("auto", **size, stages_per_device=each, costs=costs)
        # The share of time lost, unlike the time itself, does not move with the host's speed.
        return ps.simulate(schedule, costs).bubble, stages, schedule

    _, stages, schedule = min(search("zb_h1", 1), search("zb_v", 2), key=lambda found: found[0])
    return training(workload, *placed(workload, stages, schedule, backend), backend)


def torch_kind(
    workload: Workload, kind: str, like: ps.Schedule, cuts: Sequence[str], backend: Backend
) -> Step:
    """torch's pipelining, with the same placement and cuts."""
    from torch.distributed import pipelining

    model = unfilled(workload)
    groups: list[dict[str, nn.Module]] = [{}]
    for path in ("embedding", *(f"blocks.{n}" for n in range(len(model.blocks))), "head"):
        groups += [{}] * (path in cuts)
        groups[-1][path] = model.get_submodule(path)
    stages, parameters = [], []
    for number in (stage for stage, device in enumerate(like.placement) if device == backend.rank):
        for path, part in groups[number].items():
            for name, parameter in part.to_empty(device=backend.device).named_parameters(prefix=path):
                parameters.append(parameter)
                parameter.detach().copy_(initial(name, parameter))
        module = nn.Sequential(*groups[number].values())
        stages.append(pipelining.PipelineStage(module, number, len(groups), backend.device))
    schedule = getattr(pipelining, TORCH_KINDS[kind])(
        stages if len(stages) > 1 else stages[0],
        like.microbatches,
        loss_fn=lambda logits, target: mean_loss(logits, {"target": target}),
    )
    optimizer = peers._optimizer(workload, parameters)

    def step(number: int) -> Tensor | None:
        batch = {key: x.to(backend.device) for key, x in workload.batch(workload.rows, number).items()}
        losses: list[Tensor] = []
        inputs = [batch["input"]] * (like.placement[0] == backend.rank)
        schedule.step(*inputs, target=batch["target"], losses=losses, return_outputs=False)
        peers._update(workload, parameters, optimizer)
        optimizer.zero_grad()
        return torch.stack(losses).detach().mean() if losses else None

    return step


def race(
    workload: Workload, contenders: Mapping[str, Any], options: Options, ranks: int, **rules: Any
) -> list[Row]:
    items, preload = workload.rows * workload.items_per_row, ["torch.distributed.pipelining"]
    return compare(
        contenders, options, ranks=ranks, baseline="torch 1f1b", items=items, preload=preload, **rules
    )


def pipelines(options: Options) -> Table:
    """Three schedules beside torch's pipelining, and our own balancing and search."""
    workload = workloads.language(options.width or 512, rows=32, data=options.data)
    half = replace(workload, rows=workload.rows // 2)
    contenders: dict[str, Callable[[Backend], Step]] = {
        "floor": partial(peers.floor, half, microbatches=MICROBATCHES // 2)
    }
    for kind in TORCH_KINDS:
        schedule = ps.schedule_microbatches(kind, devices=2, microbatches=MICROBATCHES)
        contenders[f"torch {kind}"] = partial(torch_kind, workload, kind, schedule, CUTS[schedule.stages])
        contenders[f"purescale {kind}"] = partial(
            named_kind, workload, kind, MICROBATCHES, CUTS[schedule.stages]
        )
    contenders["purescale auto"] = partial(searched, workload)
    caption = (
        f"The reference model at width {options.width or 512} under AdamW: 32 x 32 tokens in {MICROBATCHES} "
        "microbatches, on 2 devices. Both libraries get the same cuts; `auto` measures its own. "
        "The floor is plain torch on half of the microbatches and half of the update, with no transfer or "
        "bubble. Ratios are to torch's 1F1B."
    )
    return Table(caption, race(workload, contenders, options, 2, steps=30, warmup=1, other_loss=["floor"]))


def pipe(options: Options) -> Table:
    """FairScale's Pipe benchmark: its language model and optimizer, cut evenly."""
    width, ranks = (
        options.width or (2048 if options.full else 512),
        options.ranks or (4 if options.full else 2),
    )
    workload = workloads.fairscale_language(width, data=options.data)
    stages = ps.split(unfilled(workload), stages=ranks, example=workload.batch(1, 0), inputs=tokens_of)
    firsts = [stage.names[0].split(".") for stage in stages[1:]]
    cuts = [".".join(path[:2]) if path[0] == "blocks" else path[0] for path in firsts]
    schedule = ps.schedule_microbatches("1f1b", devices=ranks, microbatches=4)
    contenders = {
        "torch 1f1b": partial(torch_kind, workload, "1f1b", schedule, cuts),
        "purescale 1f1b": partial(named_kind, workload, "1f1b", schedule.microbatches, cuts),
    }
    caption = (
        f"FairScale's configuration at width {width}: 8 x 32 tokens in 4 microbatches, Adam, gradients "
        f"clipped at 0.05, on {ranks} devices. Ratios are to torch's 1F1B."
    )
    steps, warmup = (2, 1) if options.full else (10, 2)
    return Table(caption, race(workload, contenders, options, ranks, steps=steps, warmup=warmup))


def gpt2() -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False))


def backward_times(backend: Backend, name: str, steps: int) -> Row:
    """Whole and split backward passes in turn, in one run of two stages on one device."""
    workload = workloads.language(512)
    model, cut = (gpt2(), r"transformer\.h\.3") if "GPT-2" in name else (workload.build(), CUTS[2])
    stages = ps.split(model, at=cut, example=workload.batch(1, 0), inputs=tokens_of)
    # The first microbatch also pays for zeroing the gradients, so it is left out.
    kinds = ["B", "IW", "B", "B", "IW"]
    actions = [
        (kind, stage, microbatch)
        for microbatch, backward in enumerate(kinds)
        for kind, stage in [("F", 0), ("F", 1), *((kind, stage) for kind in backward for stage in (1, 0))]
    ]
    pipe = ps.pipeline(stages, mean_loss, ps.Schedule((0, 0), [actions]), backend)
    params = ps.shard(ps.functional(model)[1], backend, placement=pipe.param_placement)
    model.to(backend.device)
    seconds: dict[str, list[float]] = {kind: [] for kind in ("B", "I", "W", "torch")}
    for step in range(1 + steps):
        events = [
            e for e in pipe.record(params, workload.batch(4 * len(kinds), step)).events if e.action.microbatch
        ]
        for kind in "BIW":
            seconds[kind].append(sum(e.end - e.start for e in events if e.action.kind == kind) / 2)
        batch = {key: x.to(backend.device) for key, x in workload.batch(4, step).items()}
        loss = mean_loss(model(batch["input"]), batch)
        start = now(backend.device)
        loss.backward()
        seconds["torch"].append(now(backend.device) - start)
    whole, inputs, weights, plain = (median(times[1:]) * 1000 for times in seconds.values())
    ratios = [(i + w) / b for b, i, w, _ in zip(*seconds.values(), strict=True)]
    row = {"model": name, "torch's backward, ms": plain, "B, ms": whole, "I, ms": inputs, "W, ms": weights}
    return row | {"(I + W) / B": median(ratios[1:]), "W / (I + W)": weights / (inputs + weights)}


def split_backward(options: Options) -> Table:
    """What it costs to split a backward pass."""
    runs = {"reference, width 512": options.steps or 5, "GPT-2, 6 layers": options.steps or 3}
    rows = [ps.launch(backward_times, name, steps, ranks=1)[0] for name, steps in runs.items()]
    return Table("The backward pass of a microbatch of 4 x 32 tokens, adding to gradients that exist.", rows)


def predictions(backend: Backend, steps: int) -> tuple[list[Row], dict[str, Any]]:
    workload = workloads.language(512, rows=32)
    batch, rows = workload.batch(workload.rows, 0), []
    for kind in ("1f1b", "zb_v"):
        schedule = ps.schedule_microbatches(kind, devices=2, microbatches=MICROBATCHES)
        stages = ps.split(unfilled(workload), at=CUTS[schedule.stages], inputs=tokens_of)
        pipe, params = placed(workload, stages, schedule, backend)
        predicted, measured = [], []
        for _ in range(steps):  # In turns, as the host's speed drifts.
            simulated = ps.simulate(schedule, pipe.profile(params, batch, repeats=1))
            backend.barrier()
            start = time.perf_counter()
            float(pipe.value_and_grad(params, batch)[0])
            measured.append(max(backend.all_gather_object(time.perf_counter() - start)))
            predicted.append(simulated.makespan)
        row = {"simulated, ms": median(predicted) * 1000, "measured, ms": median(measured) * 1000}
        ratio = median(a / b for a, b in zip(predicted, measured, strict=True))
        rows.append({"schedule": kind} | row | {"simulated / measured": ratio})
    events = {"simulated": simulated.events, "measured": pipe.record(params, batch).events}
    return rows, events


def simulator(options: Options) -> Table:
    """How well `simulate` predicts `value_and_grad` from profiled costs."""
    rows, events = ps.launch(predictions, options.steps or 5, ranks=2)[0]
    caption = (
        "`value_and_grad` on the reference model at width 512: 32 x 32 tokens, 8 microbatches, 2 devices."
    )
    rounded = {
        name: [(*e[:2], round(e.start, 4), round(e.end, 4)) for e in row] for name, row in events.items()
    }
    return Table(caption, rows, rounded)


def plot_timelines(table: Table, path: Path) -> None:
    ps.schedules.draw(
        {f"zb_v, {name}": ps.schedules.Timeline(events) for name, events in table.data.items()}, path
    )


BENCHMARKS = [
    Benchmark("pipelines", pipelines, bars),
    Benchmark("pipe", pipe, has_full_size=True),
    Benchmark("split-backward", split_backward),
    Benchmark("simulator", simulator, plot_timelines),
]
