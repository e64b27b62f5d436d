"""`purescale plan` beside published runs on GPUs, and `ps.plan` beside runs on the ranks at hand."""

import csv
import json
import tempfile
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import purescale as ps
from benchmarks import workloads
from benchmarks.harness import Benchmark, Options, Row, Step, Table, take_turns
from benchmarks.workloads import Workload, mean_loss, tokens_of
from purescale.cli import plan as command
from purescale.hardware import EFFICIENCIES, Efficiency, find_gpu

Run = dict[str, str]
Constants = dict[str, Efficiency]
RUNS: list[Run] = list(
    csv.DictReader((Path(__file__).parent / "published/runs.csv").read_text().splitlines())
)
_JOB = ("source", "layers", "width", "vocab", "length", "gpu", "gpus", "global_batch_rows", "compiled")
_LAYOUT = ("pipe", "data", "context", "tensor", "zero", "microbatch_rows", "remat")
# Where the fit starts, and what it keeps to where the runs say nothing.
_GUESS = Efficiency(0.75, 0.5, 0.8, 0.7, 0.8, 5e-6, 5e-6)
_SHARES = 5  # The first of those, which stay below 1.
_PULL_OF_GUESS, _PULL_OF_OTHER_KINDS = 0.03, 0.1


def config_of(run: Run) -> dict[str, Any]:
    """Llama's for the gated models. GPT-2's for the others, which have its learned positions."""
    names = ("layers", "width", "heads", "kv_heads", "ffn", "vocab", "length")
    layers, width, heads, kv_heads, ffn, vocabulary, length = (int(run[name]) for name in names)
    shared = {"vocab_size": vocabulary, "tie_word_embeddings": run["tied"] == "1"}
    if run["gated"] == "0":
        sizes = {"n_layer": layers, "n_embd": width, "n_head": heads, "n_inner": ffn, "n_positions": length}
        return {"model_type": "gpt2", "bos_token_id": 0, "eos_token_id": 0, **shared, **sizes}
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": ffn}
    sizes |= {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": length,
    }
    return {"model_type": "llama", **shared, **sizes}


