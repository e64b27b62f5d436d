"""Grouping parameters into units: what is gathered, used and freed together."""

import math
from collections import defaultdict
from collections.abc import Iterator

from purescale.layout.blocks import is_numbered, repeated_blocks
from purescale.trees.outline import Outline, ancestors, natural_order
from purescale.trees.selectors import Selector, select_parts

ROOT = ""
_LARGE = 2**20  # Elements. In a small model, a sixteenth of it counts as large.


def assign_units(outline: Outline, selector: Selector | None) -> dict[str, str]:
    """Each parameter's unit: the innermost selected part that holds it, else the root."""
    parts = (
        set(_default_units(outline)) if selector is None else select_parts(selector, outline, role="units")
    )
    unit_of = {
        name: next((part for part in reversed([*ancestors(name), name]) if part in parts), ROOT)
        for name in outline.structure.positions
    }
    members = defaultdict(set)
    for name, unit in unit_of.items():
        members[unit].add(outline.first_name(name))

    units = {}
    for path, names in outline.names_of.items():
        first, *others = sorted({unit_of[name] for name in names}, key=natural_order)
        # One module under several names is one unit.
        if all(members[other] == members[first] for other in others):
            units[path] = first
        elif selector is None:
            units[path] = ROOT
        else:
            places = " and ".join(f"{name!r} in {unit_of[name] or 'the root'!r}" for name in names)
            raise ValueError(
                f"units splits the tied weight {path!r}: it puts {places}. "
                "Select a part that holds all of its names, or none of them"
            )
    return units


def _default_units(outline: Outline) -> Iterator[str]:
    """Repeated blocks, and the other parts that are large or numbered."""
    blocks, total = repeated_blocks(outline), sum(map(math.prod, outline.shapes))
    opened = {ROOT, *(holder for block in blocks for holder in ancestors(block))}
    for path, names in outline.names_within.items():  # Each part comes before those that it holds.
        if path in opened or ancestors(path)[-1] not in opened:
            continue
        size = sum(math.prod(outline.shape(name)) for name in names)
        if is_numbered(path) and names != [path]:
            yield path
        elif 2 * size > total and any(name.count(".") > path.count(".") + 1 for name in names):
            opened.add(path)  # It only wraps the model.
        elif size >= min(_LARGE, total / 16):
            yield path
