"""Watching one backward pass for hooks and Functions that are not linear in the gradient that they are given.

Only a linear one may start from a guess at the loss's count, and be corrected afterwards. And one that
reads or gives the gradient of more than single rows is wrong on any part of a batch.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from functools import partial
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

import optree
import torch
from torch import Tensor
from torch.autograd.graph import Node

from purescale.gradients.losses.nodes import operation_of
from purescale.gradients.losses.origins import Origin, origin_of
from purescale.gradients.private import has_hooks
from purescale.spmd.tensor import local_of
from purescale.trees.outline import tensors_in
from purescale.trees.private import OperatorMode, function_of, never_compile

_NONLINEAR = {
    *("clamp", "clamp_min", "clamp_max", "hardtanh", "maximum", "minimum", "fmax", "fmin", "relu", "renorm"),
    *("abs", "sign", "sgn", "round", "floor", "ceil", "trunc", "hardshrink", "softshrink", "threshold"),
    *("gt", "ge", "lt", "le", "max", "min", "amax", "amin", "aminmax", "topk", "sort", "median", "kthvalue"),
    *("pow", "sqrt", "rsqrt", "reciprocal", "exp", "log", "log1p", "tanh", "sigmoid", "atan", "sin", "erf"),
    *("norm", "linalg_vector_norm", "std", "var", "std_mean", "var_mean", "softmax", "linalg_svd"),
}
_REDUCING = {"norm", "linalg_vector_norm", "std", "var", "max", "min", "amax", "amin", "sum", "mean", "dot"}
_ADDITIONS = {"add", "sub", "rsub"}
_PRODUCTS = {"mul", "mm", "bmm", "mv", "dot"}
_READS = {"local_scalar_dense", "equal", "detach"}  # `numpy` shows only as a detach.
_BLANKS = {"zero", "zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty", "empty_strided"}
_FILLS = {"ones_like", "full_like", "rand_like", "randn_like", "new_ones", "new_full", "fill"}
_UNRELATED = {*_FILLS, "normal", "uniform", "eq", "ne", "isnan", "isinf"}  # To the size of the seed.
MIXING = (
    "a gradient hook or an autograd.Function is not linear in a weight's gradient, uses a norm of a whole "
    "gradient, or injects one into a scalar, which each rank and microbatch would do apart. Add that term to "
    "the loss, or change the gradients that the call returns, as ps.optim.clip_by_global_norm does"
)


class Dependence(IntEnum):
    """How a piece of memory, or a whole backward pass, depends on the seed. None stands for not at all."""

    BLANK = 0
    """It is zeros, or what a kernel of the user's own will write."""
    LINEAR = 1
    BY_ROW = 2
    """It is not linear, but right if the seed comes from the true count."""
    MIXED = 3
    """It is such a function of all rows together."""


BLANK, LINEAR, BY_ROW, MIXED = Dependence


def is_users_own(node: Node) -> bool:
    """Whether the node's backward is code of the user's own."""
    function = function_of(node)
    return function is not None and not function.__module__.startswith(("purescale.", "torch."))


