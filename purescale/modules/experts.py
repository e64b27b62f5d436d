"""A module that holds a share of its experts must send tokens to the others' ranks."""

from functools import partial
from typing import Any

from purescale.comm.undispatched import UNDISPATCHED
from purescale.modules.cloner import Clone
from purescale.trees.outline import Outline, ancestors


def expect_dispatch(outline: Outline, clone: Clone) -> None:
    """Have each module that holds a share note its calls. The next exchange between ranks clears the note."""
    if UNDISPATCHED.get() is None:
        return
    shares = {}
    for name, shape in zip(outline.paths, outline.shapes, strict=True):
        if clone.tensors[name].shape != shape:
            holders = (clone.snapshot.numbers[path] for path in reversed(ancestors(name)))
            called = (number for number in holders if clone.snapshot.submodules[number].is_called)
            shares[clone.modules[next(called, 0)]] = name
    for module, name in shares.items():
        module.register_forward_pre_hook(partial(_note, f"{type(module).__name__}'s parameter {name!r}"))


def _note(share: str, *_: Any) -> None:
    if (shares := UNDISPATCHED.get()) is not None:
        shares.append(share)
