"""What each weight policy costs in time and memory, beside a synchronous pipeline."""

import math
import time
from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import fmean

import purescale as ps
from benchmarks import workloads
from benchmarks.harness import Benchmark, Options, Row, Step, Table, peak_bytes, spread, take_turns
from benchmarks.harness.comparison import choose
from benchmarks.harness.peak import run_alone
from benchmarks.pipelines import placed, unfilled
from benchmarks.workloads import Workload, mean_loss, tokens_of
from purescale.comm import Backend
from purescale.models import read_text

ROWS, LENGTH, MICROBATCHES, UPDATES_A_CALL = 16, 32, 2, 16
SMOOTHING = 8  # Updates.
OPTIMIZERS = {"AdamW": ps.optim.adamw(3e-4), "momentum SGD": ps.optim.sgd(0.003, momentum=0.9)}
CONTENDERS = [
    *(("AdamW", policy) for policy in ("1f1b", "naive", "stash", "xpipe", "predict")),
    *(("momentum SGD", policy) for policy in ("1f1b", "spectrain")),
]
# FairScale's three runs: each optimizer, with its policy.
FAIRSCALE = {
    "SGD": (ps.optim.sgd(0.01), "naive"),
    "momentum SGD": (ps.optim.sgd(0.01, momentum=0.9), "spectrain"),
    "Adam": (ps.optim.adam(0.01), "xpipe"),
}
# Each update's loss, and the seconds of training until it was known.
Log = list[tuple[float, float]]


