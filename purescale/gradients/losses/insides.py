"""Signs, after the model's last layer, that a mean may not be one of a value for each row.

`(x * len(x)).mean()` and `x.sum().mean()` end in a mean, as a right loss does. Only a probe on more rows
tells them apart, and these signs spare other losses that call.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch.autograd.graph import Node

from purescale.gradients.losses.nodes import operation_of, reduces_first_dim
from purescale.gradients.losses.origins import NOTHING, Inside, note_on
from purescale.gradients.private import output_shape, saved

_LAYER_NODES = {"Mm", "Addmm", "Bmm", "Convolution", "Embedding", "_Tap"}
LAYERS = {"linear", "matmul", "mm", "addmm", "bmm", "einsum", "conv1d", "conv2d", "conv3d", "embedding"}
_POOLS = {"mean", "nanmean", "sum", "nansum", "var", "std", "amax", "amin", "logsumexp"}
_MOST_NODES = 64


def may_be_over_no_rows(means: Iterable[Node]) -> bool:
    """Whether a trace might find something `Inside` these."""
    found = list(dict.fromkeys(child for mean in means for child, _ in mean.next_functions if child))
    for node in found:
        name, children = operation_of(node), [child for child, _ in node.next_functions if child]
        if name in _LAYER_NODES or note_on(node) or not children:
            continue
        if not output_shape(node) or (name.lower() in _POOLS and reduces_first_dim(node)):
            return True
        if name in ("Mul", "Div") and len(children) == 1:
            factor = saved(node, "other" if node.next_functions[0][0] else "self")
            if not getattr(factor, "ndim", 0):
                return True
        found += [child for child in children if child not in found and len(found) < _MOST_NODES]
    return False


def pools_first_dim(name: str, args: Any, kwargs: Any) -> bool:
    """Whether the call of a traced function does."""
    if name not in _POOLS:
        return False
    dims = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else None))
    return 0 in (dims if isinstance(dims, Sequence) else [dims])


def merged(insides: Sequence[Inside]) -> Inside:
    return Inside(*map(frozenset.union, *insides)) if insides else NOTHING
