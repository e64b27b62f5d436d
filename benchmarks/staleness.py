"""How well each weight policy learns, on a small character model. Nothing here is timed."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import purescale as ps
from benchmarks.harness import Benchmark, Options, Row, Table, spread
from purescale.comm import Backend
from purescale.schedules.simulation import global_order

SEEDS, BLOCKS, WIDTH, CONTEXT, ROWS, UPDATES = 3, 8, 32, 8, 64, 1000
DEPTHS = (4, 8)
CURVE_POINTS = 20
ADAM, SGD = "Adam 0.01", "SGD 0.03, momentum 0.9"
OPTIMIZERS = {
    ADAM: ps.optim.adam(0.01),
    SGD: ps.optim.sgd(0.03, momentum=0.9),
}
RUNS = {
    ADAM: ("synchronous", "naive", "stash", "xpipe", "predict"),
    SGD: ("synchronous", "naive", "spectrain", "predict"),
}


class Characters:
    """Windows of Python's own help text. A batch has a column for each seed."""

    def __init__(self) -> None:
        text = "".join(topics[name] for name in sorted(topics)).encode("ascii", "replace")
        alphabet, codes = torch.frombuffer(bytearray(text), dtype=torch.uint8).unique(return_inverse=True)
        windows = codes.unfold(0, CONTEXT + 1, 1)
        cut = len(windows) * 9 // 10
        self.letters, self._training = len(alphabet), windows[:cut]
        self.held_out = windows[cut + CONTEXT :: 4, None].expand(-1, SEEDS, -1)

    def batches(self, count: int) -> Iterator[Tensor]:
        generator = torch.Generator().manual_seed(0)
        for _ in range(count):
            yield self._training[torch.randint(len(self._training), (ROWS, SEEDS), generator=generator)]


def initial_weights(letters: int) -> dict[str, Tensor]:
    """The seeds' models are stacked on dim 0. They share nothing, so each trains as it would alone."""
    generator = torch.Generator().manual_seed(0)
    weights = {"embedding": torch.randn(SEEDS, letters, WIDTH, generator=generator)}
    sizes = {"mix": (CONTEXT * WIDTH, WIDTH), "head": (WIDTH, letters)}
    sizes |= {f"{block}.{layer}": (WIDTH, WIDTH) for block in range(BLOCKS) for layer in ("up", "down")}
    for name, (fan_in, fan_out) in sizes.items():
        for part, rows in (("weight", fan_in), ("bias", 1)):
            noise = torch.rand(SEEDS, rows, fan_out, generator=generator)
            weights[f"{name}.{part}"] = (2 * noise - 1) / fan_in**0.5
    return weights


def forward(blocks: range, params: Any, x: Tensor) -> Tensor:
    def linear(name: str, x: Tensor) -> Tensor:
        return torch.baddbmm(params[f"{name}.bias"], x, params[f"{name}.weight"])

    if 0 in blocks:
        table = params["embedding"]
        letters = x[..., :-1].transpose(0, 1) + table.shape[1] * torch.arange(SEEDS).view(-1, 1, 1)
        x = linear("mix", F.embedding(letters, table.view(-1, WIDTH)).flatten(2))
    for block in blocks:
        x = x + linear(f"{block}.down", F.gelu(linear(f"{block}.up", F.layer_norm(x, (WIDTH,)))))
    return linear("head", F.layer_norm(x, (WIDTH,))) if BLOCKS - 1 in blocks else x


def seed_losses(logits: Tensor, batch: Tensor) -> Tensor:
    losses = F.cross_entropy(logits.flatten(0, 1), batch[..., -1].T.flatten(), reduction="none")
    return losses.view(SEEDS, -1).mean(1)


class Outcome(NamedTuple):
    validation: list[float]
    curve: list[float]
    error_ratios: list[float] | None


