"""Training and evaluation mode, as transforms."""

from functools import partial

from torch import nn

from purescale.modules.cloner import Clone, Cloner, SetAttributes
from purescale.modules.private import USE_KERNELS
from purescale.modules.weights import Weight

# transformers' own override otherwise only chooses kernels.
_ONLY_SET_MODES = (nn.Module.__module__, "transformers.modeling_utils")


def in_mode(cloner: Cloner, training: bool) -> Cloner:
    """Its clones are as `module.train(training)` would leave them."""
    parts = cloner.snapshot.submodules
    if any("train" in x.attributes or x.cls.train.__module__ not in _ONLY_SET_MODES for x in parts):
        return cloner.then(partial(_train, training))
    return cloner.then(SetAttributes({(number, "training"): training for number in range(len(parts))}))


def _train(training: bool, clone: Clone) -> None:
    """An override may do anything, such as freeze a part or merge an adapter. The call starts from there."""
    for state in map(vars, clone.modules):
        if USE_KERNELS in state:  # Choosing them anew would reach functions that the original shares.
            state[USE_KERNELS] = False
    clone.root.train(training)
    for weight in clone.tensors.values():
        if isinstance(weight, Weight) and weight._cell.is_touched:
            weight._cell.settle()
