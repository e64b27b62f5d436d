"""Which weights the tensor axis splits: the plan's selectors, with biases and ties."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from purescale.layout.automatic_plan import automatic_plan
from purescale.layout.split import Split
from purescale.trees.outline import Outline
from purescale.trees.selectors import select_names

TensorPlan: TypeAlias = Mapping[Any, Split | None]
"""By selector."""


def tensor_splits(outline: Outline, plan: TensorPlan | None, sizes: Mapping[str, int]) -> dict[str, Split]:
    """By first name. A bias is split if its weight's outputs are."""
    if plan is not None and "tensor" not in sizes:
        raise ValueError("tensor_plan= needs a mesh with a tensor axis, such as backend.mesh(tensor=2)")
    if plan is None and sizes.get("tensor", 1) == 1:
        return {}
    output_dims = _output_dims(outline)
    if plan is not None:
        chosen = _selected(outline, plan)
    else:
        found = automatic_plan(outline, output_dims)
        chosen = {name: x for name, x in found if outline.shape(name)[x.dim] >= sizes["tensor"]}
    for name, split in list(chosen.items()):
        if (bias := _bias_of(outline, name)) and bias not in chosen:
            is_along = split is not None and split.dim % len(outline.shape(name)) == output_dims[name]
            chosen[bias] = Split(0, split.parts) if split and is_along else None
    first: dict[str, str] = {}
    for name, split in chosen.items():
        other = first.setdefault(outline.first_name(name), name)
        if plan is not None and chosen[other] != split:
            raise ValueError(
                f"{other!r} and {name!r} are one tied weight, but tensor_plan gives them "
                f"{chosen[other]} and {split}. Give them one split"
            )
    return {path: split for path, name in first.items() if (split := chosen[name]) is not None}


def _selected(outline: Outline, plan: TensorPlan) -> dict[str, Split | None]:
    """Where two selectors name one parameter, the later holds."""
    if not isinstance(plan, Mapping):
        raise TypeError(f"tensor_plan maps selectors to ps.Split or None, and is not a {type(plan).__name__}")
    chosen: dict[str, Split | None] = {}
    for selector, split in plan.items():
        if not isinstance(split, Split | None):
            raise TypeError(f"tensor_plan gives {selector!r} {split!r}, which is neither a ps.Split nor None")
        names = select_names(selector, outline, role="tensor_plan")
        biases = {_bias_of(outline, name) for name in names}
        chosen = {name: x for name, x in chosen.items() if name not in biases}
        chosen |= {name: _checked(outline, name, split) for name in sorted(names - biases)}
    return chosen


def _checked(outline: Outline, name: str, split: Split | None) -> Split | None:
    if split is None:
        return None
    dim, parts, shape = *split, outline.shape(name)
    if not isinstance(dim, int) or not -len(shape) <= dim < len(shape):
        raise ValueError(f"{name!r} has the shape {shape}, so it cannot be split along dim {dim}")
    return Split(dim % len(shape), parts if isinstance(parts, int) else tuple(parts))


def _bias_of(outline: Outline, name: str) -> str | None:
    bias = f"{name.removesuffix('weight')}bias"
    if not name.endswith("weight") or bias not in outline.structure.positions:
        return None
    return bias if outline.shape(bias) in [(size,) for size in outline.shape(name)] else None


def _output_dims(outline: Outline) -> dict[str, int]:
    """A class stores its matrices transposed if any of their biases shows that, as with GPT-2's Conv1D."""
    classes, shown = dict(outline.structure.modules), {}
    kinds = {name: classes.get(name.rpartition(".")[0], name) for name in outline.structure.positions}
    for name, kind in kinds.items():
        if (bias := _bias_of(outline, name)) and outline.shape(bias) != outline.shape(name)[:1]:
            shown[kind] = 1
    return {name: shown.get(kind, 0) for name, kind in kinds.items()}