def train(backend: Backend, optimizer: str, policy: str, depth: int, updates: int) -> Outcome:
    text = Characters()
    weights, opt = initial_weights(text.letters), OPTIMIZERS[optimizer]
    owners = {"embedding": 0, "mix": 0, "head": BLOCKS - 1} | {str(block): block for block in range(BLOCKS)}
    stages = []
    for first in range(0, BLOCKS, BLOCKS // depth):
        blocks = range(first, first + BLOCKS // depth)
        names = [name for name in weights if owners[name.split(".")[0]] in blocks]
        stages.append(ps.Stage(partial(forward, blocks), names))
    watch = FirstStage(stages[0], backend)
    if policy == "predict":
        stages[0], opt = ps.Stage(watch.forward, stages[0].names), ps.optim.chain(watch.optimizer, opt)
    # The order of actions alone decides the result, so one device can run them all.
    spread_out = ps.schedule_microbatches("ampnet", devices=depth, microbatches=1, updates=updates)
    schedule = ps.Schedule((0,) * depth, (global_order(spread_out),))
    pipe = ps.pipeline(stages, lambda logits, batch: seed_losses(logits, batch).sum(), schedule, backend)
    params = ps.shard(weights, backend, placement=pipe.param_placement, zero=0, units="head")
    chosen = "naive" if policy == "synchronous" else policy
    params, _, losses = pipe.train_async(opt, params, opt.init(params), text.batches(updates), weights=chosen)
    logits = forward(range(BLOCKS), ps.unshard(params, backend), text.held_out)
    curve = [float(part.mean()) / SEEDS for part in losses.chunk(CURVE_POINTS)]
    ratios = watch.error_ratios(depth - 1) if policy == "predict" else None
    return Outcome(seed_losses(logits, text.held_out).tolist(), curve, ratios)


class FirstStage:
    """Notes the weights that stage 0 computes with, and those that its gradients are then applied to."""

    def __init__(self, stage: ps.Stage, backend: Backend) -> None:
        self._stage, self._backend = stage, backend
        self._predicted: list[Tensor] = []
        self._true: list[Tensor] = []
        self.optimizer = ps.optim.Optimizer(lambda params: {}, self._update, name="watch")

    def forward(self, params: Any, x: Tensor) -> Any:
        self._predicted.append(self._flat(params))
        return self._stage.fn(params, x)

    def error_ratios(self, staleness: int) -> list[float]:
        """For each seed, the predicted weights' mean distance from the true ones, over the stale ones'."""
        true, predicted = torch.stack(self._true), torch.stack(self._predicted)
        errors = [
            (true[staleness:] - x).norm(dim=2).mean(0) for x in (predicted[staleness:], true[:-staleness])
        ]
        return (errors[0] / errors[1]).tolist()

    def _update(self, grads: Any, state: Any, params: Any, *, backend: Any = None) -> tuple[Any, Any]:
        if "embedding" in params.layout.outline.paths:
            self._true.append(self._flat(ps.unshard(params, self._backend)))
        return grads, state

    def _flat(self, params: Any) -> Tensor:
        return torch.cat([params[name].detach().view(SEEDS, -1) for name in self._stage.names], dim=1)


def staleness(options: Options) -> Table:
    """Validation loss of each weight policy at 4 and 8 stages, beside synchronous training."""
    updates = options.steps or UPDATES
    rows: list[Row] = []
    curves: dict[str, dict[str, list[float]]] = {}
    for optimizer, policies in RUNS.items():
        means: dict[tuple[str, int], float] = {}
        for policy in policies:
            row: Row = {"optimizer": optimizer, "weights": policy}
            # One stage is never stale.
            depths = (1,) if policy == "synchronous" else DEPTHS
            runs = [
                ps.launch(train, optimizer, policy, d, updates, ranks=1, engine="simulated")[0]
                for d in depths
            ]
            runs *= len(DEPTHS) // len(runs)
            for depth, run in zip(DEPTHS, runs, strict=True):
                row[f"loss, {depth} stages"] = spread(run.validation)
                means[policy, depth] = fmean(run.validation)
                curves.setdefault(f"{optimizer}; {depth} stages", {})[policy] = run.curve
            if policy not in ("synchronous", "naive"):
                gaps = [
                    (means["naive", d] - means[policy, d], means["naive", d] - means["synchronous", d])
                    for d in DEPTHS
                ]
                row["gap closed"] = [f"{closed / gap:.0%}" for closed, gap in gaps]
            if policy == "predict":
                row["error over stale weights'"] = [fmean(run.error_ratios) for run in runs]
            rows.append(row)
    size = sum(weight[0].numel() for weight in initial_weights(Characters().letters).values())
    caption = (
        f"Validation loss of a character model of {size:,} parameters ({BLOCKS} residual blocks of width "
        f"{WIDTH}) after {updates:,} updates of {ROWS} rows, one microbatch an update; mean ± deviation of "
        f"{SEEDS} seeds. Pairs are for 4 / 8 stages. The gap lies between `naive` and synchronous training. "
        "The error is that of stage 0's predicted weights."
    )
    return Table(caption, rows, {"curves": curves, "updates": updates})


def plot_curves(table: Table, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 6), layout="constrained")
    colors = {policy: f"C{n}" for n, policy in enumerate(dict.fromkeys(row["weights"] for row in table.rows))}
    titles = [f"{optimizer}; {depth} stages" for optimizer in (ADAM, SGD) for depth in DEPTHS]
    for title, axes in zip(titles, figure.subplots(2, 2, sharex=True, sharey="row").flat, strict=True):
        for policy, curve in table.data["curves"][title].items():
            updates = [(n + 0.5) * table.data["updates"] / len(curve) for n in range(len(curve))]
            axes.plot(updates[1:], curve[1:], label=policy, color=colors[policy], linewidth=1.2)
        axes.set_title(title, fontsize=10)
        axes.legend(fontsize=8, frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("updates", fontsize=10)
    figure.supylabel("training loss, mean of the seeds", fontsize=10)
    figure.savefig(path, dpi=110)


BENCHMARKS = [Benchmark("staleness", staleness, plot_curves)]
