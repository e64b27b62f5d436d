"""Running a module on an example, and checking its stages against it."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from purescale.comm import Backend
from purescale.gradients.batches.microbatches import Microbatches
from purescale.gradients.batches.rows import Batch, batch_tensors
from purescale.modules.cloner import Clone, Cloner
from purescale.modules.comparing import are_close, parts_of
from purescale.modules.compilation import IS_WATCHED
from purescale.modules.weights import sets_flags, value_of
from purescale.pipelining.serialization import Pickled, flatten, unflatten
from purescale.pipelining.splitting.replay import READS_NO_VALUE, event_name
from purescale.trees.generators import ambient_generators, seeded
from purescale.trees.outline import PyTree, tensors_in
from purescale.trees.private import keywords_of, write_count

LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
HOOKING = (Tensor.register_hook, Tensor.retain_grad)
_MOST_RUNS = 32
_CANNOT_SPLIT = (
    "the module cannot be split at {}, as {}. Its parts must hand each other values as arguments and "
    "results, not through attributes, globals or hooks. Cut elsewhere, or write the stages with ps.Stage"
)


class Example:
    """A microbatch, and the module on dummy weights, which are all views of one small random buffer."""

    def __init__(self, cloner: Cloner, example: PyTree, arguments: Any, backend: Backend | None) -> None:
        """`arguments` gives the module's `args, kwargs` for a microbatch."""
        self.cloner, self.arguments, outline = cloner, arguments, cloner.outline
        devices = [backend.device] if backend is not None else [x.device for x in batch_tensors(example)]
        self.device = devices[0] if devices else torch.device("cpu")
        example = next(iter(example), None) if isinstance(example, Microbatches) else example
        self.microbatch = partial(Batch(Batch(example).whole(self.device)).whole, copy=True)
        self.seeds = [0]
        """Those of the runs in which the last `order_of_calls` met a new module."""
        parts = cloner.snapshot.submodules
        items = {item for part in parts if issubclass(part.cls, LISTS) for item in part.children.values()}
        self.layers = {item for item in items if item and parts[item].is_called}
        size = max(map(math.prod, outline.shapes), default=0)
        noise = (torch.rand(size, generator=torch.Generator().manual_seed(0), device="cpu") - 0.5) / 8
        typed = {dtype: noise.to(self.device, dtype) for dtype in set(outline.dtypes)}
        self.weights = {
            name: typed[dtype][: math.prod(shape)].view(shape)
            for name, shape, dtype in zip(outline.paths, outline.shapes, outline.dtypes, strict=True)
        }

    def clone(self) -> Clone:
        buffers = {name: buffer.to(self.device, copy=True) for name, buffer in self.cloner.buffers.items()}
        return self.cloner.clone(self.weights, buffers, self.device)

    def order_of_calls(self, run: Callable[[], list[int]], wanted: Collection[int]) -> list[int]:
        """`run` gives the modules that it called. Any that may be skipped at random get further runs."""

        def next_draws() -> list[int]:
            return [generator.draw() for generator in ambient_generators(self.device)]

        runs: dict[int, list[int]] = {}
        for seed in range(_MOST_RUNS):
            with seeded(seed, self.device):
                if set(called := run()).difference(*runs.values()):
                    runs[seed] = called
                if not set(wanted).difference(*runs.values()):
                    break
                after = next_draws()
            with seeded(seed, self.device):
                if after == next_draws():  # It draws nothing.
                    break
        self.seeds = list(runs)
        return _merged(list(runs.values()))

    @torch.enable_grad()
    def check(self, fns: Sequence[Any], cuts: list[str], seed: int) -> None:
        """Refuse stages' functions that do not compute the module's output, by the same operations."""
        clone, x = self.clone(), self.microbatch()
        hashes = _OperationHashes(self.weights, dict.fromkeys(batch_tensors(x), 0))
        with seeded(seed, self.device), OperationHook(hashes.run):
            args, kwargs = self.arguments(x)
            output = clone.root(*args, **kwargs)
        expected = hashes.describe(output)
        try:
            found = self._in_stages(fns, seed)
            if self.cloner.history.left:  # An earlier stage may read it, and be in another process.
                self._in_stages(fns, seed)
        except Exception as error:
            raise ValueError(_CANNOT_SPLIT.format(cuts, f"a stage raises {error!r}")) from error
        if not are_close(found, expected):
            raise ValueError(_CANNOT_SPLIT.format(cuts, "the stages give another output"))

    def _in_stages(self, fns: Sequence[Any], seed: int) -> list[Any]:
        """A stage knows nothing of the tensors that it was not sent, as it would not in another process."""
        x = self.microbatch()
        hashes = _OperationHashes(self.weights, dict.fromkeys(batch_tensors(x), 0))
        with seeded(seed, self.device):
            for fn in fns:
                with OperationHook(hashes.run):
                    x, _ = fn.with_buffers(self.weights, self.cloner.buffers, x)
                if fn is not fns[-1]:
                    spec, tensors = flatten(x)
                    # In a rank that `launch` starts, the script's own classes cannot be found by name.
                    fn.may_return_objects = isinstance(spec, Pickled) or "__main__" in spec
                    values = map(value_of, tensors)  # A view of a weight arrives as a plain tensor too.
                    sent = {y.detach().requires_grad_(y.requires_grad): hashes.of(y) for y in values}
                    x, hashes = unflatten(spec, list(sent)), _OperationHashes(self.weights, sent)
        return hashes.describe(x)


