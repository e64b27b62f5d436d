"""The arguments that a function takes besides its parameters and its batch."""

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import optree
import torch
from torch import Tensor, nn

from purescale.layout.sharded import Sharded, is_sharded
from purescale.trees.devices import to_device
from purescale.trees.outline import PyTree
from purescale.trees.templates import Survey, attributes_of, fill
from purescale.zero.session import Session


class Arguments:
    """They go on whole, on the device. The sharded `trees` among them become a session's weights."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self._given: PyTree = args, kwargs
        self._moved: PyTree = None
        survey = Survey(self._given, is_sharded, opens=_is_data)
        self.trees: list[Sharded] = sorted(survey.holes, key=survey.path_to)  # Dicts may differ in order.
        self.layouts = tuple(tree.layout for tree in self.trees)
        self._holders = [x for x in survey.reached.values() if survey.is_rebuilt(x) and not is_sharded(x)]

    def bound(self, fn: Callable[..., Any], session: Session, device: torch.device) -> Callable[..., Any]:
        """`fn`, with these after those that it is called with. What holds a tree is a copy."""
        if not any(self._given):
            return fn
        given = self._moved = self._moved or _moved(self._given, device)
        if not self.trees:
            return lambda *first: fn(*first, *given[0], **given[1])
        survey = Survey((given, self._holders), is_sharded, opens=_is_data)
        weights = {id(tree): session.tree(number) for number, tree in enumerate(self.trees, start=1)}
        (args, kwargs), copies = survey.template().fill([weights[id(tree)] for tree in survey.holes])

        def call(*first: Any) -> Any:
            before, result = list(map(attributes_of, copies)), fn(*first, *args, **kwargs)
            for own, old, new in zip(self._holders, before, map(attributes_of, copies), strict=True):
                fill(own, {name: x for name, x in new.items() if name not in old or old[name] is not x}, [])
            return result

        return call


def _moved(tree: PyTree, device: torch.device) -> PyTree:
    def stays(node: PyTree) -> bool:
        """Such a container stays the caller's own, since the function may write to it."""
        leaves = optree.tree_leaves(node, is_leaf=is_sharded)
        return not any(isinstance(x, Tensor) and x.device != device for x in leaves)

    return optree.tree_map(lambda x: x if stays(x) else to_device(x, device), tree, is_leaf=stays)


def _is_data(value: object) -> bool:
    """A callback may close over the optimizer's state, which is not to be gathered."""
    is_ours = type(value).__module__.startswith("purescale.")
    return not is_ours and not isinstance(value, nn.Module | FunctionType | MethodType)
