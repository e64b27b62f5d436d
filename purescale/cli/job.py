"""The flags of `purescale train`, and the job that they describe."""

import os
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from purescale.cli.flags import count, index, location, path, positive
from purescale.schedules import KINDS, Schedule, schedule_microbatches

WEIGHTS = ("naive", "stash", "spectrain", "xpipe", "predict")
DTYPES, REMATS = ("float32", "bfloat16"), ("none", "selective", "full")
BYTES = 256
ADAM_RATE, SGD_RATE = 0.003, 0.03
SPARE_MICROBATCHES = 256  # So many are allowed however few the rows, since a schedule may need empty ones.


def _flag(group: str, help: str, **options: Any) -> Any:
    """A field with argparse's options for its flag."""
    help += " (default %(default)s)" if "default" in options else ""
    return field(metadata={"group": group, "options": options | {"help": help}})


_run, _model, _speed, _layout, _saving = (
    partial(_flag, name) for name in ("run", "model", "speed and memory", "layout", "checkpoints")
)


@dataclass(frozen=True, kw_only=True)
class Job:
    """The flags, with every default settled. Without a pipeline, `pipe_devices` is 1."""

    data: Path | None = _run("text to learn (default: Python's help topics)", type=path, metavar="FILE")
    steps: int = _run("updates in all, those of a resumed run included", type=count, default=60)
    seed: int = _run("fixes the weights and batches, in any layout", type=index, default=0)
    lr: float = _run(f"the learning rate (default {ADAM_RATE})", type=positive)
    json: bool = _run("print only losses, norms and speed, as JSON", action="store_true")
    profile: Path | None = _run(
        "write rank 0's trace of a few steps, for Perfetto", type=path, metavar="FILE"
    )

    width: int = _model("the size of each token's activations", type=count, default=128)
    layers: int = _model("transformer blocks", type=count, default=6)
    experts: int | None = _model("experts in each block, spread over the ranks", type=count)
    batch: int = _model("rows in a step, over all ranks", type=count, default=32)
    length: int = _model("bytes in a row", type=count, default=32)

    compile: bool = _speed("compile the blocks; on CPUs that needs a C++ compiler", action="store_true")
    dtype: str = _speed("the type to compute in; weights stay float32", choices=DTYPES, default="float32")
    remat: str = _speed("what the blocks recompute in backward", choices=REMATS, default="none")

    ranks: int = _layout("processes (default: one for each GPU, or else 2)", type=count)
    zero: int = _layout("the ZeRO level", type=int, choices=range(4), default=2)
    microbatches: int = _layout("parts of a rank's rows (default 1, or 2 a pipeline device)", type=count)
    pipeline: str | None = _layout("a schedule: %(choices)s", choices=KINDS, metavar="KIND")
    pipe_devices: int = _layout("devices in a pipeline (default: as many as fit)", type=count)
    tensor: int = _layout("ranks that split each matrix", type=count, default=1)
    context: int = _layout("ranks that split each row's positions", type=count, default=1)
    weights: str | None = _layout("for ampnet: %(choices)s (the default)", choices=WEIGHTS, metavar="POLICY")
    offload: bool = _layout("keep parameters and state in host memory", action="store_true")
    device: str | None = _layout("cpu, cuda, or one GPU to share, such as cuda:0")
    timeout: float = _layout("to wait for a rank", type=positive, default=600, metavar="SECONDS")

    checkpoint: Path | str | None = _saving("resume from here, and save to it", type=location, metavar="DIR")
    save_every: int | None = _saving("steps between saves, besides the last", type=count, metavar="N")
    keep: int | None = _saving("how many checkpoints stay (default: all)", type=count, metavar="N")

    @property
    def axes(self) -> dict[str, int]:
        """The mesh. The ranks that the other axes leave take different rows."""
        rows = self.ranks // (self.pipe_devices * self.context * self.tensor)
        splits = {axis: size for axis in ("context", "tensor") if (size := getattr(self, axis)) > 1}
        return {"pipe": self.pipe_devices, "expert" if self.experts else "data": rows, **splits}

    def schedule(self, updates: int | None = None) -> Schedule:
        """The pipeline's schedule. Without `updates`, 1F1B stands for ampnet, which has the same stages."""
        kind = "1f1b" if self.pipeline == "ampnet" and not updates else str(self.pipeline)
        return schedule_microbatches(
            kind, devices=self.pipe_devices, microbatches=self.microbatches, updates=updates
        )


