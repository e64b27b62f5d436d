"""Without gradients there is no graph to read a loss from, so this keeps the little of one that is needed."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from purescale.gradients.losses.insides import LAYERS, merged, pools_first_dim
from purescale.gradients.losses.nodes import reduces_first_dim
from purescale.gradients.losses.origins import (
    MOST_ASSIGNED,
    NOTHING,
    NUMBER,
    Inside,
    Note,
    Origin,
    Term,
    annotate,
)
from purescale.gradients.private import base_of
from purescale.modules.weights import value_of
from purescale.spmd.tensor import local_of, with_local
from purescale.trees.devices import outside_inference_mode
from purescale.trees.private import is_transformed, keywords_of, never_compile

_LOSSES = ("_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div", "_loss_nd")
_REDUCTIONS = {"mean", "nanmean", "sum"}
_READS = {"item", "tolist", "numpy", "array", "float", "int"}
_ADDITIONS = {prefix + name for prefix in ("", "r", "i") for name in ("add", "sub", "subtract")}
_SCALINGS = ("mul", "multiply", "div", "divide", "truediv", "true_divide")
_PRODUCTS = {prefix + name for prefix in ("", "r", "i") for name in _SCALINGS}
_ARITHMETIC = {"lerp", *_PRODUCTS, *_ADDITIONS}
_JOINS = {"stack", "hstack", "cat", "concat"}
_ARITHMETIC |= {"neg", "negative", "where", "masked_fill", "dot", "matmul", "inner", "getitem", *_JOINS}
_SAME_VALUE = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "as_tensor", "get"),
    *("clone", "detach", "nan_to_num", "view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous"),
}


@contextmanager
def _recording() -> Iterator[None]:
    with outside_inference_mode(), torch.enable_grad():
        yield


class _Known(NamedTuple):
    note: Note
    shadow: Tensor | None = None
    """A tensor of the same value, with a graph that reaches back to the reductions that it came from.

    Only scalars have one, and joined scalars, and what a reduction may have taken the rows away from.
    """
    inside: Inside = NOTHING


class Tracer(TorchFunctionMode):
    """Follows where each tensor came from, and gives reductions, and the arithmetic after them, a shadow.

    The code that runs under it sees no graph, and no activation is kept for longer than its reduction is.

    Attributes:
        has_met_compiled: Whether compiled code ran, in which it follows nothing.
        has_read_rows: Whether a value that was made of rows left torch, as through `.item()`.
    """

    def __init__(self, unseen: Origin = Origin.ROWS, *, alters_reads: bool = False) -> None:
        """`unseen` is for arrays that it did not see made: constants, or what compiled code gave."""
        super().__init__()
        self._unseen, self._alters_reads = unseen, alters_reads
        self.has_met_compiled = self.has_read_rows = False
        self._read: list[tuple[float, Tensor]] = []
        self._known: dict[int, tuple[weakref.ref[Tensor], _Known]] = {}

    def declare(self, tensors: Iterable[Tensor], note: Note) -> None:
        is_term, known = note.terms or note.origin is Origin.STATISTIC, _Known(note._replace(terms=()))
        for x in tensors:
            has_shadow = is_term and x.numel() == 1 and x.is_floating_point()
            self._keep(x, _Known(known.note, _stand_in(x, note)) if has_shadow else known)

    def knows(self, tensor: Tensor) -> bool:
        return id(value_of(tensor)) in self._known

    def note_of(self, tensor: Tensor) -> Note:
        """What came out of compiled code or a transform is taken for rows."""
        known = self._find(tensor)
        return known.note if known else Note(Origin.ROWS if tensor.numel() > 1 else Origin.CONSTANTS)

    def is_made_of_rows(self, tensor: Tensor) -> bool:
        return self.knows(tensor) and self.note_of(tensor).origin is Origin.ROWS

    def shadow_of(self, tensor: Tensor) -> Tensor | None:
        """None for a tensor that was made from nothing that is known."""
        return self._operand(tensor) if self.knows(tensor) else None

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = keywords_of(func, kwargs)
        if is_compiling := torch.compiler.is_compiling():
            self.has_met_compiled = True
        if is_compiling or is_transformed() or not (inputs := _tensors([*args, *kwargs.values()])):
            return func(*args, **kwargs)
        name, found = getattr(func, "__name__", "").strip("_"), list(map(self._find, inputs))
        if name in _READS and func not in (Tensor.float, Tensor.int) and self.is_made_of_rows(inputs[0]):
            return self._read_rows(func, *args, **kwargs)
        shadow, note = None, _joined(inputs, found, self._unseen)
        insides = [known.inside for known in found if known and any(known.inside)]
        if (name in _REDUCTIONS or name.endswith(_LOSSES)) and inputs[0].is_floating_point():
            result, shadow = _reduce(func, args, kwargs, inputs, found[0], note)
            if shadow is not None and insides:
                shadow.grad_fn.metadata[Inside] = merged(insides)  # type: ignore[index,union-attr]
        else:
            if name in _ARITHMETIC and any(found):
                shadow = self._combine(func, name, args, kwargs, inputs)
            result = func(*args, **kwargs)
        # A write to a view is one to its base.
        outputs = _tensors([inputs[0], base_of(inputs[0])] if name in ("copy", "setitem") else [result])
        if not outputs or (shadow is None and not any(found)):
            return result
        output = outputs[0]
        if not output.dim() and (name.startswith("new_") or name.endswith("_like")):
            return result  # It has only the type of its input.
        if name in _SAME_VALUE and found[0] and (shadow := found[0].shadow) is not None:
            with _recording():
                shadow = shadow.reshape(output.shape) if output.numel() == shadow.numel() else None
        inside = NOTHING if name in LAYERS else merged(insides)
        if name in _PRODUCTS and output.is_floating_point():
            numbers: list[Any] = [x for x in args if isinstance(x, int | float)]
            for x, own in zip(inputs, found, strict=True):
                # A float that weights or rows have made is a value, and may round otherwise in each call.
                if not x.dim() and (
                    not own or own.note.origin is Origin.CONSTANTS or not x.is_floating_point()
                ):
                    numbers.append(x)
            inside = Inside(inside.factors.union(numbers), inside.pooled)
        if note.origin is Origin.ROWS and (not output.dim() or pools_first_dim(name, args, kwargs)):
            inside = Inside(inside.factors, inside.pooled | {inputs[0].numel()})
        known, first = _Known(note if output.dim() else note._replace(name=name), shadow, inside), found[0]
        for output in outputs:
            self._keep(output, known)
        if name == "unbind" and first and first.shadow is not None and first.shadow.dim() == 1:
            with _recording():
                parts = first.shadow.unbind()
            for output, part in zip(outputs, parts, strict=True):
                self._keep(output, known._replace(shadow=part))
        elif name == "setitem" and type(args[1]) is int and len(inputs) == 2:
            self._assign(inputs[0], first, args[1], inputs[1])
        elif result is inputs[0] and name not in _SAME_VALUE and (base := base_of(result)) is not None:
            self._assign(base, self._find(base), int(result.storage_offset()), result)
        return result

    def _assign(self, vector: Tensor, before: _Known | None, index: int, x: Tensor) -> None:
        """A tensor that scalars are assigned into has the shadow of a stack of them."""
        if (after := self._find(vector)) is None:
            return
        shadow, old = None, before and before.shadow
        is_vector = vector.dim() == 1 and vector.is_floating_point() and base_of(vector) is None
        if is_vector and len(vector) <= MOST_ASSIGNED and not x.dim() and self.knows(x):
            if old is None and before and before.note.origin is not Origin.CONSTANTS:
                old = _stand_in(vector.clone(), before.note)
            with _recording():
                parts = [self._addend(y).to(y) for y in _usable(vector)] if old is None else list(old)
                parts[index] = self._operand(x).to(vector)
                shadow = torch.stack(parts)
        self._keep(vector, after._replace(shadow=shadow))

    def _read_rows(self, func: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.has_read_rows = True
        if self._alters_reads and (x.is_floating_point() or not x.dim()):
            return func(1.001 * x + 0.001 if x.is_floating_point() else x + 1, *args, **kwargs)
        if isinstance(value := func(x, *args, **kwargs), float):
            self._read.append((value, x))
        return value

    def _combine(self, func: Any, name: str, args: Any, kwargs: Any, inputs: list[Tensor]) -> Tensor | None:
        sizes = [x.shadow.numel() for x in map(self._find, inputs) if x and x.shadow is not None]
        if any(x.numel() > (1 if name in _JOINS else max(sizes, default=1)) for x in inputs):
            return None

        def operand(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return (list if isinstance(x, list) else tuple)(map(operand, x))
            return self._operand(x).clone() if isinstance(x, Tensor) else x

        with _recording():
            args = map(self._addend if name in _ADDITIONS else operand, args)
            shadow = func(*args, **{key: operand(x) for key, x in kwargs.items()})
        return shadow if isinstance(shadow, Tensor) and shadow.requires_grad else None

    def _addend(self, x: Any) -> Any:
        """A graph would not show one that is a number, or a tensor of integers. `+=` may write to it."""
        x = next((tensor for value, tensor in self._read if value is x), x)
        if isinstance(x, Tensor) and self.knows(x):
            is_count = not x.is_floating_point()
            return _stand_in(x.float(), self.note_of(x)) if is_count else self._operand(x).clone()
        value = x.detach().clone() if isinstance(x, Tensor) else torch.tensor(x, device="cpu")
        if (type(x) is int and not x) or value.numel() > 1 or value.is_complex():  # `sum` starts from 0.
            return value
        term = Term(NUMBER, Origin.WEIGHTS, (value.reshape(()) if isinstance(x, Tensor) else x,))
        return _stand_in(value.float(), Note(Origin.WEIGHTS, terms=(term,))).clone()

    def _operand(self, x: Tensor) -> Tensor:
        """As a graph would hold it. Counts, and constants from before the call, are outside any graph."""
        known = self._find(x)
        if known is None or not x.is_floating_point():
            return _usable(x)
        value = x.detach().clone() if known.note.origin is Origin.CONSTANTS else None
        return _stand_in(x, known.note._replace(value=value)) if known.shadow is None else known.shadow

    def _find(self, x: Tensor) -> _Known | None:
        entry = self._known.get(id(value_of(x)))
        return entry and entry[1]

    def _keep(self, x: Tensor, known: _Known) -> None:
        table, key = self._known, id(x := value_of(x))
        table[key] = weakref.ref(x, lambda _: table.pop(key, None)), known

    def forget(self) -> None:
        """The table's references would otherwise hold it in a cycle."""
        self._known.clear()
        self._read.clear()


