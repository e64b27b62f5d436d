"""Choosing parts of a model from outside it: by regex on the path, by module class, or by predicate."""

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from purescale.trees.outline import Outline, ancestors
from purescale.trees.params import class_name

Selector: TypeAlias = str | re.Pattern[str] | type | Callable[..., bool] | Sequence["Selector"]


def select_names(selector: Selector, outline: Outline, *, role: str) -> set[str]:
    """The parameters' names that a selector matches, or whose modules it does. `role` names it in errors."""
    within = outline.names_within
    chosen: set[str] = set()
    for option in _options(selector, role):
        if isinstance(option, type):
            parts = _instances(option, outline)
        elif isinstance(option, re.Pattern):
            # An open-ended pattern such as "(?!.*lora).*" speaks of each parameter, not of whole modules.
            parts = {
                path
                for path in filter(option.fullmatch, within)
                if path in outline.structure.positions or (path and not option.fullmatch(f"{path}._"))
            }
        else:
            parts = _accepted_parameters(option, outline)
        found = {name for path in parts for name in within.get(path, ())}
        _require_match(found, option, outline.structure.positions, role)
        chosen |= found
    return chosen


def select_parameters(selector: Selector, outline: Outline, *, role: str) -> frozenset[str]:
    """The same by first names. A tied weight must be selected under all its names."""
    chosen = select_names(selector, outline, role=role)
    paths = frozenset(map(outline.first_name, chosen))
    for path in sorted(paths, key=outline.structure.positions.__getitem__):
        if left_out := [name for name in outline.names_of[path] if name not in chosen]:
            taken = next(name for name in outline.names_of[path] if name in chosen)
            raise ValueError(
                f"{role} splits the tied weight {path!r}: it selects {taken!r} but not {left_out[0]!r}. "
                "Select all of its names, or none"
            )
    return paths


def select_parts(selector: Selector, outline: Outline, *, role: str) -> frozenset[str]:
    """The paths of the modules (or subtrees) that a selector names; failing those, of the parameters."""
    modules, names = _module_paths(outline), outline.structure.positions
    chosen: set[str] = set()
    for option in _options(selector, role):
        if isinstance(option, type):
            found = _instances(option, outline)
        elif not isinstance(option, re.Pattern) and _takes_tensor(option):
            found = _accepted_parameters(option, outline)
        else:
            accepts = option.fullmatch if isinstance(option, re.Pattern) else option
            found = {path for path in modules if accepts(path)}
            found |= {name for name in names if accepts(name) and found.isdisjoint(ancestors(name))}
        _require_match(found, option, modules or names, role)
        chosen |= found
    return frozenset(chosen)


def _options(selector: Selector, role: str) -> list[re.Pattern[str] | type | Callable[..., bool]]:
    if isinstance(selector, str):
        try:
            return [re.compile(selector)]
        except re.error as error:
            raise ValueError(f"{role}: {selector!r} is not a regular expression ({error})") from None
    if isinstance(selector, re.Pattern) or callable(selector):
        return [selector]
    if isinstance(selector, list | tuple | set | frozenset) and selector:
        return [option for part in selector for option in _options(part, role)]
    raise TypeError(f"{role} must be a regex, a module class, a predicate or a list of them: {selector!r}")


def _module_paths(outline: Outline) -> list[str]:
    paths = [path for path, _ in outline.structure.modules]
    paths += [path for name in outline.structure.positions for path in ancestors(name)]
    return [path for path in dict.fromkeys(paths) if path]


def _instances(cls: type, outline: Outline) -> set[str]:
    name = class_name(cls)
    return {path for path, classes in outline.structure.modules if name in classes}


def _takes_tensor(predicate: Callable[..., bool]) -> bool:
    arguments = inspect.signature(predicate).parameters.values()
    return sum(a.default is a.empty and a.kind < a.VAR_POSITIONAL for a in arguments) == 2


def _accepted_parameters(predicate: Callable[..., bool], outline: Outline) -> set[str]:
    if _takes_tensor(predicate):
        return {name for name in outline.structure.positions if predicate(name, outline.meta(name))}
    return {name for name in outline.structure.positions if predicate(name)}


def _require_match(found: set[str], option: object, paths: Iterable[str], role: str) -> None:
    if found:
        return
    shown = repr(option.pattern) if isinstance(option, re.Pattern) else getattr(option, "__name__", option)
    examples = list(dict.fromkeys(re.sub(r"\b[0-9]+\b", "0", path) for path in paths))[:8]
    hint = "A regex must match a whole path. " if isinstance(option, re.Pattern) else ""
    raise ValueError(f"{role}: the selector {shown} matches nothing. {hint}Paths look like {examples}")
