"""Which weights the tensor axis splits: as the user says, or Megatron's way, as their shapes suggest."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, TypeAlias

from purescale.layout.blocks import repeated_blocks
from purescale.layout.split import Shape, Split
from purescale.trees.outline import Outline, ancestors
from purescale.trees.selectors import select_names

TensorPlan: TypeAlias = Mapping[Any, Split | None]
"""By selector."""
_TORCH = "torch.nn.modules"
_EMBEDDING, _CONVOLUTION = f"{_TORCH}.sparse.Embedding", f"{_TORCH}.conv._ConvNd"


@dataclass(eq=False)
class _Matrix:
    name: str
    inputs: int
    outputs: int
    output_dim: int
    adapters: list["_Matrix"] = field(default_factory=list)
    """Pairs of thin matrices that lie beside it, as LoRA's do."""


def tensor_splits(outline: Outline, plan: TensorPlan | None, sizes: Mapping[str, int]) -> dict[str, Split]:
    """By first name. A bias is split if its weight's outputs are."""
    if plan is not None and "tensor" not in sizes:
        raise ValueError("tensor_plan= needs a mesh with a tensor axis, such as backend.mesh(tensor=2)")
    if plan is None and sizes.get("tensor", 1) == 1:
        return {}
    output_dims = _output_dims(outline)
    if plan is None:
        found = _automatic(outline, output_dims)
        chosen: dict[str, Split | None] = {
            name: x for name, x in found if outline.shape(name)[x.dim] >= sizes["tensor"]
        }
    else:
        chosen = _selected(outline, plan)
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
    is_pair = name.endswith("weight") and bias in outline.structure.positions
    return (
        bias if is_pair and len(size := outline.shape(bias)) == 1 and size[0] in outline.shape(name) else None
    )


def _output_dims(outline: Outline) -> dict[str, int]:
    """A class stores its matrices transposed if any of their biases shows that, as with GPT-2's Conv1D."""
    classes, shown = dict(outline.structure.modules), {}
    kinds = {name: classes.get(name.rpartition(".")[0], name) for name in outline.structure.positions}
    for name, kind in kinds.items():
        if (bias := _bias_of(outline, name)) and outline.shape(bias) != outline.shape(name)[:1]:
            shown[kind] = 1
    return {name: shown.get(kind, 0) for name, kind in kinds.items()}


def _automatic(outline: Outline, output_dims: Mapping[str, int]) -> Iterator[tuple[str, Split]]:
    classes, matrices, tables, stacks = dict(outline.structure.modules), [], [], []
    block_of = {  # A layer is not its own block.
        name: block
        for block in repeated_blocks(outline)
        for name in outline.names_within[block]
        if block != name.rpartition(".")[0]
    }
    for name in sorted(outline.structure.positions, key=outline.structure.positions.__getitem__):
        shape, kinds = outline.shape(name), classes.get(name.rpartition(".")[0], ())
        if not outline.dtype(name).is_floating_point or min(shape[:2], default=1) == 1:
            continue
        if _EMBEDDING in kinds and len(shape) == 2:
            tables.append(name)
        elif (
            _CONVOLUTION in kinds and len(shape) > 2 and name not in block_of and "Transpose" not in kinds[0]
        ):
            yield name, Split(0)
        elif len(shape) == 3 and _CONVOLUTION not in kinds:
            stacks.append(name)
        elif len(shape) == 2 and name in outline.names_of and "bias" not in name.rpartition(".")[2]:
            dim = output_dims[name]
            matrices.append(_Matrix(name, shape[1 - dim], shape[dim], dim))
    widths = {matrix.inputs for matrix in matrices}
    # The others, such as relative positions' biases, are small and are read for each pair of positions.
    yield from ((name, Split(0)) for name in tables if outline.shape(name)[1] in widths or not widths)
    for _, siblings in groupby(stacks, lambda name: name.rpartition(".")[0]):
        yield from _experts({name: outline.shape(name) for name in siblings}, widths)
    declared, matrices = dict(outline.structure.tensor_styles), _with_adapters(matrices)
    sizes = Counter(block_of.get(matrix.name) for matrix in matrices)
    # A block of one matrix is a layer of a plain stack, and pairs with its neighbours.
    for _, block in groupby(matrices, lambda x: key if sizes[key := block_of.get(x.name)] > 1 else None):
        for columns, row in _pairs(list(block), declared):
            for column in columns:
                is_fused = row and len(columns) == 1 and declared.get(column.name) != "colwise"
                split = Split(
                    column.output_dim, _parts(column.outputs, row.inputs) if row and is_fused else 1
                )
                yield column.name, split
                yield from ((up.name, split._replace(dim=up.output_dim)) for up in column.adapters[1::2])
            yield from ((x.name, Split(1 - x.output_dim)) for x in ([row, *row.adapters[::2]] if row else []))


