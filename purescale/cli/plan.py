"""`purescale plan`: predict the layouts of a transformers model on a cluster, and show the best."""

import gc
import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from functools import partial
from typing import TYPE_CHECKING, Any

from purescale.cli.flags import count, positive
from purescale.cli.job import REMATS
from purescale.collector import collector_paused
from purescale.files import local_path

if TYPE_CHECKING:
    from purescale.planning import Plan
    from purescale.planning.plan import Search
    from purescale.planning.tracing import TracedModel

_SHOWN, _HEIGHT = 5, 10
_CHOICES = ("mesh", "zero", "microbatches", "schedule", "remat")


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a config.json, its folder, or a model's name")
    parser.add_argument("--json", action="store_true", help="print only a list of plans, fastest first")

    flag: Any = partial(parser.add_argument_group("job").add_argument, required=True)
    flag("--gpus", type=count, metavar="N")
    flag("--gpu", metavar="NAME", help="such as a100, a100-40gb, h100, h200 or b200")
    flag("--batch", type=count, metavar="ROWS", help="over all GPUs")
    flag("--length", type=count, metavar="TOKENS", help="of a row")

    flag = parser.add_argument_group("cluster", "By default, the GPU's usual figures.").add_argument
    flag("--gpus-per-node", type=count, default=8, metavar="N")
    flag("--memory-gib", type=positive, metavar="GIB", help="a GPU's")
    flag("--network-gbps", type=positive, metavar="GBPS", help="a node's, in gigabits a second")

    flag = parser.add_argument_group("choices", "Those not given are searched.").add_argument
    flag("--mesh", type=_mesh, help="as in pipe=4,data=2,tensor=8; the last axis has neighbouring GPUs")
    flag("--zero", type=int, choices=range(4))
    flag("--microbatches", type=count, metavar="N", help="for each rank that has rows of its own")
    flag("--schedule", metavar="KIND", help="a pipeline's, such as 1f1b")
    flag("--remat", choices=REMATS)


def _mesh(text: str) -> dict[str, int]:
    pairs = [part.partition("=") for part in text.split(",")]
    if not all(size for *_, size in pairs) or len({axis.strip() for axis, *_ in pairs}) < len(pairs):
        raise ArgumentTypeError(f"give each axis once, with its size, as in pipe=4,data=2, not {text!r}")
    return {axis.strip(): count(size) for axis, _, size in pairs}


def plan(flags: Namespace) -> None:
    """Predict the time and memory of a model's layouts on a cluster, and print the code of the fastest."""
    from rich.console import Console
    from rich.progress import track

    errors = Console(stderr=True, quiet=flags.json)
    with errors.status("Reading the model"), collector_paused():  # Imports leave little garbage.
        search = search_of(flags, model_of(flags.config, flags.length))
        gc.freeze()
    is_hidden = flags.json or not errors.is_terminal
    progress = partial(track, description="Meshes", console=errors, transient=True, disable=is_hidden)
    plans = search.run(progress)
    if flags.json:
        names = (*_CHOICES, "step_seconds", "peak_bytes", "fits")
        print(json.dumps([{name: getattr(each, name) for name in names} for each in plans]))
        return
    cluster = f"{flags.gpus:,} x {flags.gpu} of {search.cluster.memory_bytes / 2**30:g} GiB"
    print(f"Predictions for {flags.batch:,} rows of {flags.length:,} tokens on {cluster}\n")
    _print_table(plans[:_SHOWN])
    if len(plans) > 1:
        print(_chart(plans), end="\n\n")
    source = f"transformers.AutoConfig.from_pretrained({flags.config!r}, use_cache=False)"
    print("To run plan 1, given a backend, a short example, and loss_fn(output, batch) -> ps.Mean:\n")
    print(f"config = {source}")
    print("model, init = ps.meta_pretrained(config, transformers.AutoModelForCausalLM, dtype=torch.float32)")
    print(plans[0].code)


