"""Training and evaluation mode, as transforms."""

from functools import partial

from torch import nn

from purescale.modules.cloner import Clone, Cloner, SetAttributes
from purescale.modules.private import USE_KERNELS
from purescale.modules.weights import Weight


def in_mode(cloner: Cloner, training: bool) -> Cloner:
    """Its clones are as `module.train(training)` would leave them."""
    parts = cloner.snapshot.submodules
    if any("train" in part.attributes or not _only_sets_modes(part.cls.train) for part in parts):
        return cloner.then(partial(_train, training))
    return cloner.then(SetAttributes({(number, "training"): training for number in range(len(parts))}))


def _only_sets_modes(train: object) -> bool:
    """transformers' own override also chooses kernels, which is left out."""
    return train is nn.Module.train or getattr(train, "__module__", None) == "transformers.modeling_utils"


def _train(training: bool, clone: Clone) -> None:
    """An override may do anything, such as freeze a part or merge an adapter. The call starts from there."""
    for state in map(vars, clone.modules):
        if USE_KERNELS in state:  # Choosing them anew would reach functions that the original shares.
            state[USE_KERNELS] = False
    clone.root.train(training)
    for weight in clone.tensors.values():
        if isinstance(weight, Weight) and weight._cell.is_touched:
            weight._cell.settle()
