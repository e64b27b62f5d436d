"""Losses and gradients over ranks and microbatches, with the gathering and reducing around them."""

from purescale.gradients.functions import evaluate, value_and_grad, with_weights
from purescale.gradients.mean import Mean
from purescale.gradients.microbatches import Microbatches

__all__ = ["Mean", "Microbatches", "evaluate", "value_and_grad", "with_weights"]
