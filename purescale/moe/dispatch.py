"""Sparse dispatch and combine: sort the tokens by expert, send them to its rank, and bring them back."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import optree
import torch
from torch import Tensor

from purescale.comm import Backend
from purescale.comm.backend import local_backend
from purescale.moe.routing import NOWHERE, Routing, count_choices
from purescale.trees.dry import IS_DRY
from purescale.trees.private import outside_graphs

Tree = TypeVar("Tree")


class ExpertCounts(list[int]):
    """The rows of each of a rank's experts. `first` is the number of the first among all experts."""

    first: int


@outside_graphs
def run_experts(
    fn: Callable[[Tree, Tensor, list[int]], Tensor],
    params: Tree,
    x: Tensor,
    routing: Routing,
    backend: Backend | None = None,
) -> Tensor:
    """For each token, the weighted sum of its experts' outputs: zeros if it has none.

    Time and memory are linear in the tokens, and reading the counts is the one host sync. All ranks along the
    `expert` axis must call this together, even those with no tokens, and use the result in their loss.

    Args:
        fn: `fn(params, rows, counts)` runs this rank's experts, of which the i-th takes the next `counts[i]`
            rows, and returns one row for each. Write it with `grouped_linear` or `one_by_one`.
        params: Any pytree of tensors that stack this rank's experts along dim 0.
        x: Shape (..., width).
        routing: What a router made of logits of shape (..., experts).
        backend: A mesh. Position i of n on its `expert` axis holds the i-th n-th of the experts. With no such
            axis, this rank holds them all.

    Example:
        >>> routing = ps.moe.top_k(torch.eye(2), k=1, normalize=True)
        >>> experts = ps.moe.one_by_one(torch.mul)
        >>> ps.moe.run_experts(experts, torch.tensor([2.0, 5.0]), torch.ones(2, 1), routing).tolist()
        [[2.0], [5.0]]
    """
    axis = local_backend(x.device) if backend is None else backend.along("expert")
    count, k = len(routing.load), routing.experts.shape[-1]
    if routing.experts.shape[:-1] != x.shape[:-1] or routing.weights.shape != routing.experts.shape:
        raise ValueError(
            f"Tokens of shape {tuple(x.shape)} need experts and weights of shape {(*x.shape[:-1], k)}, "
            f"but the routing has {tuple(routing.experts.shape)} and {tuple(routing.weights.shape)}."
        )
    leaves = _stacked_leaves(params, count, axis.size)
    slots = routing.experts.flatten()
    table = _all_gather_counts(slots, count, x.requires_grad and torch.is_grad_enabled(), axis)
    held = count // axis.size
    first = axis.rank * held
    arriving = [row[first : first + held] for row in table]  # from each rank, for each expert here
    sent = [sum(table[axis.rank][start : start + held]) for start in range(0, count, held)]
    received, by_expert = list(map(sum, arriving)), list(zip(*arriving, strict=True))
    order = slots.argsort(stable=True)[len(slots) - sum(sent) :]

    rows = x.reshape(-1, x.shape[-1]).index_select(0, order // k)
    if len({row[-1] for row in table}) > 1:  # Only some ranks' tokens need a gradient, but all must help.
        rows = _depending_on(rows, [routing.weights, *leaves])
    if axis.size > 1:
        rows = _transpose_blocks(axis.all_to_all(rows, in_rows=sent, out_rows=received), arriving)
    counts = ExpertCounts(map(sum, by_expert))
    counts.first = first
    outputs = fn(params, rows, counts)
    if not isinstance(outputs, Tensor) or outputs.ndim != 2 or len(outputs) != len(rows):
        found = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else type(outputs).__name__
        raise ValueError(f"The experts must return one tensor of shape ({len(rows)}, width), not {found}.")
    if not len(rows):
        outputs = _depending_on(outputs, [rows, *leaves])
    if axis.size > 1:
        outputs = axis.all_to_all(_transpose_blocks(outputs, by_expert), in_rows=received, out_rows=sent)

    # Adding into each token's row takes atomics on a GPU, so a checkpointed rerun could route otherwise.
    width = outputs.shape[1]
    slotted = outputs.new_zeros(len(slots), width).index_put_((order,), outputs)
    weighted = slotted.view(*routing.weights.shape, width) * routing.weights[..., None]
    return weighted.sum(-2).to(outputs.dtype)


def one_by_one(fn: Callable[[Tree, Tensor], Tensor]) -> Callable[[Tree, Tensor, list[int]], Tensor]:
    """Make `fn(one_experts_params, rows)` into a function for `run_experts`. It may be given no rows.

    Example:
        >>> ps.moe.one_by_one(torch.mul)(torch.tensor([2.0, 5.0]), torch.ones(3), [2, 1])
        tensor([2., 2., 5.])
    """

    def grouped(params: Tree, rows: Tensor, counts: list[int]) -> Tensor:
        leaves, structure = optree.tree_flatten(cast(Any, params))
        # Indexing would give each expert a gradient the size of the whole stack.
        slices = [leaf.unbind() for leaf in leaves]
        experts = [structure.unflatten([each[i] for each in slices]) for i in range(len(counts))]
        return torch.cat(list(map(fn, cast(list[Tree], experts), rows.split(counts))))

    return grouped


def share(count: int, ranks: int) -> int:
    """How many of `count` experts each of `ranks` holds."""
    if count % ranks:
        lower = count - count % ranks
        counts = " or ".join(str(each) for each in (lower, lower + ranks) if each)
        sizes = ", ".join(str(size) for size in range(1, count + 1) if count % size == 0)
        raise ValueError(
            f"{count} experts do not divide over an expert axis of {ranks} ranks. "
            f"Use {counts} experts, or an axis of one of these sizes: {sizes}."
        )
    return count // ranks


def _stacked_leaves(params: Any, count: int, ranks: int) -> list[Tensor]:
    held = share(count, ranks)
    paths, leaves, _ = optree.tree_flatten_with_path(params)
    for path, leaf in zip(paths, leaves, strict=True):
        if not isinstance(leaf, Tensor) or leaf.shape[:1] != (held,):
            found = f"has shape {tuple(leaf.shape)}" if isinstance(leaf, Tensor) else "is not a tensor"
            raise ValueError(
                f"With {count} experts on an expert axis of size {ranks}, a rank holds {held} along dim 0, "
                f"but the parameter {'.'.join(map(str, path))!r} {found}. Pass the mesh that was given to "
                "ps.shard, whose experts= must select every stacked parameter, and not the gate."
            )
    return leaves


def _all_gather_counts(slots: Tensor, count: int, needs_gradient: bool, axis: Backend) -> list[list[int]]:
    """For each rank: its rows for each expert, those for none that exists, and `needs_gradient`."""
    counts = count_choices(slots.masked_fill((slots < NOWHERE) | (slots >= count), count), count + 1)
    own = torch.cat([counts, slots.new_full([1], needs_gradient)])
    table: list[list[int]] = axis.all_gather(own[None], even=True).tolist()
    if IS_DRY.get():
        each, more = divmod(len(slots), count)
        return [[each + 1] * more + [each] * (count - more) + [0, needs_gradient]] * axis.size
    for rank, row in enumerate(table):
        if row[count]:
            raise ValueError(
                f"The routing of rank {axis.group.ranks[rank]} names experts that do not exist: "
                f"they must be 0 to {count - 1}, or -1 for none."
            )
    return table


def _transpose_blocks(rows: Tensor, sizes: Sequence[Sequence[int]]) -> Tensor:
    """Blocks of `sizes[i][j]` rows that lie in order of (i, j), put in order of (j, i)."""
    columns = len(sizes[0])
    if 1 in (len(sizes), columns):
        return rows
    blocks = rows.split([size for row in sizes for size in row])
    return torch.cat([block for column in range(columns) for block in blocks[column::columns]])


def _depending_on(x: Tensor, anchors: Sequence[Tensor]) -> Tensor:
    """`x`, on the way to `anchors` in the graph, so that backward runs the collectives next to it."""
    return cast(Tensor, _Depend.apply(x, *anchors))  # type: ignore[no-untyped-call]


class _Depend(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, *anchors: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.anchors = len(inputs) - 1

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * ctx.anchors

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Tensor) -> Tensor:
        return tangent
