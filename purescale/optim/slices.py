"""Running a user's function where it sees only slices: it must be elementwise, and draw as one process."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import FrameType
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
import optree
import torch
from torch import Size, Tensor
from torch.overrides import TorchFunctionMode

from purescale.layout.layout import ShardLayout
from purescale.layout.sharded import Sharded
from purescale.layout.unreached import operation_name
from purescale.optim.shapes import SliceShape, SliceSize, package_of
from purescale.optim.trees import one_level
from purescale.trees.generators import ambient_generators, fold_key, seeded
from purescale.trees.outline import PyTree
from purescale.trees.private import is_transformed

# Most operations that are not elementwise give themselves away by changing the shape. These do not.
_MIXING = (
    *("argsort", "avg_pool", "batch_norm", "conv", "cummax", "cummin", "cumprod", "cumsum", "fft", "flip"),
    *("gather", "gradient", "group_norm", "index_add", "index_copy", "index_fill", "instance_norm"),
    *("layer_norm", "linalg", "log_softmax", "logcumsumexp", "matmul", "max_pool", "mm", "msort", "mv"),
    *("normalize", "outer", "permute", "renorm", "rms_norm", "roll", "scatter", "softmax", "softmin", "sort"),
    *("transpose", "tril", "triu"),
)
_READS_VALUES = {"allclose", "array", "bool", "equal", "float", "int", "item", "numpy", "tolist"}
_RESHAPES = {"expand", "flatten", "reshape", "reshape_as", "squeeze", "unsqueeze", "view", "view_as"}
_READS_SHAPE = {"dim", "len", "ndim", "ndimension", "nelement", "numel", "shape", "size"}
_DRAWS = {
    *("bernoulli", "binomial", "cauchy", "dropout", "exponential", "geometric", "log_normal", "multinomial"),
    *("normal", "poisson", "rand", "rand_like", "randint", "randint_like", "randn", "randn_like", "random"),
    *("alpha_dropout", "randperm", "rrelu", "sample_dirichlet", "standard_gamma", "uniform"),
}
_CHECKS = {"all", "any", "is_all_true"}
_ARITHMETIC = {
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("abs", "add", "addcdiv", "addcmul", "div", "lerp", "mul", "neg", "sign", "sqrt", "sub")
} | {Tensor.square, Tensor.__pow__, Tensor.__rsub__, Tensor.__rtruediv__}
_CPU = torch.device("cpu")


class _Tracker(TorchFunctionMode):
    """Knows which tensors were computed from the ones that it was told of, and a fact about each."""

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._known: dict[int, tuple[ref[Tensor], Any]] = {id(x): (ref(x), False) for x in tensors}

    def follow(self, tensor: Tensor, fact: object) -> None:
        self._known[id(tensor)] = ref(tensor), fact

    def fact_of(self, x: object) -> Any:
        known = self._known.get(id(x))
        return known[1] if known and known[0]() is x else None

    def inputs(self, name: str, args: Any, kwargs: Any) -> tuple[list[Any], list[Tensor]]:
        """A call's operands, and those of them that it follows into the result."""
        given = (*args, *kwargs.values())
        operands = [x for arg in given for x in (arg if type(arg) in (list, tuple, Size) else [arg])]
        read = operands[:1] if name in ("to", "type_as") else operands
        return operands, [x for x in read if id(x) in self._known and self.fact_of(x) is not None]


class WholeReads(_Tracker):
    """For `init` under `per_tensor`: a tensor's fact is whether it mixes the elements of a parameter."""

    has_read = False
    """Whether such a value has gone to Python, where it cannot be followed."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = operation_name(func), func(*args, **(kwargs or {}))
        _, sources = self.inputs(name, args, kwargs or {})
        if not sources or name.endswith("_like") or name.startswith("new_"):
            return result
        self.has_read |= name in _READS_VALUES and not isinstance(result, Tensor)
        is_mixed = _mixes(name) or any(map(self.fact_of, sources))
        for out in result if isinstance(result, list | tuple) else [args[0] if name == "setitem" else result]:
            if isinstance(out, Tensor):
                self.follow(out, is_mixed or (out.shape != sources[0].shape and name not in _RESHAPES))
        return result


class _LeafSlice(NamedTuple):
    path: str
    size: int
    place: str
    """The same for a slice and its copies on other ranks, and different for any other rank's."""