def model_of(source: str, length: int) -> "TracedModel":
    import torch

    from purescale.hub import meta_pretrained
    from purescale.hub.private import transformers
    from purescale.planning.tracing import TracedModel

    hf, path = transformers(), local_path(source)
    if not path.exists() and (path.suffix == ".json" or len(path.parts) > 2 or path.is_absolute()):
        raise FileNotFoundError(f"{source} is not a file, a folder or a name on the hub")
    try:
        config = hf.AutoConfig.from_pretrained(path if path.exists() else source, trust_remote_code=False)
        config.get_text_config().use_cache = False
        model, _ = meta_pretrained(config, hf.AutoModelForCausalLM, dtype=torch.float32)
    except Exception as error:  # transformers has many kinds, and lists every model that it knows.
        cause = " ".join(str(error).split())[:200]
        raise ValueError(f"{source} is not the config of a causal language model: {cause}") from None
    has_experts = any(name.endswith(".experts") for name, _ in model.named_modules())
    tokens = torch.ones(1, length, dtype=torch.long)
    traced = TracedModel(model, tokens, "cuda", experts=r".*\.experts" if has_experts else None)
    try:
        _ = traced.plain
    except (RuntimeError, IndexError) as error:
        raise ValueError(f"the model does not run on rows of {length:,} tokens: {error}") from None
    return traced


def search_of(flags: Namespace, traced: "TracedModel") -> "Search":
    from purescale.planning import Cluster
    from purescale.planning.plan import Search

    figures = {"memory_gib": flags.memory_gib, "network_gbps": flags.network_gbps}
    cluster = Cluster.of(flags.gpu, devices=flags.gpus, devices_per_node=flags.gpus_per_node, **figures)
    return Search(traced, cluster, flags.batch, *(getattr(flags, name) for name in _CHOICES))


def _print_table(plans: list["Plan"]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    choices = "mesh", "zero", "micro-\nbatches", Column("schedule", no_wrap=True), "remat"
    titles: Any = "", *choices, "step, s", "GiB", "MFU"
    table = Table(*titles, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, each in enumerate(plans, 1):
        mesh = " ".join(f"{axis}={size}" for axis, size in each.mesh.items())
        schedule = (each.schedule or "") + f"\nx{each.stages_per_device}" * (each.stages_per_device > 1)
        memory = f"{each.peak_bytes / 2**30:.1f}" + ", too much" * (not each.fits)
        cells = number, mesh, each.zero, each.microbatches, schedule, each.remat, f"{each.step_seconds:.3g}"
        table.add_row(*map(str, cells), memory, f"{each.utilisation:.0%}")
    Console().print(table, end="\n\n")
    for number, each in enumerate(plans, 1):
        shares = {name: seconds / each.step_seconds for name, seconds in each.seconds.items()}
        print(f"{number}:", ", ".join(f"{name} {x:.0%}" for name, x in shares.items() if x >= 0.005))
    print()


def _chart(plans: list["Plan"], width: int = 60) -> str:
    """Memory against time, for the plans that take at most twice as long as the first."""
    plans = [each for each in plans if each.step_seconds <= 2 * plans[0].step_seconds]
    first, last, most = plans[0].step_seconds, plans[-1].step_seconds, max(each.peak_bytes for each in plans)
    cells = [[" "] * (width + 1) for _ in range(_HEIGHT + 1)]
    for number, each in reversed(list(enumerate(plans, 1))):
        column = round(width * (each.step_seconds - first) / (last - first or 1))
        cells[round(_HEIGHT * each.peak_bytes / most)][column] = str(number) if number <= _SHOWN else "."
    lines = [f"{most * n / _HEIGHT / 2**30:6.1f} |{''.join(row)}".rstrip() for n, row in enumerate(cells)]
    axis = f"{first:<12.3g}{'seconds a step':^{width - 23}}{last:>12.3g}"
    return "\n".join(["   GiB", *lines[:0:-1], f"{'+':>8}{'-' * (width + 1)}", f"{'':8}{axis}"])
