"""Some of a module's weights and work, as a stage's function."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from purescale.gradients.batches.rows import batch_tensors
from purescale.modules.apply import precision_of
from purescale.modules.cloner import Cloner, Tensors
from purescale.modules.modes import in_mode
from purescale.modules.runner import ModuleCall, Runner, Work
from purescale.modules.snapshot import Snapshot
from purescale.modules.weights import is_touched
from purescale.pipelining.stage import Stage
from purescale.trees.params import Precision
from purescale.trees.private import is_transformed
from purescale.trees.templates import Opaque
from purescale.zero.lazy_weights import LazyBuffer, LazyWeight

_THREAD_BUFFERS = "Pass buffers= to the call, starting from apply.buffers, or use pipe.with_training(False)"


def stage_of(cloner: Cloner, work: Work, held: Collection[str]) -> Stage:
    """A stage that does `work` on a clone in which only the `held` weights and buffers have values."""
    names = [name for name in cloner.outline.paths if name in held]
    buffers = [name for name in cloner.buffers if name in held]
    return Stage(_ModuleStage(cloner, work, names, buffers), names, buffers)


def tensors_under(snapshot: Snapshot, number: int) -> Iterator[str]:
    """The first names of the weights and buffers in a module and its descendants."""
    part = snapshot.submodules[number]
    yield from filter(None, (*part.parameters.values(), *part.buffers.values()))
    for child in filter(None, part.children.values()):
        yield from tensors_under(snapshot, child)


def placeholder(name: str, shape: Collection[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that another stage has. Its shape and type can be read, and its values raise."""
    view = torch.empty(tuple(shape), dtype=dtype, device="meta")
    tensor = LazyBuffer(partial(_refuse, name), device).view(name, view)
    tensor.__class__ = _Placeholder
    return tensor


class _Placeholder(LazyWeight):
    """A torch function mode sees these calls, as it does a real tensor's, and so can replay them."""

    tolist, numpy, __format__ = Tensor.tolist, Tensor.numpy, Tensor.__format__
    __repr__: Any = Tensor.__repr__  # torch's has no annotations.


def expect_gradient(tensor: Tensor, is_wanted: bool) -> Tensor:
    """Put a placeholder in autograd's graph, so that a backward pass can refuse to lose its gradient.

    An autograd.Function may pass one to an argument that its forward never reads.
    """
    return tensor.requires_grad_() if is_wanted and not is_transformed() else tensor


def not_in_example(what: str) -> ValueError:
    return ValueError(
        f"this stage {what}, which it did not need for the example that ps.split was given. "
        "Give an example that takes the same path through the module as training does"
    )


def _refuse(name: str) -> NoReturn:
    raise not_in_example(f"read {name}")


@dataclass(eq=False, repr=False)
class _ModuleStage(Opaque):
    cloner: Cloner
    work: Work
    names: list[str]
    buffers: list[str]
    may_return_objects: bool = True  # Until a run on the example shows that it does not.

    def __post_init__(self) -> None:
        self._runner = Runner(self.cloner, self.work, self.buffers, _THREAD_BUFFERS)
        self._others: dict[tuple[torch.device, Precision | None], dict[str, Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_others": {}}

    def __call__(self, params: Tensors, x: Any) -> Any:
        return self._runner.run(self._call(params, x))

    def with_buffers(self, params: Tensors, buffers: Tensors, x: Any) -> tuple[Any, dict[str, Tensor]]:
        own = {name: buffers[name] for name in self.buffers}
        y, after = self._runner.run_with_buffers(self._call(params, x), own)
        if changed := after.keys() ^ own.keys():
            raise ValueError(
                f"the module's buffer {min(changed)!r} changed to or from None, but each stage has a fixed "
                "set of buffers. Give it a tensor before the split, and keep one in it"
            )
        return y, after

    def note_buffers(self, before: Tensors, after: Tensors) -> None:
        """Every rank hears of a pipeline's call, whichever ran this stage."""
        self.cloner.own_buffers.note_call(before, {name: after[name] for name in self.buffers}, id(self))

    def with_training(self, training: bool) -> "_ModuleStage":
        return replace(self, cloner=in_mode(self.cloner, training))

    def _call(self, params: Tensors, x: Any) -> ModuleCall:
        weights = {name: params[name] for name in self.names}
        tensors = [weights[self.names[0]]] if weights else batch_tensors(x)
        device = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
        key = device, precision_of(params)
        if (others := self._others.get(key)) is None or any(map(is_touched, others.values())):
            self._others = {key: (others := self._placeholders(*key))}
        return ModuleCall(weights, x, *key, others)

    @torch.enable_grad()
    def _placeholders(self, device: torch.device, precision: Precision | None) -> dict[str, Tensor]:
        outline, snapshot, others = self.cloner.outline, self.cloner.snapshot, {}
        for name in set(outline.paths).difference(self.names):
            dtype = (precision.gathered if precision else {}).get(name, outline.dtype(name))
            weight = placeholder(f"the weight {name!r}", outline.shape(name), dtype, device)
            others[name] = snapshot.weight(name, expect_gradient(weight, name not in outline.frozen))
        for name, buffer in self.cloner.buffers.items():
            if name not in self.buffers:
                others[name] = placeholder(f"the buffer {name!r}", buffer.shape, buffer.dtype, device)
        return others