class SliceChecker(_Tracker):
    """For one call. It lets the function run to its end, since that may have collectives yet to make.

    `key_of(generator)` gives the ranks' common key for random draws. A string in its place refuses them,
    with that advice.

    Attributes:
        problem: The first thing found that makes the result differ from one process's.
        numbers: What Python and NumPy gave to torch, which must be the same on all ranks.
    """

    def __init__(self, who: str, params: PyTree, is_alone: bool, key_of: Callable[[Any], int] | str) -> None:
        super().__init__()
        self.problem: str | None = None
        self.numbers: set[float] = set()
        self.who, self._is_alone, self._key_of = who, is_alone, key_of
        self._slices = _slices_of(params.layout) if isinstance(params, Sharded) else None
        self._key: int | None = None
        self._draws: Counter[str] = Counter()
        self._given: set[_LeafSlice] = set()
        self._unpacked: list[SliceSize] = []
        self._has_read = False

    def run(self, fn: Callable[..., Any], *trees: PyTree) -> Any:
        for tree in () if self._slices is None else trees:
            self._follow_all(tree, [])
        before = not self._is_alone and _foreign_states()
        with self:
            result = fn(*trees)
        for size in self._unpacked:
            if not size.is_used:
                size.refuse()
        if before and before != _foreign_states():
            self.problem = self.problem or foreign_noise(self.who)
        if self._has_read:  # On a plain tree they may come from gradients that it has yet to average.
            self.numbers.clear()
        return result

    def _follow_all(self, node: PyTree, around: list[_LeafSlice]) -> None:
        """Follow the leaves of sharded trees, and of lists with an item for each slice."""
        if isinstance(node, Tensor):  # With one element, it may be a count.
            if fact := next((x for x in around if node.shape == (x.size,) != (1,)), None):
                self.follow(node, fact)
        elif isinstance(node, Sharded):
            self._given.update(facts := _slices_of(node.layout))
            for leaf, fact in zip(node.leaves, facts, strict=True):
                if isinstance(leaf, Tensor) and leaf.dim():
                    self.follow(leaf, fact)
                else:
                    self._follow_all(leaf, [fact])
        elif not optree.tree_is_leaf(node):
            slices, (items, _) = self._slices or [], one_level(node)
            is_aligned = isinstance(node, list | tuple) and len(items) == len(slices)
            for index, item in enumerate(items):
                self._follow_all(item, [slices[index], *around] if is_aligned else around)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_users = _is_users(sys._getframe(1))  # global_norm, for one, knows about slices.
        if func in _ARITHMETIC and not kwargs:  # Nearly all calls, so it is kept short.
            result, fact = func(*args), None
            for x in args:
                if own := self.fact_of(x):
                    fact = fact or own
                elif is_users:
                    self._note_operand(x, is_size=False)
            if fact:
                self.follow(result, fact)
            return result
        operands, sources = self.inputs(name := operation_name(func), args, kwargs)
        fact = self.fact_of(sources[0]) if sources else None
        for x in operands if is_users else ():
            self._note_operand(x, is_size=not sources or name in _RESHAPES or name.startswith("new_"))
        if name in _DRAWS and not self._is_alone and isinstance(self._key_of, str):
            self.problem = self.problem or (
                f"{self.who} draws random numbers, which ranks cannot agree on there. {self._key_of}"
            )
        elif name in _DRAWS and not self._is_alone and callable(self._key_of):
            self._key = self._key_of(kwargs.get("generator")) if self._key is None else self._key
            rest = {option: value for option, value in kwargs.items() if option != "generator"}
            return self._draw(partial(func, *args, **rest), self._key, sources[0] if sources else None)
        if name == "setitem" and fact and not self._is_elementwise_write(args[0], args[1], fact) and is_users:
            self._refuse(name, fact)
        result = func(*args, **kwargs)
        is_read = name in _READS_VALUES and not isinstance(result, Tensor)
        self._has_read |= is_read and self._slices is None
        caller = sys._getframe(3 if func is Tensor.__len__ else 1)  # That one is written in Python.
        by_torch = package_of(caller) == "torch"  # As a distribution checks its scale.
        if fact is None or (by_torch and (name in _CHECKS or name in _READS_SHAPE)):
            return result
        if is_users and isinstance(result, torch.Size):
            return SliceShape(result, partial(self._refuse, "shape", fact), self._unpacked)
        keeps_size = self._follow_results(name, args, result, fact)
        if is_users and (is_read or name in _READS_SHAPE or _mixes(name) or not keeps_size):
            self._refuse(name, fact)
        return result

    def _note_operand(self, x: Any, *, is_size: bool) -> None:
        if isinstance(x, SliceSize):
            x.is_used = True
            if not is_size:
                x.refuse()
        elif isinstance(x, float | np.floating):
            self.numbers.add(float(x))
        elif _is_numpys(x, tensors_too=self._slices is None):
            self.numbers.add(float(x.sum()))

    def _follow_results(self, name: str, args: Sequence[Any], result: Any, fact: _LeafSlice) -> bool:
        """Whether each is as long as the slice that it was computed from."""
        keeps_size = True
        for index, out in enumerate(result if isinstance(result, list | tuple) else [result]):
            own: _LeafSlice | None = fact
            if name.startswith("foreach"):
                row = (column[index] for column in args if isinstance(column, list | tuple))
                own = next(filter(None, map(self.fact_of, row)), None)
            if own is None or not isinstance(out, Tensor):
                continue
            if own.size in out.shape:
                self.follow(out, own)
            elif name == "getitem" and getattr(args[1], "dtype", None) is torch.bool:
                self.follow(out, own._replace(size=len(out)))
            elif not name.startswith("new_"):
                keeps_size = False
        return keeps_size

    def _is_elementwise_write(self, target: Tensor, index: Any, fact: _LeafSlice) -> bool:
        if self.fact_of(target) is None:
            if fact.size in target.shape:
                self.follow(target, fact)
            return True
        return target.dim() != 1 or all(
            x is ...
            or (x == slice(None) if isinstance(x, slice) else getattr(x, "dtype", None) is torch.bool)
            for x in (index if isinstance(index, tuple) else [index])
        )

    def _draw(self, run: Callable[[], Tensor], key: int, like: Tensor | None) -> Tensor:
        """A draw for a slice has the stream of its place, and any other is the same on all ranks."""

        def draw(place: str, device: torch.device) -> Tensor:
            with seeded(fold_key(key, place, self._draws[place]), device):
                return run()

        if like is not None:
            facts = [self.fact_of(like)]
        else:  # A trial tells the device, and whether the result is as long as a slice.
            like = draw("", _CPU)
            facts = [fact for fact in sorted(self._given) if (fact.size,) == like.shape[:1]]
        if len({fact.place for fact in facts}) > 1:
            self.problem = self.problem or (
                f"{self.who} draws as many random numbers as the slice that holds {facts[0].path!r} has, "
                "but others are as long. Draw with torch.randn_like(g), or write ps.optim.per_tensor(opt)"
            )
        place = facts[0].place if facts else ""
        out = draw(place, like.device)
        self._draws[place] += 1
        if facts:
            self.follow(out, facts[0])
        return out

    def _refuse(self, operation: str, fact: _LeafSlice) -> None:
        self.problem = self.problem or (
            f"{self.who} is not elementwise: it uses {operation!r} on the leaf that holds {fact.path!r}, "
            "but a sharded tree's leaves are flat slices. To see whole tensors, write "
            "ps.optim.per_tensor(opt). For the whole model's norm, write ps.global_norm(grads, backend)"
        )