def _merged(runs: list[list[int]]) -> list[int]:
    """One order that keeps each run's. Where the runs leave it open, modules go as they were registered."""
    order = []
    while heads := sorted(run[0] for run in runs if run):
        order.append(next((x for x in heads if not any(x in run[1:] for run in runs)), heads[0]))
        runs = [[x for x in run if x != order[-1]] for run in runs]
    return order


class OperationHook(TorchFunctionMode):
    """Has `run(func, call, tensors)` make each operation that reads values, inside traced modules too."""

    def __init__(self, run: Callable[[Any, Callable[[], Any], list[Tensor]], Any]) -> None:
        super().__init__()
        self._run, self._tokens = run, list[Any]()

    def __enter__(self) -> Any:
        self._tokens.append(IS_WATCHED.set(True))
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        IS_WATCHED.reset(self._tokens.pop())

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if hasattr(func, "is_module_call"):
            with self:
                return func.__wrapped__(*args, **kwargs or {})
        kwargs = keywords_of(func, kwargs)
        if func in READS_NO_VALUE or sets_flags(func, args):
            return func(*args, **kwargs)
        call = partial(func, *args, **kwargs)
        if func in HOOKING and not args[0].requires_grad:  # Dummy weights need no gradient: hook a stand-in.
            call = partial(func, torch.empty(0, requires_grad=True), *args[1:], **kwargs)
        return self._run(func, call, tensors_in((args, kwargs)))


class _OperationHashes:
    """For each tensor, a hash of the operations that led to it from the example and the weights.

    Values alone would miss a small term, and anything where the dummy weights give zeros or NaNs.
    """

    def __init__(self, weights: Mapping[str, Tensor], known: Mapping[Tensor, object]) -> None:
        self._hashes = WeakIdKeyDictionary({weight: hash(name) for name, weight in weights.items()})
        self._hashes.update(known)

    def of(self, tensor: Tensor) -> object:
        return self._hashes.get(value_of(tensor))

    def run(self, func: Any, call: Callable[[], Any], tensors: list[Tensor]) -> Any:
        hashes = tuple(map(self.of, tensors))
        if all(x is None for x in hashes):
            return call()
        counts, output = {id(x): write_count(x) for x in tensors}, call()
        for x in (*tensors_in(output), *tensors):
            if counts.get(id(x)) != write_count(x):  # It is new, or was written.
                self._hashes[value_of(x)] = hash((event_name(func), hashes))
        return output

    def describe(self, output: Any) -> list[Any]:
        """What is compared of an output, as a flat list."""
        parts = list(parts_of(output))
        return [*parts, *(self.of(part) for part in parts if isinstance(part, Tensor))]