class LinearityWatch(OperatorMode):
    """It runs nothing twice, and sees a clamp even while the gradients lie within its bounds.

    Attributes:
        is_final: Whether `dependence` holds for later passes too: not if it rests on a value that was 0.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._holds: WeakKeyDictionary[object, Dependence | None] = WeakKeyDictionary()
        self._has_quantised = self._has_read = False
        self.dependence, self.is_final = LINEAR, True

    @contextmanager
    def over(self, nodes: Iterable[Node], seeds: Iterable[Tensor | None]) -> Iterator[None]:
        self._set(seeds, LINEAR)
        with ExitStack() as stack:
            for node in nodes:
                leave = partial(self._leave, is_users_own(node), has_hooks(node))
                stack.enter_context(node.register_prehook(partial(self._arrive, node)))
                stack.enter_context(node.register_hook(leave))
            with self:
                yield

    def transfer(self, send: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Other ranks' terms and parts are taken to depend on the seed as this rank's does."""
        held, flags = self._get(x), (self._has_quantised, self._has_read)
        self._set([result := send(x)], LINEAR if held is BLANK else held)
        self._has_quantised, self._has_read = flags
        return result

    def _arrive(self, node: Node, grads: Sequence[Tensor | None]) -> None:
        grads = list(map(local_of, grads))
        self._has_quantised = self._has_read = False
        for grad in filter(_is_watched, grads):
            if (held := self._held_by_addend(grad)) not in (LINEAR, BLANK):
                is_mixed = held is MIXED or (not grad.dim() and operation_of(node) != "Sum")
                is_mixed = is_mixed or origin_of(node).origin is Origin.WEIGHTS
                self.dependence = max(self.dependence, MIXED if is_mixed else BY_ROW)
        self._set(grads, LINEAR)

    def _leave(self, is_users_own: bool, is_hooked: bool, grads: Sequence[Tensor | None], _: object) -> None:
        """torch's own derivatives are linear, whatever kernels they use."""
        grads = list(map(local_of, grads))
        unknown = [grad for grad in grads if grad is not None and self._get(grad) is None]
        # A product in 8 bits scales by the largest element, which is only rounding.
        if self._has_quantised or not (is_users_own or is_hooked):
            self._set(grads, LINEAR)
        elif self._has_read or not is_users_own:
            self._set(unknown, LINEAR)
        if unknown and self._has_read and is_users_own:  # They were computed out of sight, as in NumPy.
            self.dependence = max(self.dependence, BY_ROW)

    def _held_by_addend(self, x: Tensor) -> Dependence | None:
        if (held := self._get(x)) is None and _is_watched(x) and not x.any():
            self.is_final, held = False, BLANK
        return held

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.__name__.partition(".")[0].strip("_")
        operands: Any = args, {key: x for key, x in (kwargs or {}).items() if key != "out"}
        held = list(map(self._get, tensors := tensors_in(operands)))
        self._has_read |= name in _READS and LINEAR in held
        if name in _ADDITIONS and LINEAR in held:
            held = list(map(self._held_by_addend, tensors))
        result, what = operator(*args, **(kwargs or {})), _result_of(name, held, args)
        if isinstance(result, Tensor) and what is not None:
            self._has_quantised |= result.itemsize == 1 and result.dtype != torch.bool
            what = MIXED if what is BY_ROW and not result.dim() and name in _REDUCING else what
        self._set(optree.tree_leaves(result), what)
        return result

    def _get(self, x: Tensor) -> Dependence | None:
        return self._holds.get(x.untyped_storage()) if _is_watched(x) else None

    def _set(self, tensors: Iterable[object], what: Dependence | None) -> None:
        self._holds.update((x.untyped_storage(), what) for x in tensors if _is_watched(x))


never_compile(LinearityWatch.__torch_dispatch__)


def _result_of(name: str, held: list[Dependence | None], args: Sequence[Any]) -> Dependence | None:
    if name in _BLANKS or name in _UNRELATED:
        return BLANK if name in _BLANKS else None
    if MIXED in held or BY_ROW in held:
        return MIXED if MIXED in held else BY_ROW
    if LINEAR not in held:
        stays_blank = None not in held and name not in _ADDITIONS
        return BLANK if BLANK in held and (stays_blank or name in _PRODUCTS) else None
    if name in _ADDITIONS:
        return BY_ROW if None in held or (len(held) == 1 and args[1] != 0) else LINEAR
    is_squared = name in _PRODUCTS and held.count(LINEAR) > 1
    return BY_ROW if name in _NONLINEAR or is_squared or (name == "div" and held[1:] == [LINEAR]) else LINEAR


def _is_watched(x: object) -> TypeGuard[Tensor]:
    return type(x) is Tensor and x.layout == torch.strided and x.numel() > 0
