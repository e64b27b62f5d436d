"""Small questions about a node of autograd's graph."""

from torch import Size
from torch.autograd.graph import Node

from purescale.gradients.private import output_shape, saved

Edge = tuple[Node, int]
_VIEWS = {"Alias", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Select"}
SAME_VALUE = {"ToCopy", "Clone", "NanToNum", *_VIEWS}
_ARITHMETIC = {"Add", "Sub", "Rsub", "Mul", "Div", "Neg", *SAME_VALUE}


def operation_of(node: Node) -> str:
    """Such as "NllLoss", for the node NllLossBackward0."""
    return node.name().rstrip("0123456789").removesuffix("Backward")


def edges_of(node: Node) -> list[Edge | None]:
    """None stands for an operand that takes no gradient."""
    return [(child, number) if child else None for child, number in node.next_functions]


def input_shape(node: Node) -> Size:
    return next(output_shape(child, number) for child, number in node.next_functions if child is not None)


def reduces_first_dim(node: Node) -> bool:
    dims = saved(node, "dim")
    return not dims or not {0, -len(input_shape(node))}.isdisjoint(map(signed, dims))


def signed(number: int) -> int:
    """torch shows negative dims and indices as unsigned integers."""
    return number - 2**64 * (number >= 2**63)


def sources_of(node: Node, size: int, steps: int = 5) -> list[Node]:
    """The nodes whose `size` elements this one reads, directly or after a few steps of arithmetic."""
    found: list[Node] = []
    for child, number in node.next_functions:
        if child is not None and output_shape(child, number).numel() == size:
            is_step = steps > 1 and operation_of(child) in _ARITHMETIC
            found += sources_of(child, size, steps - 1) if is_step else [child]
    return found
