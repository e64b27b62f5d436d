"""torch.optim's `param_groups`: their options, and which entry belongs to which parameter."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor

from purescale.optim.built_in import BuiltIn
from purescale.optim.combinators import Partition, in_turn
from purescale.optim.from_torch import FromTorch
from purescale.optim.rates import Rate, rate_at
from purescale.optim.state import ByPath
from purescale.optim.transform import Paths, Transform
from purescale.trees.outline import TORCH_WRAPPERS, Outline, without_wrappers

_HOW_IT_RUNS = {"capturable", "differentiable", "foreach", "fused", "params"}
_TELLING = {"amsgrad", "dampening", "momentum_decay", "ns_steps"}
"""Options that every version of an optimizer lists, and that others with the same entries lack."""


class ParamGroup(NamedTuple):
    """What torch.optim would have for one of our optimizers. For a user's own, just the parameters."""

    paths: Sequence[str]
    """In registration order, frozen ones too."""
    name: str = ""
    lr: Rate | None = None
    options: Mapping[str, Any] = {}
    has_count: bool | None = False
    """Whether torch's entries have a count. None if only they can tell."""
    changing: Collection[str] = ()
    """The options that steps change."""

    def options_at(self, count: int) -> dict[str, Any]:
        """With the rate of the update that follows `count` others."""
        options = {key: x for key, x in self.options.items() if key != "params"}
        return options | ({} if self.lr is None else {"lr": float(rate_at(self.lr, count))})


def param_groups(transform: Transform, outline: Outline, paths: Paths | None = None) -> list[ParamGroup]:
    """The built-in optimizer in a chain stands for it; failing that, the last partition."""
    chain = in_turn(transform)
    known = [x for x in chain if x.rates or isinstance(x, FromTorch)]
    last = (known or [x for x in chain if isinstance(x, Partition)] or chain)[-1]
    if isinstance(last, Partition):
        return [x for own, paths, frozen in last.groups for x in param_groups(own, outline, paths | frozen)]
    in_order = [path for path in outline.paths if paths is None or path in paths]
    if isinstance(last, BuiltIn):
        return [ParamGroup(in_order, last.name, last.lr, last.torch_options(), last.torch_has_count)]
    if not isinstance(last, FromTorch) or not (inner := last.inner):
        return [ParamGroup(in_order)]
    members = [[path for path, place in inner.places.items() if place == n] for n in range(len(inner.groups))]
    if len(members) == 1 and not outline.frozen.isdisjoint(in_order):
        members = [[path for path in in_order if path in outline.frozen or path in inner.places]]
    pairs = zip(members, inner.groups, strict=True)
    return [ParamGroup(own, inner.name, last.lr, options, None, inner.changing) for own, options in pairs]


def require_same_options(group: ParamGroup, options: ByPath, count: int) -> None:
    """torch.optim would take them from the dict, as a scheduler left them."""
    # A loop may set the rate before each update, or after it.
    ours, earlier = (group.options_at(max(count - back, 0)) for back in (0, 1))
    idle = {"lr": callable(group.lr) and not count, "decoupled_weight_decay": not ours.get("weight_decay")}
    names = [x for x in ours if not (idle.get(x) or x in group.changing or x in _HOW_IT_RUNS)]
    for path, theirs in ((path, options[path]) for path in group.paths if path in options):
        # Old versions of torch lack `maximize`, so it tells only if it is there.
        odd = (ours.keys() ^ theirs.keys()) & _TELLING | (theirs.keys() - ours.keys()) & {"maximize"}
        if odd and len(ours.keys() & theirs.keys()) > 1:  # A dict made by hand may list just the rate.
            raise ValueError(
                f"the state dict's group for {path!r} {'lacks' if min(odd) in ours else 'has'} the option "
                f"{min(odd)!r}, so another optimizer than {group.name} wrote it. Go on with that one, in "
                "ps.optim.from_torch if need be. To take over its moments on purpose, pass new_options=True"
            )
        for name in (name for name in names if name in theirs):
            if not any(is_same(theirs[name], own[name]) for own in (ours, earlier)):
                option = f"{name}={_plain(theirs[name])}"
                raise ValueError(
                    f"the state dict has {option} for {path!r}, but after {count} updates this {group.name} "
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


def entries_of(state_dict: Any, ours: Sequence[ParamGroup], outline: Outline) -> tuple[ByPath, ByPath]:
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


def _paths_numbered(theirs: Sequence[Any], ours: Sequence[ParamGroup], outline: Outline) -> Iterable[str]:
    members = [outline.paths] if len(theirs) == 1 else [group.paths for group in ours]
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
