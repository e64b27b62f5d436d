"""Telling which arguments a torch function writes to."""

from collections.abc import Iterator
from typing import Any

from purescale.trees.private import SCHEMA, written_arguments

_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
_IN_PLACE = ["setitem", *(f"i{name}" for name in _AUGMENTED.split())]
_OPERATORS = frozenset({*_IN_PLACE, *(f"__{name}__" for name in _IN_PLACE)})


def may_write(func: Any) -> bool:
    """Besides through `out=`, `inplace=`, `max_norm=` or a norm's running statistics."""
    if hasattr(func, SCHEMA):
        return bool(getattr(func, SCHEMA).is_mutable)
    name = getattr(func, "__name__", "")
    return name in _OPERATORS or (name.endswith("_") and not name.endswith("__"))


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    targets = [kwargs.get("out")]
    if hasattr(func, SCHEMA):
        targets += written_arguments(func, args, kwargs)
    elif kwargs.get("max_norm") is not None:
        targets += args[1:2]
    elif "momentum" in kwargs and (kwargs.get("training") or kwargs.get("use_input_stats")):
        targets += [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]
    elif may_write(func) or kwargs.get("inplace"):
        targets += args[:1] or [kwargs.get("tensor", kwargs.get("input"))]
    for target in targets:
        yield from target if isinstance(target, list | tuple) else [target]


def written_error(path: str) -> ValueError:
    return ValueError(
        f"the function wrote to the weight {path!r} in place. Weights are read-only: compute a new tensor"
    )
