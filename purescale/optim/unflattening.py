"""From torch.optim's state dict to our state, in any layout."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import optree
import torch
from torch import Tensor

from purescale.comm import Backend
from purescale.optim.flattening import Field, ParamGroup, keyed_fields, param_groups
from purescale.optim.link import Link
from purescale.optim.optimizer import Optimizer, plan_for
from purescale.optim.rates import require
from purescale.optim.rule import Rule, is_built_in
from purescale.optim.slots import COUNT
from purescale.optim.source import Source
from purescale.optim.views import by_path
from purescale.trees.outline import Outline, PyTree
from purescale.trees.parts import describe
from purescale.trees.sharded import Sharded, local_pieces


def unflatten_state(
    opt: Optimizer,
    params: PyTree,
    state_dict: Mapping[str, Any] | None,
    backend: Backend | None = None,
    *,
    step: int | None = None,
    allow_missing: bool = False,
) -> PyTree:
    """The state in a dict of `flatten_state`, torch.optim or FairScale's OSS, laid out like `params`.

    With a backend, every rank calls it, and all but one may pass None. Hyperparameters come from `opt`, not
    from the dict. Parameters are matched by "param_names" if the groups have them, else by their order.

    Args:
        step: The number of updates so far. It is needed if the entries disagree about it, or if the rate is
            a function and the dict comes from an optimizer that keeps no count (SGD, Muon).
        allow_missing: Start a parameter with no entry from zero moments. torch writes none for one that
            never had a gradient.

    A missing, extra or misshapen entry raises ValueError, which names the parameter.
    """
    plan = plan_for(opt, params, backend)
    if step is not None:
        require("step", step)
    source = Source(state_dict, backend)
    outline = describe(params)
    groups = list(param_groups(plan.link, outline))
    entries = _entries(source.contents, groups, outline)
    count = _count(source, entries, groups) if step is None else step
    taken: set[tuple[str, str]] = set()

    def load(link: Link, fresh: PyTree, part: PyTree) -> PyTree:
        fields, treespec = keyed_fields(link, fresh, part, taken)
        if isinstance(link, Rule):
            taken.update((path, key) for key in link.torch_scalars(0) for path in fields[0].paths)
        # Before the first update, torch has no entries.
        optional = allow_missing or (isinstance(link, Rule) and not any(entries.values()))
        return treespec.unflatten(
            torch.full_like(field.value, count) if field.is_count else _read(field, entries, source, optional)
            for field in fields
        )

    state = opt.init(params)
    if not is_built_in(plan.link):
        # It is filled in place, and a user's init may return views of the parameters.
        state = optree.tree_map(lambda x: x.detach().clone() if isinstance(x, Tensor) else x, state)
    with torch.no_grad():
        state = plan.link.visit(state, plan.trainable(params), load)
    for path, entry in entries.items():
        if extra := [key for key in entry if (path, key) not in taken]:
            raise ValueError(
                f"the state dict has {extra[0]!r} for {path!r}, which this optimizer does not keep. "
                "Use the optimizer and options that wrote it"
            )
    return state


def _entries(state_dict: Any, groups: Sequence[ParamGroup], outline: Outline) -> dict[str, dict[str, Any]]:
    """What the dict holds for each trainable parameter."""
    numbers = dict(_numbers(state_dict["param_groups"], groups, outline))
    # Through JSON, the numbers come back as strings.
    saved = {str(number): entry for number, entry in state_dict["state"].items()}
    if stray := sorted(set(saved).difference(map(str, numbers.values()))):
        raise ValueError(f"the state dict has an entry {stray[0]}, which is in none of its param_groups")
    return {
        path: {
            key: value for key, value in saved.get(str(numbers.get(path)), {}).items() if value is not None
        }
        for path in outline.paths
        if path not in outline.frozen
    }


def _numbers(
    theirs: Sequence[Any], ours: Sequence[ParamGroup], outline: Outline
) -> Iterator[tuple[str, Any]]:
    if theirs and all("param_names" in group for group in theirs):
        for group in theirs:
            for name, number in zip(group["param_names"], group["params"], strict=True):
                if name not in outline.structure.positions:
                    raise ValueError(f"the state dict names {name!r}, which is not among the parameters")
                yield outline.first_name(name), number
        return
    members = [list(outline.paths)] if len(theirs) == 1 else [group.paths for group in ours]
    if len(theirs) != len(members):
        raise ValueError(
            f"the state dict has {len(theirs)} param_groups, but this optimizer has {len(ours)}. "
            "Make the same groups, in the same order, with ps.optim.partition"
        )
    for index, (group, paths) in enumerate(zip(theirs, members, strict=True)):
        if len(group["params"]) != len(paths):
            paths = [path for path in paths if path not in outline.frozen]
        if len(group["params"]) != len(paths):
            raise ValueError(
                f"group {index} of the state dict has {len(group['params'])} parameters, but here it has "
                f"{len(paths)} that train, from {paths[:1]} to {paths[-1:]}. Use the same model and groups"
            )
        yield from zip(paths, group["params"], strict=True)


def _count(source: Source, entries: dict[str, dict[str, Any]], groups: Sequence[ParamGroup]) -> int:
    counted = [path for rule, paths in groups if rule and rule.namesake_counts for path in paths]
    counts = {int(entries[path][COUNT]): path for path in counted if COUNT in entries.get(path, ())}
    if len(counts) > 1:
        (low, behind), (high, ahead) = min(counts.items()), max(counts.items())
        raise ValueError(
            f"{behind!r} has had {low} updates and {ahead!r} {high}, but all parameters share one count. "
            f"Pass step={high} to go on from there"
        )
    if counts or source.updates is not None:
        return int(next(iter(counts), source.updates))  # type: ignore[arg-type]
    if uncounted := [path for path in counted if entries.get(path)]:
        raise ValueError(f"the state dict has no {COUNT!r} for {uncounted[0]!r}. Was it this optimizer's?")
    has_moved = any(entries.values())
    for (rule, _), theirs in zip(groups, source.contents["param_groups"], strict=False):
        if rule and callable(rule.lr) and not rule.namesake_counts:
            at_start = math.isclose(theirs.get("lr", math.nan), rule.torch_options(0)["lr"])
            if has_moved or not at_start:
                raise ValueError(
                    f"torch keeps no count for {rule.name}, and your rate depends on it. "
                    "Pass step=, the number of updates so far"
                )
    return int(has_moved)


def _read(field: Field, entries: dict[str, dict[str, Any]], source: Source, optional: bool) -> PyTree:
    saved = {path: entries[path][field.key] for path in field.paths if field.key in entries[path]}
    if not optional and (missing := [path for path in field.paths if path not in saved]):
        hint = (
            "Use the same options" if entries[missing[0]] else "Pass allow_missing=True to start it at zero"
        )
        raise ValueError(f"the state dict has no {field.key!r} for {missing[0]!r}. {hint}")
    if field.is_tree:
        return _fill(field, saved, source)
    if not saved:
        return field.value
    value = saved[min(saved)]  # Each parameter's entry has a copy.
    if not isinstance(field.value, Tensor):
        return value
    return source.read(torch.as_tensor(value)).to(field.value.device, copy=True)


def _fill(field: Field, saved: dict[str, Any], source: Source) -> PyTree:
    tree = field.value
    if isinstance(tree, Sharded):
        shapes = {path: tree.layout.outline.shape(path) for path in saved}
        targets = {piece.path: (values, piece.start, piece.stop) for _, piece, values in local_pieces(tree)}
    else:
        shapes = {path: tuple(leaf.shape) for path, leaf in by_path(tree).items()}
        targets = {path: (leaf, 0, leaf.numel()) for path, leaf in by_path(tree).items()}
    # Sorted, since ranks may have registered their parameters in different orders.
    for path in sorted(saved):
        value = torch.as_tensor(saved[path])
        if tuple(value.shape) != shapes[path]:
            raise ValueError(
                f"the state dict's {field.key!r} for {path!r} has the shape {tuple(value.shape)}, not "
                f"{shapes[path]}. Are the parameters and groups in the order that wrote it?"
            )
        value = source.read(value)
        if path in targets:
            target, start, stop = targets[path]
            target.copy_(value.reshape(-1)[start:stop].view(target.shape))
    return tree
