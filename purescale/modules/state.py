"""Which Python values hold state that a call may change, and so must be copied for it."""

import random
import sys
from argparse import Namespace
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from purescale.modules.private import is_cache
from purescale.trees.templates import ATOMS, WRITABLE_ARRAYS, Survey

CONTAINERS = (dict, OrderedDict, list, set)
GENERATORS = (
    torch.Generator,
    random.Random,
    np.random.Generator,
    np.random.BitGenerator,
    np.random.RandomState,
)
LONG = 4096
"""A container with more items holds data, and is not looked through at every call."""
SMALL = 2**14
"""Up to this many elements, copying or comparing an array at every call costs next to nothing."""
_LIBRARIES = frozenset({"numpy", "purescale", "torch", "transformers", *sys.stdlib_module_names})


def is_flat(value: Any) -> bool:
    """Whether it is a plain value, such as a number, or a container of only those."""
    if type(value) in CONTAINERS or type(value) is tuple:
        return ATOMS.issuperset(map(type, (*value, *value.values()) if isinstance(value, dict) else value))
    return type(value) in ATOMS


def is_state(value: Any) -> bool:
    cls = type(value)
    if cls in (tuple, list, dict) or is_cache(value):
        return True
    if callable(value) or hasattr(cls, "__del__") or isinstance(value, GENERATORS):
        return False
    if isinstance(value, (list, dict, set, deque, ChainMap, UserDict, UserList, Namespace, SimpleNamespace)):
        return True
    if isinstance(value, tuple):
        return hasattr(cls, "_make")
    parts = getattr(value, "__dict__", {}).values()
    return is_users(cls.__module__) and all(len(x) <= LONG for x in parts if isinstance(x, list | dict))


def is_module_state(value: Any) -> bool:
    """Long lists are data, and an installed package's objects, such as a tokenizer, are tools."""
    is_long = isinstance(value, list | dict | tuple) and len(value) > LONG
    return is_state(value) and not is_long and not is_installed(type(value).__module__)


def is_users(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] not in _LIBRARIES


def is_installed(module_name: str) -> bool:
    return "-packages" in (getattr(sys.modules.get(module_name), "__file__", None) or "")


def survey_arguments(*arguments: Any) -> Survey:
    """Its template gives them as they are now, whatever the function or its caller writes to them later."""

    def may_change(value: Any) -> bool:
        return type(value) in WRITABLE_ARRAYS or is_state(value)

    return Survey(arguments, opens=may_change, is_copied=may_change)
