"""Finding a model's repeated blocks, by which it is gathered, compiled, split and cut into stages."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable

from purescale.trees.outline import Outline, ancestors


def repeated_blocks(outline: Outline, within: str = "") -> frozenset[str]:
    """The outermost numbered parts that have a sibling of their class; failing those, the numbered ones.

    Single layers count only where no numbered part has parts of its own.
    """
    classes = dict(outline.structure.modules)
    parts = outline.names_within.keys() - outline.structure.positions.keys()
    parents = {_parent(path) for path in (*parts, *classes)}
    numbered = {path for path in parts if is_numbered(path) and within in ancestors(path)}
    stems = {path: re.sub(r"\d", "", path) for path in numbered}
    counts = Counter(stems.values())  # A lone name, such as "gpt2", is no number in a series.
    numbered = {path for path in numbered if counts[stems[path]] > 1 or path.rpartition(".")[2].isdigit()}
    numbered = numbered & parents or numbered
    families = defaultdict(list)
    for path in numbered:
        families[_parent(path), classes.get(path)].append(path)
    found = {path for family in families.values() if len(family) > 1 for path in family} or numbered

    # A ResNet's stages hold blocks, and differ in their shapes. Layers that hold experts do not differ.
    holders, stages = {holder for path in found for holder in ancestors(path)}, set[str]()
    for family in map(holders.intersection, families.values()):
        if len({_form(outline, path) for path in family}) == len(family) > 1:
            stages |= family
    return _outermost(found - _outermost(stages))


def is_numbered(path: str) -> bool:
    return path[-1:].isdigit()


def _outermost(paths: set[str]) -> frozenset[str]:
    return frozenset(path for path in paths if paths.isdisjoint(ancestors(path)))


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _form(outline: Outline, path: str) -> Hashable:
    return frozenset((name.removeprefix(path), outline.shape(name)) for name in outline.names_within[path])