def _mixes(operation: str) -> bool:
    return operation.startswith(_MIXING) or operation in ("t", "T", "mT")


def foreign_noise(who: str) -> str:
    return (
        f"{who} draws from NumPy or `random`, or has other numbers that differ by rank, so the weights would "
        "drift apart. Draw with torch, as in torch.randn_like(g), or write ps.optim.per_tensor(opt)"
    )


def _foreign_states() -> tuple[object, object]:
    _, numpy, python = ambient_generators(_CPU)
    return numpy.get_state()[0], python.get_state()


@lru_cache(maxsize=64)
def _slices_of(layout: ShardLayout) -> list[_LeafSlice]:
    slices = []
    for bucket, size in zip(layout.held, layout.leaf_sizes, strict=True):
        cut = layout.cut_axes(bucket)
        place = repr((cut, layout.position(*cut), layout.devices(bucket)))
        slices.append(_LeafSlice(bucket.entries[0].path, size, place))
    return slices


def _is_numpys(x: Any, *, tensors_too: bool) -> bool:
    """`torch.from_numpy` is hidden from a mode, but its result's memory is borrowed."""
    if type(x) is Tensor and tensors_too and x.is_cpu and not is_transformed():
        return x.is_floating_point() and not x.untyped_storage().resizable()
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


def _is_users(frame: FrameType) -> bool:
    """Whether no code of ours lies between this frame and `SliceChecker.run`."""
    while frame.f_back is not None and package_of(frame) != "purescale":
        frame = frame.f_back
    return frame.f_code is SliceChecker.run.__code__
