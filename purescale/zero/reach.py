"""Which parameters the loss has reached, on this rank and on any. The hosts know, so no GPU is waited for."""

from collections.abc import Sequence
from itertools import compress

from torch import Tensor

from purescale.comm import Backend
from purescale.comm.agreement import on_any_rank
from purescale.comm.scope import refuse
from purescale.zero.graphs import leaves_behind
from purescale.zero.workspace import Workspace


class Reach:
    """For one call, or one update of an asynchronous stage."""

    def __init__(self, space: Workspace) -> None:
        self._space = space
        self.missing = set(space.trainable)
        """This rank's trainable parameters that have no gradient yet."""
        self.is_astray = False
        """Whether a loss was computed that should have reached some."""
        self.may_differ = False
        """Whether some peer is missing any."""
        self.is_complete = False
        """Whether the ranks already know what they have reached, and that it is something."""

    def note(self, loss: Tensor) -> None:
        """A loss is to be differentiated. If it reaches no weight, is that a slip or a skipped batch?

        It is a skipped batch if it is made of `torch.zeros((), requires_grad=True)`, or is a constant
        although earlier batches' losses were not.
        """
        if len(self.missing) == len(self._space.trainable) and not self.is_astray:
            is_dummy = all(type(leaf) is Tensor and leaf.numel() == 1 for leaf in leaves_behind([loss]))
            self.is_astray = not (is_dummy and (loss.requires_grad or self._space.has_reached))

    def unused(self, ask_devices: bool) -> frozenset[str]:
        """This device's parameters that no rank reached. It raises if a loss has reached none at all."""
        space, layout = self._space, self._space.layout
        if self.may_differ:
            self._share(space.peers, space.trainable)
        is_alone = layout.size("pipe") == 1
        if self.is_complete or (is_alone and len(self.missing) < len(space.trainable)):
            space.has_reached = True
        elif ask_devices and (is_alone or space.has_ties or not space.has_reached):
            self.require_any()
        return frozenset(self.missing)

    def require_any(self) -> None:
        """Refuse a loss that reached no weight on any device. All call it, and so learn of tied weights."""
        space, paths = self._space, sorted(self._space.layout.outline.trainable)
        has_any = self._share(space.pipe, paths)
        if paths and self.is_astray and not has_any:
            raise nothing_reached(paths[0])
        space.has_reached |= has_any

    def _share(self, peers: Backend, paths: Sequence[str]) -> bool:
        reached = set(self._space.trainable) - self.missing
        claims = [self.is_astray, *(path in reached for path in paths)]
        self.is_astray, *found = on_any_rank(peers, claims, "parameters reached")
        self.missing.difference_update(compress(paths, found))
        return any(found)


def nothing_reached(example: str) -> ValueError:
    return ValueError(
        f"the loss depends on no parameter, not even {example!r}. Compute it from the weights that it is "
        "given: write apply(params, x), not model(x), and leave out detach(), item() and torch.no_grad()"
    )


def refuse_stray_backward(what: str) -> None:
    refuse(
        f"a .backward() inside the loss reached {what}, and would add a gradient on the side. "
        "Add that term to the loss instead. For a gradient that the loss uses, write "
        "(g,) = torch.autograd.grad(y, x, retain_graph=True)"
    )
