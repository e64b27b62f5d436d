"""Megatron's splits for any model, as the shapes and the order of its matrices suggest."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby

from purescale.layout.blocks import repeated_blocks
from purescale.layout.split import Shape, Split
from purescale.trees.outline import Outline, ancestors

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


def automatic_plan(outline: Outline, output_dims: Mapping[str, int]) -> Iterator[tuple[str, Split]]:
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
            is_fused = len(columns) == 1 and declared.get(columns[0].name) != "colwise"
            for column in columns:
                parts = _parts(column.outputs, row.inputs) if row and is_fused else 1
                yield from ((x.name, Split(x.output_dim, parts)) for x in (column, *column.adapters[1::2]))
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
    is_near = _nearness(down, up) >= host.name.count(".")
    return is_thin and is_near and (down.inputs, up.outputs) == _shape(host)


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
        is_alike = any(matrix.outputs == column.outputs for column in columns)
        if columns and _reads_result(matrix, columns, following):
            yield columns, matrix
            columns = []
        elif columns and matrix.inputs != columns[0].inputs and not is_alike:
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