def setup(options: Options, optimizer: str, policy: str, updates: int, log: Log, backend: Backend) -> Step:
    text = read_text(options.data, length=LENGTH)
    workload = workloads.language(options.width or 256, rows=ROWS)
    workload = replace(workload, batch=lambda rows, step: text.batch(rows, seed=0, step=step))
    example = workload.batch(ROWS // MICROBATCHES, 0)
    stages = ps.split(unfilled(workload), stages=2, example=example, inputs=tokens_of, loss_fn=mean_loss)
    return training(workload, stages, MICROBATCHES, OPTIMIZERS[optimizer], policy, updates, log, backend)


def training(
    workload: Workload,
    stages: list[ps.Stage],
    microbatches: int,
    opt: ps.optim.Optimizer,
    policy: str,
    updates: int,
    log: Log,
    backend: Backend,
) -> Step:
    """A step is `updates` updates: for an asynchronous pipeline one call, with its fill and drain."""
    kind, more = ("1f1b", {}) if policy == "1f1b" else ("ampnet", {"updates": updates})
    schedule = ps.schedule_microbatches(kind, devices=2, microbatches=microbatches, **more)
    pipe, params = placed(workload, stages, schedule, backend)
    state = opt.init(params)

    def step(number: int) -> float:
        nonlocal params, state
        origin = time.perf_counter() - (log[-1][1] if log else 0)

        def report(_: int, loss: float) -> None:
            log.append((float(loss), time.perf_counter() - origin))

        batches = (workload.batch(workload.rows, number * updates + n) for n in range(updates))
        if policy != "1f1b":
            params, state, _ = pipe.train_async(
                opt, params, state, batches, weights=policy, report=report, donate=True
            )
            return log[-1][0]
        for update, batch in enumerate(batches):
            loss, grads = pipe.value_and_grad(params, batch)
            params, state = ps.step(opt, params, state, grads, backend, donate=True)
            del grads
            report(update, loss)
        return log[-1][0]

    return step


def race(backend: Backend, options: Options, calls: int) -> dict[tuple[str, str], tuple[list[float], Log]]:
    logs: dict[tuple[str, str], Log] = {contender: [] for contender in CONTENDERS}
    steps = {repr(key): setup(options, *key, UPDATES_A_CALL, log, backend) for key, log in logs.items()}
    traces = take_turns(backend, steps, calls)
    return {key: (traces[repr(key)].seconds[1:], log) for key, log in logs.items()}


def smoothed(log: Log) -> Log:
    windows = (log[stop - SMOOTHING : stop] for stop in range(SMOOTHING, len(log) + 1))
    return [(fmean(loss for loss, _ in window), window[-1][1]) for window in windows]


def alone(backend: Backend, workload: Workload, optimizer: str, policy: str, updates: int) -> tuple[Log, int]:
    """One call, and this rank's peak. FairScale gives each device as many layers."""
    stages, log = ps.split(unfilled(workload), at=r"blocks\.5", inputs=tokens_of), Log()
    start = partial(training, workload, stages, 1, FAIRSCALE[optimizer][0], policy, updates, log)
    return log, run_alone(backend, start, 1, ())[1]


def full_size(options: Options) -> Table:
    """Each contender runs in processes of its own, as two would not fit side by side."""
    workload, timed = workloads.language(options.width or 2048, data=options.data), options.steps or 3
    runs = {f"{policy}, {name}": name for name, (_, policy) in FAIRSCALE.items()}
    rows: list[Row] = []
    for optimizer in choose(runs, options.only, "").values():
        seconds = {}
        for policy in ("1f1b", FAIRSCALE[optimizer][1]):
            ranks = ps.launch(alone, workload, optimizer, policy, timed + 2, ranks=2)
            losses, times = zip(*ranks[0][0], strict=True)
            if not all(map(math.isfinite, losses)):
                raise ValueError(f"No time counts: the losses of {policy} under {optimizer} are {losses}.")
            # The first update fills the pipeline, and the last one drains it.
            seconds[policy] = [end - start for start, end in pairwise(times[:-1])]
            row: Row = {"contender": f"purescale {policy}, {optimizer}"}
            row["update, ms"] = fmean(seconds[policy]) * 1000
            row["words a second"] = spread([workload.rows * LENGTH / s for s in seconds[policy]])
            row["speed ratio"] = spread(
                [a / b for a, b in zip(seconds["1f1b"], seconds[policy], strict=True)]
            )
            rows.append(row | {"peak MiB": [round(peak / 2**20) for _, peak in ranks], "loss": losses[-1]})
    caption = (
        f"FairScale's configuration at width {options.width or 2048}, on 2 devices: one microbatch of 8 rows "
        f"an update, at a rate of 0.01. Rows have {LENGTH} tokens, where FairScale's have 1,024. Of "
        f"{timed + 2} updates, all but the first and last are timed. Ratios are to synchronous 1F1B with the "
        "same optimizer, in which one microbatch keeps only one device busy."
    )
    return Table(caption, rows)


def asynchronous(options: Options) -> Table:
    """Each policy's speed, memory and time to a fixed loss, on 2 devices."""
    if options.full:
        return full_size(options)
    calls = 1 + (options.steps or 3)
    results = ps.launch(race, options, calls, ranks=2)[0]
    rows: list[Row] = []
    for (optimizer, policy), (seconds, log) in results.items():
        synchronous_seconds, synchronous_log = results[optimizer, "1f1b"]
        goal = smoothed(synchronous_log[: len(log) * 3 // 4])[-1][0]
        row: Row = {"contender": f"purescale {policy}, {optimizer}"}
        row["words a second"] = spread([UPDATES_A_CALL * ROWS * LENGTH / s for s in seconds])
        row["speed ratio"] = spread([a / b for a, b in zip(synchronous_seconds, seconds, strict=True)])
        if options.memory:
            peaks = peak_bytes(partial(setup, options, optimizer, policy, 6, []), ranks=2, steps=1)
            row["peak MiB"] = [round(peak / 2**20) for peak in peaks]
        row["goal"] = goal
        row["seconds to goal"] = next((at for loss, at in smoothed(log) if loss <= goal), "not reached")
        rows.append(row)
    caption = (
        f"The reference model at width {options.width or 256} on bytes of text, on 2 devices: {calls} calls "
        f"of {UPDATES_A_CALL} updates, each of {ROWS} x {LENGTH} tokens in {MICROBATCHES} microbatches. "
        "Ratios are to synchronous 1F1B with the same optimizer. The goal is its mean training loss over "
        f"{SMOOTHING} updates, three quarters of the way through."
    )
    return Table(caption, rows)


BENCHMARKS = [Benchmark("asynchronous", asynchronous, has_full_size=True)]