never_compile(Tracer.__torch_function__)  # After a graph break, it would be compiled for one `func` only.


def _reduce(
    func: Any, args: Any, kwargs: Any, inputs: list[Tensor], known: _Known | None, note: Note
) -> tuple[Any, Tensor | None]:
    """The result and its shadow. `known` is of the first input, and `note` of them all."""
    earlier = known.shadow if known else None
    unused = [start := _stand_in(inputs[0], note) if earlier is None else earlier]

    def operand(x: Any) -> Any:
        return unused.pop() if x is inputs[0] and unused else _usable(x) if isinstance(x, Tensor) else x

    with _recording():
        shadow = func(*map(operand, args), **{key: operand(x) for key, x in kwargs.items() if key != "out"})
    if not isinstance(shadow, Tensor) or shadow.grad_fn is None:
        return func(*args, **kwargs), None
    if earlier is None and note.origin is Origin.CONSTANTS:
        annotate(start, note._replace(value=shadow.detach()))
    is_over_rows = func.__name__ in _REDUCTIONS and reduces_first_dim(shadow.grad_fn)
    is_kept = shadow.numel() == 1 or earlier is not None or is_over_rows
    if "out" in kwargs or earlier is not None or any(x.requires_grad for x in inputs):
        return func(*args, **kwargs), shadow if is_kept else None
    return (shadow.detach().clone(), shadow) if is_kept else (shadow.detach(), None)


def _joined(inputs: list[Tensor], found: list[_Known | None], unseen: Origin) -> Note:
    notes = [known.note for known in found if known]
    if len(notes) == len(found) == 1:
        return notes[0]
    if not notes:
        return Note(unseen if any(x.numel() > 1 for x in inputs) else Origin.CONSTANTS)
    origin = max(*(note.origin for note in notes), Origin(len(notes) < len(found)))
    return Note(origin, next((note.statistic for note in notes if note.statistic), None))


def _tensors(values: list[Any]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += [x for x in value if isinstance(x, Tensor)]
    return tensors


def _usable(x: Tensor) -> Tensor:
    return x.clone() if x.is_inference() else x.detach()


def _stand_in(x: Tensor, note: Note) -> Tensor:
    with _recording():
        stand_in = with_local(x, _usable(local_of(x)).requires_grad_()).view_as(x)
    annotate(stand_in, note)
    return stand_in