def add_flags(parser: ArgumentParser) -> None:
    for title, members in groupby(fields(Job), lambda member: member.metadata["group"]):
        group = parser.add_argument_group(title)
        for member in members:
            group.add_argument(f"--{member.name.replace('_', '-')}", **member.metadata["options"])


def job_of(flags: Namespace) -> Job:
    """Fill in the defaults that depend on other flags, and refuse flags that do not fit together."""
    pipeline, is_asynchronous, started = flags.pipeline, flags.pipeline == "ampnet", started_ranks()
    _require(pipeline or not flags.pipe_devices, "--pipe-devices needs --pipeline KIND, such as 1f1b.")
    _require(is_asynchronous or not flags.weights, "--weights needs --pipeline ampnet.")
    _require(flags.checkpoint or not flags.save_every, "--save-every needs --checkpoint DIR.")
    _require(flags.checkpoint or not flags.keep, "--keep needs --checkpoint DIR.")
    asked, most = flags.microbatches or 1, max(flags.batch, SPARE_MICROBATCHES)
    _require(asked <= most, f"--microbatches {asked} exceeds --batch {flags.batch}: give at most {most}.")
    sharers = flags.tensor * flags.context
    _require(sharers == 1 or not flags.experts, "--experts does not combine with --tensor or --context.")
    usual = sharers * (flags.pipe_devices or (2 if pipeline or sharers == 1 else 1))
    ranks = flags.ranks = flags.ranks or started or _count_gpus(flags.device) or usual
    _require(started in (0, ranks), f"--ranks {ranks} does not fit the {started} that torchrun started.")
    flags.pipe_devices = flags.pipe_devices or (max(ranks // sharers, 1) if pipeline else 1)
    flags.lr = flags.lr or (SGD_RATE if flags.weights == "spectrain" else ADAM_RATE)
    flags.microbatches = flags.microbatches or (2 * flags.pipe_devices if pipeline else 1)
    flags.weights = flags.weights or ("predict" if is_asynchronous else None)
    job = Job(**vars(flags))

    pipelines, spare = divmod(ranks, job.pipe_devices * sharers)
    factors = [name for name in ("pipe_devices", "context", "tensor") if getattr(job, name) > 1]
    _require(not spare, f"--ranks {ranks} must be a multiple of {as_flags(vars(job), factors, ' times ')}.")
    if job.experts and job.experts % pipelines:
        raise ValueError(
            f"--experts {job.experts} must be a multiple of the {pipelines} ranks that hold them."
        )
    if pipeline and (stages := job.schedule().stages) > job.layers + 2:
        raise ValueError(
            f"--pipeline {pipeline} on {job.pipe_devices} devices has {stages} stages: "
            f"give --layers {stages - 2} or more, or fewer --pipe-devices."
        )
    if is_asynchronous and job.zero == 3 and pipelines * job.context > 1:
        raise ValueError("--pipeline ampnet with --zero 3 would stall its replicas: give --zero 2.")
    return job


def started_ranks() -> int:
    """The number of ranks, if torchrun or its like started this process as one of them, and else 0."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else 0


def as_flags(settings: dict[str, Any], names: list[str], joint: str = " and ") -> str:
    """Some of a job's settings, as the user would write them."""
    words = []
    for name in names:
        flag, value = f"--{name.replace('_', '-')}", settings[name]
        if name == "optimizer":
            words.append(f"{value} (only --weights spectrain uses SGD)")
        elif value is None or isinstance(value, bool):
            words.append(flag if value else f"no {flag}")
        else:
            words.append(f"{flag} {value}")
    return joint.join(words)


def _count_gpus(device: str | None) -> int:
    import torch

    return torch.cuda.device_count() if device in (None, "cuda") else 0


def _require(fits: object, message: str) -> None:
    if not fits:
        raise ValueError(message)
