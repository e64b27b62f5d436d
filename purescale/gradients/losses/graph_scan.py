"""What a look through a pass's whole graph finds. That takes time, so it is done once for each path."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.autograd.graph import Node

from purescale.gradients.losses.linearity import Dependence, is_users_own
from purescale.gradients.losses.nodes import operation_of
from purescale.gradients.losses.origins import note_on
from purescale.gradients.private import output_shape, saved
from purescale.modules.original import Original, read_original
from purescale.zero.graphs import leaves_behind, nodes_behind

_BY_FREQUENCY = (
    "an embedding with scale_grad_by_freq=True would count the tokens of each rank and microbatch apart. "
    "Turn that off, or pass local_statistics=True if that is what you want"
)
_OUT_OF_REACH = (
    "the loss calls batch norm in training where its statistics cannot be made to cover the whole batch. "
    "Call it in a method of a module that ps.functional was given, or pass local_statistics=True"
)


@dataclass
class GraphScan:
    problem: str | None = None
    statistics: Sequence[str | None] = ()
    """For each output, the statistic behind it that each microbatch would take over its own rows."""
    may_be_nonlinear: bool = False
    """Whether the next backward pass is to be watched for hooks and Functions that are not linear."""
    dependence: Dependence = Dependence.LINEAR


def scan_graph(
    outputs: Sequence[Tensor], *, has_hooks: bool, has_statistic: bool, is_local: bool
) -> GraphScan:
    graph = list(nodes_behind(x.grad_fn for x in outputs))
    return GraphScan(
        None if is_local else next(filter(None, map(_own_statistic, graph)), None),
        [statistic_behind(x) if has_statistic else None for x in outputs],
        may_be_nonlinear=has_hooks or any(map(is_users_own, graph)),
    )


def original_behind(outputs: Sequence[Tensor], originals: Iterable[Original]) -> str | None:
    """The problem, if a gradient would go to a weight of one of these modules."""
    leaves = set(map(id, leaves_behind(outputs)))
    names = (name for original in originals for weight, name in original.names().items() if weight in leaves)
    return next(map(read_original, names), None)


def statistic_behind(x: Tensor) -> str | None:
    notes = map(note_on, nodes_behind([x.grad_fn]))
    return next((note.statistic for note in notes if note and note.statistic), None)


def _own_statistic(node: Node) -> str | None:
    name = operation_of(node)
    if name in ("Embedding", "EmbeddingBag") and saved(node, "scale_grad_by_freq"):
        return _BY_FREQUENCY
    # Instance norms use this kernel too, on a batch of one.
    is_batch_norm = "BatchNorm" in name and saved(node, "training") and output_shape(node)[0] > 1
    return _OUT_OF_REACH if is_batch_norm else None
