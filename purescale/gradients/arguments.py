"""The arguments that a function takes besides its parameters and its batch."""

from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor

from purescale.layout.sharded import Sharded
from purescale.trees.devices import to_device
from purescale.trees.outline import PyTree
from purescale.zero.session import Session


class Arguments:
    """They go on whole, on the device. The sharded `trees` among them become a session's weights."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self._given: PyTree = args, kwargs
        found = {id(x): x for x in _nodes(self._given) if isinstance(x, Sharded)}
        self.trees, self._numbers = list(found.values()), {key: n for n, key in enumerate(found, start=1)}
        self.layouts = tuple(tree.layout for tree in self.trees)

    def bound(self, fn: Callable[..., Any], session: Session, device: torch.device) -> Callable[..., Any]:
        """`fn`, with these after those that it is called with."""
        if not any(self._given):
            return fn

        def stays(node: PyTree) -> bool:
            """Such a container stays the caller's own, since `fn` may write to it."""
            return not any(
                isinstance(x, Sharded) or (isinstance(x, Tensor) and x.device != device) for x in _nodes(node)
            )

        def passed(node: PyTree) -> PyTree:
            if isinstance(node, Sharded):
                return session.tree(self._numbers[id(node)])
            return node if stays(node) else to_device(node, device)

        args, kwargs = optree.tree_map(passed, self._given, is_leaf=lambda x: _is_sharded(x) or stays(x))
        return lambda *first: fn(*first, *args, **kwargs)


def _nodes(tree: PyTree) -> list[Any]:
    return optree.tree_leaves(tree, is_leaf=_is_sharded)


def _is_sharded(node: object) -> bool:
    return isinstance(node, Sharded)
