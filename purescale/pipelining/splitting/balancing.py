"""Choosing cuts that give the stages equal work."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.module_tracker import ModuleTracker

from purescale.comm import Backend
from purescale.comm.collectives import all_gather_json
from purescale.layout.blocks import repeated_blocks
from purescale.modules.cloner import Cloner
from purescale.pipelining.splitting.example import HOOKING, LISTS, Example, OperationHook
from purescale.pipelining.splitting.replay import event_name
from purescale.pipelining.timing import now
from purescale.trees.generators import seeded
from purescale.trees.outline import ancestors, tensors_in

LossFn = Callable[[Any, Any], Any] | None
# About what a processor could compute while it writes one element to memory.
_OPERATIONS_AN_ELEMENT = 50
_TIMED_RUNS = 3


def natural_places(cloner: Cloner) -> list[str]:
    """The repeated blocks, and the modules before, between and after them."""
    parts, numbers = cloner.snapshot.submodules, cloner.snapshot.numbers
    lists = {path for path, number in numbers.items() if issubclass(parts[number].cls, LISTS)}

    def listed_blocks(within: str) -> Iterator[str]:
        """Parts that only their names number, such as two encoders, may hold many blocks."""
        for path in repeated_blocks(cloner.outline, within):
            yield from [path] if ancestors(path)[-1] in lists else listed_blocks(path)

    closed = set(listed_blocks("")) - lists
    closed |= {path for path, number in numbers.items() if path and number in cloner.recomputed}
    opened = {"", *lists, *(holder for path in lists for holder in ancestors(path))} - closed
    return [path for path in numbers if path and opened.issuperset(ancestors(path))]


@torch.no_grad()
def balanced_cuts(
    example: Example, places: Sequence[str], stages: int, loss_fn: LossFn, backend: Backend | None
) -> list[str]:
    """The places that make the costliest stage's forward pass the cheapest."""
    written, has_hooks = 0, False

    def count_writes(func: Any, call: Callable[[], Any], tensors: list[Tensor]) -> Any:
        nonlocal written, has_hooks
        has_hooks |= func in HOOKING
        output, given = call(), set(map(_address, tensors))
        is_in_place = bool(tensors) and output is tensors[0] and event_name(func).endswith("_")
        written += sum(x.numel() for x in tensors_in(output) if is_in_place or _address(x) not in given)
        return output

    paths = {example.cloner.snapshot.numbers[place]: place for place in reversed(places)}
    flops, samples = FlopCounterMode(display=False), defaultdict[int, list[float]](list)
    flops.mod_tracker = _NoTracker()

    def run(clock: Callable[[], float]) -> list[int]:
        for number, cost in (costs := _clocked(example, paths, loss_fn, clock)).items():
            samples[number].append(cost)
        return list(costs)

    def count() -> list[int]:
        with flops, OperationHook(count_writes):
            return run(lambda: flops.get_total_flops() + _OPERATIONS_AN_ELEMENT * written)

    order = example.order_of_calls(count, example.layers.intersection(paths))
    costs = [np.median(samples[number]) for number in order]
    starts = [n + 1 for n, cost in enumerate(costs[:-1]) if cost]  # The first place after each piece of work.
    if len(starts) < stages - 1:
        raise ValueError(
            f"the module has only {len(starts)} places for a cut, too few for {stages} stages. "
            "Ask for fewer, or select places inside its blocks with at="
        )
    if backend is not None:
        samples.clear()
        for seed in example.seeds * _TIMED_RUNS:
            hook = OperationHook(lambda _, call, __: call()) if has_hooks else nullcontext()
            with seeded(seed, example.device), hook:
                run(partial(now, example.device))
        ranks = all_gather_json(backend.group, [samples[number] for number in order])
        costs = [np.median(np.concatenate(seconds)) for seconds in zip(*ranks, strict=True)]
    pieces = np.add.reduceat(costs, [0, *starts]).tolist()
    return [paths[order[starts[piece - 1]]] for piece in even_starts(pieces, stages)]


class _NoTracker(ModuleTracker):
    """torch's own hooks the gradients of each module's inputs, which fails for a weight under no_grad."""

    def __enter__(self) -> "_NoTracker":
        return self

    def __exit__(self, *_: object) -> None:
        pass


def even_starts(costs: Sequence[float], groups: int) -> list[int]:
    """Where each group but the first begins, so that the largest sum is least. Ties go to even sums."""
    sums = [0, *accumulate(costs)]
    # By the number of costs that are used up: the largest sum, the sum of their squares, and the starts.
    best: dict[int, tuple[float, float, list[int]]] = {0: (0, 0, [])}

    def extended(start: int, stop: int) -> tuple[float, float, list[int]]:
        (largest, squares, starts), cost = best[start], sums[stop] - sums[start]
        return max(largest, cost), squares + cost**2, [*starts, start]

    for group in range(groups):
        stops = range(group + 1, len(sums))
        best = {stop: min(extended(start, stop) for start in best if start < stop) for stop in stops}
    return best[len(costs)][2][1:]


def _clocked(
    example: Example, places: Iterable[int], loss_fn: LossFn, clock: Callable[[], float]
) -> dict[int, float]:
    """The clock's advance from the start, and from each place's first call, until the next one's."""
    clone, microbatch, marks = example.clone(), example.microbatch(), dict[int, float]()

    def mark(place: int, *_: object) -> None:
        marks.setdefault(place, clock())

    for place in places:
        clone.modules[place].register_forward_pre_hook(partial(mark, place))
    args, kwargs = example.arguments(microbatch)
    mark(0)
    output = clone.root(*args, **kwargs)
    if loss_fn is not None:
        loss_fn(output, microbatch)
    return dict(zip(marks, np.diff([*marks.values(), clock()]).tolist(), strict=True))


def _address(x: Tensor) -> int:
    x = torch.func.debug_unwrap(x)
    return x.untyped_storage().data_ptr() if x.layout == torch.strided else id(x)
