"""Looking through autograd's graph."""

from collections.abc import Iterable, Iterator

from torch.autograd.graph import Node


def nodes_behind(roots: Iterable[Node]) -> Iterator[Node]:
    """The roots and every node that they lead to, each once."""
    pending = list(dict.fromkeys(roots))
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                pending.append(child)


def refuse_reentrant(node: Node) -> None:
    """Autograd cannot see the weights inside a reentrant checkpoint, and may pass it by without a word."""
    if node.name() == "CheckpointFunctionBackward":
        raise ValueError("the loss uses a reentrant checkpoint; use ps.remat, or pass use_reentrant=False")
