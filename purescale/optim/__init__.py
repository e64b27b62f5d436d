"""Optimizers as pure functions, for plain and sharded trees alike.

An `Optimizer` is the face of a `Transform`, the one protocol, which chains and partitions follow too.
"""

from purescale.optim.adam import adam, adamw, nadam, rmsprop
from purescale.optim.clipping import clip_by_global_norm, clip_by_value
from purescale.optim.combinators import chain, partition
from purescale.optim.flatten_state import flatten_state, unflatten_state
from purescale.optim.from_torch import from_torch
from purescale.optim.lamb import lamb
from purescale.optim.loss_scale import LossScale, all_finite
from purescale.optim.muon import muon
from purescale.optim.optimizer import Optimizer
from purescale.optim.per_tensor import per_tensor
from purescale.optim.rates import cosine_decay, linear_decay, warmup, warmup_stable_decay
from purescale.optim.sgd import sgd
from purescale.optim.step import predict_weights, step

__all__ = [
    "LossScale",
    "Optimizer",
    "adam",
    "adamw",
    "all_finite",
    "chain",
    "clip_by_global_norm",
    "clip_by_value",
    "cosine_decay",
    "flatten_state",
    "from_torch",
    "lamb",
    "linear_decay",
    "muon",
    "nadam",
    "partition",
    "per_tensor",
    "predict_weights",
    "rmsprop",
    "sgd",
    "step",
    "unflatten_state",
    "warmup",
    "warmup_stable_decay",
]
