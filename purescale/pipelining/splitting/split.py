"""`split`: from a module to stages."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from purescale.comm import Backend
from purescale.modules import functional
from purescale.modules.apply import Apply, cloner_of
from purescale.modules.cloner import Clone, Cloner
from purescale.modules.snapshot import Snapshot
from purescale.pipelining.splitting.balancing import balanced_cuts, natural_places
from purescale.pipelining.splitting.example import Example
from purescale.pipelining.splitting.module_stage import stage_of, tensors_under
from purescale.pipelining.splitting.tracing import split_by_tracing
from purescale.pipelining.stage import Stage
from purescale.schedules.data import positive_count
from purescale.trees.dry import IS_STAND_IN
from purescale.trees.outline import PyTree, ancestors
from purescale.trees.selectors import Selector, select_parts

_NEEDS_EXAMPLE = "split must run the module: pass example=<a small microbatch>"


def split(
    module: nn.Module | Apply,
    *,
    at: "Selector | None" = None,
    stages: int | None = None,
    example: PyTree = None,
    inputs: Callable[[PyTree], Any] | None = None,
    loss_fn: Callable[[Any, PyTree], Any] | None = None,
    backend: Backend | None = None,
) -> list[Stage]:
    """Cut an unedited module into stages. The first takes a microbatch, and the last gives its output.

    The stages take the parameters of `functional(module)`. No weight is read, so they may be on the meta
    device.

    Args:
        module: A module, or the `apply` that `functional` made of it, with its recomputation and mode.
        at: Selects the submodules at whose first call a stage begins.
        stages: A number of stages to balance, by the work counted on `example`. With `at`, the cuts are
            chosen among those places.
        example: A small microbatch, on which the module and the stages run with dummy weights. Only cuts
            by `at` between the children of nested `nn.Sequential`s need none, and are then not checked.
        inputs: Gives the module's input from a microbatch; by default it is the microbatch. Unless the module
            is an `nn.Sequential`, a tuple stands for its arguments and a dict for its keywords.
        loss_fn: Its work is counted with the last stage's.
        backend: Balance by time, measured on the ranks' devices. Every rank must then make this call.

    Raises:
        ValueError: The places are too few or never reached, or the stages would not compute the module's
            output on the example, as where its parts share values through attributes.

    Example:
        >>> stages = ps.split(nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1, bias=False)), at="2")
        >>> [stage.names for stage in stages]
        [('0.weight', '0.bias'), ('2.weight',)]
    """
    cloner = cloner_of(module if isinstance(module, Apply) else functional(module)[0])
    if at is None and stages is None:
        raise ValueError("say where to cut: pass at=<selector>, or stages=<number> with an example")
    if unfilled := [name for name, buffer in cloner.buffers.items() if buffer.is_meta]:
        raise ValueError(
            f"buffer {unfilled[0]!r} is on the meta device, and has no values. Build the module under "
            "`with ps.meta_parameters():`, or split the apply of ps.functional(module, buffers=...)"
        )
    arguments = partial(_arguments, inputs, is_sequential(cloner.snapshot, ""))
    run = None if example is None else Example(cloner, example, arguments, backend)
    cuts = natural_places(cloner) if at is None else _selected(at, cloner)
    if stages is not None and positive_count("stages", stages) == 1:
        cuts = []
    elif stages is not None:
        if run is None:
            raise ValueError(f"to balance the stages, {_NEEDS_EXAMPLE}")
        cuts = balanced_cuts(run, cuts, stages, loss_fn, backend)
    opened = {"", *(path for cut in cuts for path in ancestors(cut))}
    others = [path for path in opened if not is_sequential(cloner.snapshot, path)]
    if others and run is None:
        name = repr(min(others)) if min(others) else cloner.snapshot.submodules[0].cls.__name__
        raise ValueError(f"as {name} is not a plain nn.Sequential, {_NEEDS_EXAMPLE}")
    parts = split_by_tracing(run, cuts) if run and others else split_sequential(cloner, cuts, opened, inputs)
    if run and cuts and not IS_STAND_IN.get():
        for seed in run.seeds:
            run.check([part.fn for part in parts], cuts, seed)
    return parts


def _selected(at: Selector, cloner: Cloner) -> list[str]:
    numbers, paths = cloner.snapshot.numbers, select_parts(at, cloner.outline, role="at") - {""}
    if others := sorted(paths - numbers.keys()):
        raise ValueError(f"at selects the parameter {others[0]!r}; select the module that holds it")
    for path in sorted(paths):
        if inside := [outer for outer in ancestors(path) if numbers[outer] in cloner.recomputed]:
            raise ValueError(f"{path!r} lies inside {inside[0]!r}, which is recomputed as one: cut outside")
    return [path for path in numbers if path in paths]


def _arguments(inputs: Callable[[PyTree], Any] | None, takes_one: bool, microbatch: PyTree) -> Any:
    x = microbatch if inputs is None else inputs(microbatch)
    if isinstance(x, Mapping) and not takes_one:
        return (), dict(x)
    return (x if type(x) is tuple and not takes_one else (x,)), {}


def is_sequential(snapshot: Snapshot, path: str) -> bool:
    """Whether calling the module does nothing but call its children in turn."""
    part = snapshot.submodules[snapshot.numbers[path]]
    is_plain = part.cls.forward is nn.Sequential.forward and part.cls.__call__ is nn.Module.__call__
    hooks = [v for k, v in part.attributes.items() if k.endswith("_hooks") and "state_dict" not in k]
    return is_plain and "forward" not in part.attributes and not any(hooks)


def split_sequential(
    cloner: Cloner, cuts: Collection[str], opened: Collection[str], inputs: Callable[[Any], Any] | None
) -> list[Stage]:
    """A stage begins at each cut, unless nothing comes before it. The `opened` modules hold the cuts."""
    groups: list[list[int]] = [[]]
    for path, number in cloner.snapshot.numbers.items():
        if path in cuts and groups[-1]:
            groups.append([])
        if path not in opened and path.rpartition(".")[0] in opened:
            groups[-1].append(number)
    held = [{name for number in group for name in tensors_under(cloner.snapshot, number)} for group in groups]
    return [stage_of(cloner, partial(_run, x, None if n else inputs), held[n]) for n, x in enumerate(groups)]


def _run(numbers: Sequence[int], inputs: Callable[[Any], Any] | None, clone: Clone, x: Any) -> Any:
    x = x if inputs is None else inputs(x)
    for number in numbers:
        x = clone.modules[number](x)
    return x
