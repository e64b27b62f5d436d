"""torch.optim's `param_groups`: their options, and which entry belongs to which parameter."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields
from itertools import product
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from purescale.optim.built_in import BuiltIn
from purescale.optim.from_torch import FromTorch
from purescale.optim.links import Chain, Groups
from purescale.optim.rates import Rate, rate_at
from purescale.optim.transform import Paths
from purescale.trees.outline import TORCH_WRAPPERS, Outline, without_wrappers

ByPath: TypeAlias = dict[str, dict[str, Any]]


class ForeignGroup(NamedTuple):
    """One of the `param_groups` of an optimizer in `from_torch`."""

    name: str
    lr: Rate | None
    options: dict[str, Any]
    changing: set[str]
    torch_has_count: bool = False

    def torch_options(self, count: int) -> dict[str, Any]:
        options = {key: x for key, x in self.options.items() if key != "params"}
        return options | ({} if self.lr is None else {"lr": float(rate_at(self.lr, count))})


TorchGroup: TypeAlias = tuple[BuiltIn | ForeignGroup | None, Sequence[str]]
"""Its optimizer, and its parameters in registration order, frozen ones too."""

_HOW_IT_RUNS = {"capturable", "differentiable", "foreach", "fused"}


def param_groups(chain: Chain, outline: Outline, paths: Paths | None = None) -> list[TorchGroup]:
    """The built-in optimizer in a chain stands for it; failing that, the last partition."""
    built_in = [member for member in chain.members if Chain(member).rates or isinstance(member, FromTorch)]
    member = (built_in or [x for x in chain.members if isinstance(x, Groups)] or chain.members)[-1]
    if isinstance(member, Groups):
        return [x for own, paths, frozen in member.groups for x in param_groups(own, outline, paths | frozen)]
    in_order = [path for path in outline.paths if paths is None or path in paths]
    if isinstance(member, FromTorch) and (inner := member.inner):
        groups = [ForeignGroup(inner.name, member.lr, options, inner.changing) for options in inner.groups]
        places = dict.fromkeys([x for x in in_order if x in outline.frozen and len(groups) == 1], 0)
        ordered = [x for x in in_order if x in places or x in inner.places] if places else list(inner.places)
        places |= inner.places
        return [(group, [x for x in ordered if places[x] == n]) for n, group in enumerate(groups)]
    return [(member if isinstance(member, BuiltIn) else None, in_order)]


def require_same_options(built_in: BuiltIn | ForeignGroup, options: ByPath, count: int) -> None:
    """torch.optim would take them from the dict, as a scheduler left them."""
    # A loop may set the rate before each update, or after it.
    ours, earlier = (built_in.torch_options(max(count - back, 0)) for back in (0, 1))
    idle = {"lr": callable(built_in.lr) and not count, "decoupled_weight_decay": not ours.get("weight_decay")}
    if isinstance(built_in, BuiltIn):
        names = [x.name for x in fields(built_in) if x.name in ours and not idle.get(x.name)]
    else:
        names = [x for x in ours if not (idle.get(x) or x in built_in.changing or x in _HOW_IT_RUNS)]
    for (path, theirs), name in product(options.items(), names):
        if name in theirs and not any(is_same(theirs[name], own[name]) for own in (ours, earlier)):
            option = f"{name}={_plain(theirs[name])}"
            raise ValueError(
                f"the state dict has {option} for {path!r}, but after {count} updates this {built_in.name} "
                f"has {ours[name]}. Give it {option} or the same schedule. To change it on purpose, pass "
                "new_options=True"
            )


def _plain(option: Any) -> Any:
    if isinstance(option, list | tuple):
        return tuple(map(_plain, option))
    return option.item() if isinstance(option, Tensor) else option


def is_same(theirs: Any, ours: Any) -> bool:
    theirs = _plain(theirs)
    if isinstance(theirs, tuple) and isinstance(ours, list | tuple):
        return len(theirs) == len(ours) and all(map(is_same, theirs, ours))
    if isinstance(theirs, Real) and isinstance(ours, Real):
        return math.isclose(theirs, ours, rel_tol=1e-6, abs_tol=1e-30)  # It may have been a float32.
    return bool(theirs == ours)


def entries_of(state_dict: Any, ours: Sequence[TorchGroup], outline: Outline) -> tuple[ByPath, ByPath]:
    """What the dict holds for each trainable parameter, and the group of each one that it lists."""
    # Through JSON, the numbers come back as strings.
    saved = {str(key): entry for key, entry in state_dict["state"].items()}
    theirs = state_dict["param_groups"]
    listed = [(key, group) for group in theirs for key in group["params"]]
    names = [name for group in theirs for name in group.get("param_names", ())]
    if all(isinstance(key, str) for key, _ in listed):  # As torch.distributed.checkpoint lists them.
        names = [key for key, _ in listed]
    is_named = names and len(names) == len(listed)
    paths = _paths_named(names, outline) if is_named else _paths_numbered(theirs, ours, outline)
    entries: ByPath = {path: {} for path in outline.paths if path not in outline.frozen}
    options = {}
    for path, (key, group) in zip(paths, listed, strict=True):
        entry = saved.pop(str(key), {})
        if path in entries:
            entries[path] |= {slot: value for slot, value in entry.items() if value is not None}
            options[path] = group
    if saved:
        raise ValueError(f"the state dict has an entry {min(saved)}, which is in none of its param_groups")
    return entries, options


def _paths_numbered(theirs: Sequence[Any], ours: Sequence[TorchGroup], outline: Outline) -> Iterable[str]:
    members = [outline.paths] if len(theirs) == 1 else [paths for _, paths in ours]
    if len(theirs) != len(members):
        raise ValueError(
            f"the state dict has {len(theirs)} param_groups, but this optimizer has {len(ours)}. "
            "Make the same groups, in the same order, with ps.optim.partition"
        )
    for index, (group, paths) in enumerate(zip(theirs, members, strict=True)):
        trained, size = [path for path in paths if path not in outline.frozen], len(group["params"])
        if size not in (len(paths), len(trained)):
            raise ValueError(
                f"group {index} of the state dict has {size} parameters, but here it has {len(trained)} "
                f"that train, from {trained[:1]} to {trained[-1:]}. Use the same model and groups"
            )
        yield from paths if size == len(paths) else trained


def _paths_named(names: Sequence[str], outline: Outline) -> list[str]:
    if all(name in outline.structure.positions for name in names):
        return list(map(outline.first_name, names))
    found = defaultdict(set)
    for name in outline.structure.positions:
        found[without_wrappers(name, TORCH_WRAPPERS)].add(outline.first_name(name))
    if strays := [name for name in names if len(found[without_wrappers(name, TORCH_WRAPPERS)]) != 1]:
        raise ValueError(
            f"the state dict names {strays[0]!r}, which is not among the parameters. "
            f"Their names are like {outline.paths[0]!r}"
        )
    return [min(found[without_wrappers(name, TORCH_WRAPPERS)]) for name in names]
