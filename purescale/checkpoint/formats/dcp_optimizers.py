"""An optimizer's state as torch.distributed.checkpoint has it: the dict of `get_optimizer_state_dict`."""

import re
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any

import optree
import torch
from torch import Tensor

from purescale.checkpoint.formats.dcp_files import (
    DcpReader,
    KeyPath,
    dotted,
    flattened,
    read_metadata,
    require_read,
)
from purescale.checkpoint.manifest import StoredTensor
from purescale.checkpoint.names import NamedTree, children_of, is_within, with_children
from purescale.checkpoint.storage import Place
from purescale.comm import Backend
from purescale.layout.sharded import Sharded
from purescale.optim import Optimizer, flatten_state
from purescale.optim.built_in import BuiltIn
from purescale.optim.combinators import with_states
from purescale.optim.from_torch import FromTorch
from purescale.optim.optimizer import bind
from purescale.optim.param_groups import param_groups
from purescale.optim.rates import rate_at
from purescale.optim.schedulers import ScheduledRate
from purescale.optim.state import COUNT, LOADER
from purescale.optim.torch_optimizer import REST
from purescale.sharding.unshard import whole_lags
from purescale.trees.lags import Lags
from purescale.trees.outline import PyTree, join, walk

UPDATES = "updates"
"""Beside `param_groups`, where we keep the count of an optimizer for which torch keeps none."""


def swapped(tree: PyTree, key: str, new: Any) -> tuple[PyTree, Any]:
    """The tree with a new value at a dotted key, and the old one."""
    first, _, rest = key.partition(".")
    if first not in (children := children_of(tree) or {}):
        raise ValueError(f"optimizers= names {key!r}, which is no key of the tree")
    new, old = swapped(children[first], rest, new) if rest else (new, children[first])
    return with_children(tree, children | {first: new}), old


def refuse_from_torch(tree: PyTree, path: str = "") -> None:
    """Only its optimizer knows what torch's dict makes of such a state."""
    children = children_of(tree) or {}
    slots = {str(key).partition("@")[0]: child for key, child in children.items()}
    if REST in slots and isinstance(slots.get(COUNT), Tensor):
        raise ValueError(
            f"{path or 'the tree'!r} is a state of from_torch: "
            f"pass optimizers={{{path or 'KEY'!r}: (opt, params)}}"
        )
    for key, child in children.items():
        refuse_from_torch(child, join(path, str(key)))


def as_torch_state(
    key: str, opt: Optimizer, params: PyTree, state: PyTree, backend: Backend
) -> tuple[PyTree, dict[str, KeyPath]]:
    """The state as torch's dict, with its sharded slots apart; and torch's key path for each name, if any."""

    def outlined(node: Any) -> Any:
        if isinstance(node, Sharded):
            outline = node.layout.outline
            return outline.build({path: outline.meta(path) for path in outline.paths})
        return whole_lags(node, backend) if isinstance(node, Lags) else node

    # A state of meta tensors gives the dict's form with no gather.
    both: PyTree = params, state
    form = optree.tree_map(outlined, both, is_leaf=lambda node: isinstance(node, Sharded | Lags))
    flat: Any = flatten_state(opt, *form, by_name=True)
    slots = {slot: node for slot, node in walk(state, stop_at=Sharded) if isinstance(node, Sharded)}
    key_paths: dict[str, KeyPath] = dict.fromkeys(NamedTree({key: {"slots": slots}}).names, ())
    places: dict[KeyPath, str] = {
        (re.sub("(_whole)?(@.*)?$", "", slot), path): f"{key}.slots.{slot}.{path}"
        for slot, node in slots.items()
        for path in node.layout.outline.paths
    }
    others = {}
    for (path, *keys), value in flattened(flat.pop("state"), ()):
        slot, full = dotted(tuple(keys)), (*key.split("."), "state", path, *keys)
        if not (isinstance(value, Tensor) and value.is_meta):
            others[f"state.{path}.{slot}"], key_paths[f"{key}.state.{path}.{slot}"] = value, full
        elif (slot, path) in places:
            key_paths[places[slot, path]] = full
        else:
            raise ValueError(f"{slot!r} of {path!r} is no slot: write flatten_state(..., by_name=True)")
    bound = bind(opt, params)
    states = with_states(bound.transform, form[1], bound.trainable(params))
    count = max((int(own[COUNT]) for x, own, _ in states if isinstance(x, BuiltIn | FromTorch)), default=0)
    for own, group in zip(param_groups(bound.transform, bound.outline), flat["param_groups"], strict=True):
        group |= _scheduler_options(own.lr, group, count) | {"param_names": group["params"]}
    return {**flat, **others, UPDATES: count, "slots": slots}, key_paths


def _scheduler_options(lr: Any, group: Mapping[str, Any], count: int) -> dict[str, Any]:
    """torch's load fails if an optimizer's group has a key that the checkpoint lacks, and ignores others."""
    if isinstance(lr, ScheduledRate):
        return lr.added
    counts = range(0, count + 1, count // 1000 + 1)
    return {"initial_lr": max(float(rate_at(lr, n)) for n in counts) if callable(lr) else group.get("lr")}


def state_dict_in(folder: Place, key: str) -> Any:
    """The optimizer's dict that was saved under `key`. Its tensors are read when they are needed."""
    manifest, values = read_metadata(folder)
    reader, root = DcpReader(folder, manifest), dict[Any, Any]()

    def whole(name: str, stored: StoredTensor) -> Tensor:
        return reader.flat(name, stored).view(stored.shape)

    def lazy(name: str, stored: StoredTensor) -> Tensor:
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
        setattr(tensor, LOADER, partial(whole, name, stored))
        return whole(name, stored) if tensor.numel() == 1 else tensor

    for keys, value in values.items():
        if is_within(name := dotted(keys), key):
            require_read(name, value)
            parent = reduce(lambda node, step: node.setdefault(step, {}), keys[:-1], root)
            parent[keys[-1]] = lazy(name, value) if isinstance(value, StoredTensor) else value
    if "param_groups" not in (found := reduce(lambda node, step: node.get(step, {}), key.split("."), root)):
        raise ValueError(f"{folder} has no {key}.param_groups, or has them flattened")
    return {"state": {}} | _with_lists(found)


def _with_lists(node: Any) -> Any:
    """In a key path, the keys of a dict are strings, and the positions in a list are numbers."""
    if not isinstance(node, dict):
        return node
    children = {key: _with_lists(child) for key, child in node.items()}
    return [children[n] for n in range(len(node))] if node and {*node} == {*range(len(node))} else children