def arguments_of(run: Run) -> list[str]:
    """The command's flags for a run. Nothing else is known of it: not its source, kernels or precision."""
    flags = {
        name: run[name.replace("-", "_")]
        for name in ("gpus", "gpu", "gpus-per-node", "length", "zero", "remat")
    }
    flags |= {
        "batch": run["global_batch_rows"],
        "mesh": ",".join(f"{axis}={run[axis]}" for axis in _LAYOUT[:4] if axis == "data" or run[axis] != "1"),
        "microbatches": str(int(run["global_batch_rows"]) // int(run["data"]) // int(run["microbatch_rows"])),
        "schedule": "1f1b" if run["stages_per_device"] == "1" else "interleaved_1f1b",
    }
    return [f"--{name}={value}" for name, value in flags.items()]


@cache
def _model(config: str, length: int) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(config)
        return command.model_of(folder, length)


def predict(runs: Iterable[Run], constants: Constants = EFFICIENCIES) -> list[Any]:
    """What the command does, but that a model is traced once for all its runs."""
    command.add_flags(parser := ArgumentParser())
    with patch.dict(EFFICIENCIES, constants):
        jobs = ((parser.parse_args(["-", *arguments_of(run)]), json.dumps(config_of(run))) for run in runs)
        return [command.search_of(flags, _model(config, flags.length)).run()[0] for flags, config in jobs]


def fit(runs: list[Run]) -> Constants:
    """Gauss-Newton on the absolute errors of log times. A source counts as the root of its number of runs."""

    def constants(table: Any) -> Constants:
        values = np.where(np.arange(len(_GUESS)) < _SHARES, 1 / (1 + np.exp(-table)), np.exp(table))
        return {kind: Efficiency(*row) for kind, row in zip(EFFICIENCIES, values.tolist(), strict=True)}

    def errors(table: Any) -> Any:
        return np.log([x.step_seconds for x in predict(runs, constants(table))]) - measured

    measured, sources = np.log([float(run["step_seconds"]) for run in runs]), [run["source"] for run in runs]
    weights = np.array([sources.count(source) ** -0.5 for source in sources])
    kinds = np.array([[find_gpu(run["gpu"]).kind == kind for kind in EFFICIENCIES] for run in runs])
    guess = np.log([x / (1 - x) if n < _SHARES else x for n, x in enumerate(_GUESS)])
    table, mean = (
        np.tile(guess, (len(EFFICIENCIES), 1)),
        np.full([len(EFFICIENCIES)] * 2, 1 / len(EFFICIENCIES)),
    )
    pulls = _PULL_OF_GUESS * mean + _PULL_OF_OTHER_KINDS * (np.eye(len(mean)) - mean)
    pulls = np.kron(pulls, np.eye(len(guess)))
    for _ in range(4):
        error = errors(table)
        slopes = np.stack([errors(table + step) - error for step in 0.1 * np.eye(len(guess))], axis=1) / 0.1
        slopes, change = (kinds[:, :, None] * slopes[:, None]).reshape(len(runs), -1), np.zeros(table.size)
        for _ in range(20):
            scaled = slopes.T * weights / np.maximum(abs(error + slopes @ change), 0.03)
            change = -np.linalg.solve(
                scaled @ slopes + pulls, scaled @ error + pulls @ (table - guess).ravel()
            )
        table = table + change.reshape(table.shape)
    return {kind: Efficiency(*(float(f"{x:.2g}") for x in row)) for kind, row in constants(table).items()}


def mean_error(runs: list[Run], values: Iterable[float], column: str) -> float | None:
    """In percent, over the runs that measured it."""
    errors = [abs(x / float(run[column]) - 1) for run, x in zip(runs, values, strict=True) if run[column]]
    return round(100 * fmean(errors), 1) if errors else None


def worst_choice(runs: list[Run], plans: list[Any]) -> tuple[int, float]:
    """How many jobs were run in several layouts, and by how many percent a first choice lost at worst."""
    jobs = defaultdict(list)
    for run, each in zip(runs, plans, strict=True):
        layout = tuple(run[name] for name in _LAYOUT)
        jobs[tuple(run[name] for name in _JOB)].append(
            (each.step_seconds, -float(run["step_seconds"]), layout)
        )
    tried = [job for job in jobs.values() if len({layout for *_, layout in job}) > 1]
    losses = [min(job)[1] / max(seconds for _, seconds, _ in job) - 1 for job in tried]
    return len(tried), round(100 * max(losses, default=0), 1)


def _at_constant_utilisation(runs: list[Run], plans: list[Any]) -> list[float]:
    """The model's FLOPs at the median utilisation of each source on each GPU."""
    at_peak, shares = [each.utilisation * each.step_seconds for each in plans], defaultdict(list)
    for run, seconds in zip(runs, at_peak, strict=True):
        shares[run["source"], run["gpu"]].append(seconds / float(run["step_seconds"]))
    return [x / median(shares[run["source"], run["gpu"]]) for run, x in zip(runs, at_peak, strict=True)]


def published_runs(options: Options) -> Table:
    """The errors of `purescale plan` on published runs, and the constants of a new fit."""
    sources = {run["source"]: [x for x in RUNS if x["source"] == run["source"]] for run in RUNS}
    unseen = {name: predict(own, fit([x for x in RUNS if x not in own])) for name, own in sources.items()}
    unseen["all"] = [each for plans in unseen.values() for each in plans]
    rows: list[Row] = []
    for name, runs in (sources | {"all": [run for own in sources.values() for run in own]}).items():
        plans = predict(runs)
        jobs, loss = worst_choice(runs, plans)
        errors = {
            "time": mean_error(runs, (x.step_seconds for x in plans), "step_seconds"),
            "left out": mean_error(runs, (x.step_seconds for x in unseen[name]), "step_seconds"),
            "constant MFU": mean_error(runs, _at_constant_utilisation(runs, plans), "step_seconds"),
            "memory": mean_error(runs, (x.peak_bytes / 2**30 for x in plans), "peak_gib"),
        }
        row = {title: None if x is None else f"{x}%" for title, x in errors.items()}
        choice = f"{loss}% in {jobs} job{'s' * (jobs > 1)}" if jobs else None
        rows.append({"source": name, "runs": len(runs), **row, "worst choice": choice})
    caption = (
        "Mean errors. *Left out* refits without that source. *Constant MFU* is fitted to each source and "
        "GPU. *Worst choice* is the time lost to the best measured layout."
    )
    return Table(caption, rows, {"fitted": {kind: x._asdict() for kind, x in fit(RUNS).items()}})


def step_of(plan: Any, workload: Workload, backend: ps.Backend) -> Step:
    """Run the lines that the plan prints."""
    names = {
        "ps": ps,
        "torch": torch,
        "backend": backend,
        "model": workload.build(),
        "init": None,
        "loss_fn": mean_loss,
    }
    names |= {"example": workload.batch(1, 0), "inputs": tokens_of}
    exec(plan.code, names)
    params, grad_fn, mesh, opt = names["params"], names["grad_fn"], names["mesh"], ps.optim.adamw(1e-3)
    state, ranks = opt.init(params), mesh.rows
    batch = {
        name: x.chunk(ranks.size)[ranks.rank]
        for name, x in workload.batch(workload.rows * mesh.size, 0).items()
    }

    def step(_: int) -> Any:
        nonlocal params, state
        loss, grads = grad_fn(params, batch)
        params, state = ps.step(opt, params, state, grads, mesh, donate=True)
        return loss

    return step


def _race(backend: ps.Backend, workload: Workload, steps: int) -> list[Row]:
    job = workload.build(), workload.batch(1, 0), ps.Cluster.measure(backend)
    plans = ps.plan(*job, rows=workload.rows * backend.size, loss_fn=mean_loss, inputs=tokens_of)
    firsts = {
        each.remat: each for each in reversed(plans)
    }  # Recomputing only adds work, so one of each will do.
    plans = [each for each in plans if each.remat == "none" or each is firsts[each.remat]]
    named = {_name(each): each for each in plans}
    traces = take_turns(
        backend, {name: step_of(each, workload, backend) for name, each in named.items()}, 1 + steps
    )
    seconds = {name: median(trace.seconds[1:]) for name, trace in traces.items()}
    return [
        {
            "layout": name,
            "predicted, ms": 1000 * each.step_seconds,
            "measured, ms": 1000 * seconds[name],
            "over the fastest": seconds[name] / min(seconds.values()),
        }
        for name, each in named.items()
    ]


def _name(plan: Any) -> str:
    schedule = f", {plan.schedule} x{plan.stages_per_device}" if plan.schedule else ""
    mesh = " ".join(f"{axis}={size}" for axis, size in plan.mesh.items())
    return f"{mesh}, level {plan.zero}, microbatches={plan.microbatches}{schedule}, remat {plan.remat}"


def first_choice(options: Options) -> Table:
    """The layouts that `ps.plan` offers on a measured cluster, in its order, each run."""
    workload, ranks = (
        workloads.language(options.width or 256, layers=4, rows=2, length=128),
        options.ranks or 2,
    )
    rows = ps.launch(_race, workload, options.steps or 9, ranks=ranks)[0]
    loss = rows[0]["over the fastest"] - 1
    caption = f"{workload.description}, 4 blocks, on {ranks} ranks. "
    caption += f"The first choice takes {loss:.1%} longer than the fastest."
    return Table(caption, rows)


BENCHMARKS = [Benchmark("published-runs", published_runs), Benchmark("first-choice", first_choice)]
