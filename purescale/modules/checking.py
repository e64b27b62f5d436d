"""Checking that a call's parameters and buffers are the module's. Only metadata is read."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from purescale.layout.sharded import Sharded
from purescale.modules.cloner import Cloner, Tensors
from purescale.modules.runner import ModuleCall
from purescale.modules.weights import value_of
from purescale.trees.outline import Outline, tensors_in
from purescale.trees.params import NO_ARRIVALS, Params, Structure


def checked_call(outline: Outline, params: Tensors, buffers: Tensors, inputs: Any) -> ModuleCall:
    if isinstance(params, Sharded):
        raise TypeError(
            "these parameters are sharded. Pass them to a function from ps.value_and_grad, ps.evaluate or "
            "ps.with_weights (a second model as in grad_fn(params, batch, other)), or call ps.unshard"
        )
    if not isinstance(params, Mapping):
        raise TypeError(f"apply takes the parameters first, as a mapping, but got {type(params).__name__}")
    structure, loan = (params.structure, params.loan) if isinstance(params, Params) else (_NO_STRUCTURE, None)
    if isinstance(params, Params) and structure.names == outline.paths:
        values = loan.values if loan else map(value_of, params.tree_flatten()[0])
    else:
        values = map(value_of, _in_order(params, outline))
    weights = dict(zip(outline.paths, values, strict=True))
    for (name, weight), shape in zip(weights.items(), outline.shapes, strict=True):
        if not isinstance(weight, Tensor):
            raise TypeError(f"parameter {name!r} must be a tensor, not {type(weight).__name__}")
        if weight.shape != shape and (shape, weight.shape) not in structure.share_shapes:
            raise ValueError(f"parameter {name!r} has shape {tuple(weight.shape)}; the module's is {shape}")
    device = _device_of(weights, buffers, inputs)
    arrivals = loan.arrivals if loan else NO_ARRIVALS
    return ModuleCall(weights, inputs, device, structure.precision, arrivals=arrivals)


_NO_STRUCTURE = Structure(())


def _in_order(params: Tensors, outline: Outline) -> list[Tensor]:
    found: dict[str, Tensor] = {}
    for name in params.structure.positions if isinstance(params, Params) else params:
        if name not in outline.structure.positions:
            raise ValueError(f"the module has no parameter {name!r}")
        first_name = outline.first_name(name)
        if found.setdefault(first_name, params[name]) is not params[name]:
            raise ValueError(f"the tied weight {outline.names_of[first_name]} was given two values; give one")
    if missing := [name for name in outline.paths if name not in found]:
        raise ValueError(f"parameter {missing[0]!r} is missing ({len(missing)} in all)")
    return [found[name] for name in outline.paths]


def _device_of(weights: Tensors, buffers: Tensors, inputs: Any) -> torch.device:
    """The weights', or else the inputs'. It is the meta device only if all of those are there."""
    unfilled = [name for name, weight in weights.items() if weight.is_meta]
    tensors = [*weights.values(), *(tensors_in(inputs) if unfilled or not weights else ())]
    device = next((x.device for x in tensors if not x.is_meta), None)
    if unfilled and device:
        raise ValueError(
            f"parameter {unfilled[0]!r} is on the meta device, and has no values. "
            "Fill it with ps.shard(params, backend, init=...)"
        )
    device = device or next((x.device for x in (*tensors, *buffers.values())), torch.device("cpu"))
    for name, buffer in buffers.items():
        if buffer.is_meta and device.type != "meta":
            raise ValueError(
                f"buffer {name!r} is on the meta device, and has no values. Build the module under "
                "`with ps.meta_parameters():`, or give it in ps.functional(module, buffers=...)"
            )
    return device


def checked_buffers(cloner: Cloner, buffers: Tensors) -> Tensors:
    if not isinstance(buffers, Mapping):
        raise TypeError(f"buffers must be a mapping like apply.buffers, not {type(buffers).__name__}")
    for name in cloner.buffers:
        if name not in buffers:
            raise ValueError(f"buffer {name!r} is missing; start from apply.buffers")
    for name, buffer in buffers.items():
        if name not in cloner.snapshot.buffer_names:
            raise ValueError(f"the module has no buffer {name!r}")
        if not isinstance(buffer, Tensor):
            raise TypeError(f"buffer {name!r} must be a tensor, not {type(buffer).__name__}")
    return buffers