def _experts(shapes: Mapping[str, Shape], widths: set[int]) -> Iterator[tuple[str, Split]]:
    """Stacked matrices of one module, the last of which reads the others' results. Each expert is split."""
    *ups, (down, last) = shapes.items()
    for dim, other in (1, 2), (2, 1):  # That of the outputs, and that of the inputs.
        if ups and last[dim] in widths and all((x[0], x[other]) == (last[0], last[dim]) for _, x in ups):
            yield from ((name, Split(dim, _parts(shape[dim], last[other]))) for name, shape in ups)
            yield down, Split(other)
            return


def _with_adapters(matrices: list[_Matrix]) -> list[_Matrix]:
    kept: list[_Matrix] = []
    rest = matrices[::-1]
    while rest:
        matrix = rest.pop()
        if kept and rest and _is_adapter(kept[-1], matrix, rest[-1]):
            kept[-1].adapters += [matrix, rest.pop()]
        else:
            kept.append(matrix)
    return kept


def _is_adapter(host: _Matrix, down: _Matrix, up: _Matrix) -> bool:
    is_thin = down.outputs == up.inputs < min(_shape(host))
    return (
        is_thin and (down.inputs, up.outputs) == _shape(host) and _nearness(down, up) >= host.name.count(".")
    )


def _pairs(
    block: list[_Matrix], declared: Mapping[str, str]
) -> Iterator[tuple[list[_Matrix], _Matrix | None]]:
    """Matrices that read one input are split by outputs, and the one that reads their result by inputs."""
    styled = [matrix for matrix in block if matrix.name in declared]
    for _, group in groupby(styled, lambda x: x.name.rsplit(".", 2)[0]):
        siblings = list(group)
        rows = [matrix for matrix in siblings if "rowwise" in declared[matrix.name]]
        yield [matrix for matrix in siblings if matrix not in rows], rows.pop() if rows else None
        yield from (([], row) for row in rows)
    rest, columns = [matrix for matrix in block if matrix not in styled], list[_Matrix]()
    for matrix, following in zip(rest, [*rest[1:], None], strict=False):
        if columns and _reads_result(matrix, columns, following):
            yield columns, matrix
            columns = []
        elif (
            columns
            and matrix.inputs != columns[0].inputs
            and matrix.outputs not in [x.outputs for x in columns]
        ):
            yield columns, None
            columns = [matrix]
        else:
            columns.append(matrix)
    yield columns, None


def _reads_result(matrix: _Matrix, columns: list[_Matrix], following: _Matrix | None) -> bool:
    width, outputs = columns[0].inputs, [column.outputs for column in columns]
    if matrix.inputs != width:
        return any(size == matrix.inputs or (len(columns) == 1 and size > matrix.inputs) for size in outputs)
    # It may as well be one more reader of the input. Keys and values come in twos, of one shape.
    has_twin = following is not None and _shape(following) == _shape(matrix)
    has_twin = has_twin and _nearness(matrix, following) >= _nearness(matrix, columns[-1])
    is_fused = (sum(outputs) >= 3 * width or (len(columns) == 1 and outputs[0] > width)) and not has_twin
    return matrix.outputs == width and (len(columns) >= 3 or is_fused or following is None)


def _shape(matrix: _Matrix) -> tuple[int, int]:
    return matrix.inputs, matrix.outputs


def _nearness(matrix: _Matrix, other: _Matrix | None) -> int:
    """How many modules hold both."""
    return len({*ancestors(matrix.name)} & {*ancestors(other.name if other else "")})


def _parts(outputs: int, read: int) -> int | tuple[int, ...]:
    """Those of a fused matrix, if the next one reads so many: equal, or queries, keys and values."""
    if outputs <= read:
        return 1
    if not outputs % read:
        return outputs // read
    keys, odd = divmod(outputs - read, 2)
    return 1 if odd else (read, keys, keys)
