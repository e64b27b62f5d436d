"""Checking that a tree holds a module's parameters. Only metadata is read."""

from collections.abc import Mapping

from torch import Tensor

from purescale.layout.sharded import Sharded
from purescale.modules.weights import value_of
from purescale.trees.outline import Outline
from purescale.trees.params import Params


def weights_of(params: Mapping[str, Tensor], outline: Outline) -> dict[str, Tensor]:
    if isinstance(params, Sharded):
        raise TypeError(
            "these parameters are sharded. Pass them to a function from ps.value_and_grad, ps.evaluate or "
            "ps.with_weights (a second model as in grad_fn(params, batch, other)), or call ps.unshard"
        )
    if not isinstance(params, Mapping):
        raise TypeError(f"apply takes the parameters first, as a mapping, but got {type(params).__name__}")
    if isinstance(params, Params) and params.structure.names == outline.paths:
        values = params.loan.values if params.loan else map(value_of, params.tree_flatten()[0])
    else:
        values = map(value_of, _by_first_name(params, outline).values())
    weights = dict(zip(outline.paths, values, strict=True))
    shares = params.structure.share_shapes if isinstance(params, Params) else ()
    for (name, weight), shape in zip(weights.items(), outline.shapes, strict=True):
        if not isinstance(weight, Tensor):
            raise TypeError(f"parameter {name!r} must be a tensor, not {type(weight).__name__}")
        if weight.shape != shape and (shape, weight.shape) not in shares:
            raise ValueError(f"parameter {name!r} has shape {tuple(weight.shape)}; the module's is {shape}")
    return weights


def _by_first_name(params: Mapping[str, Tensor], outline: Outline) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for name in params.structure.positions if isinstance(params, Params) else params:
        if name not in outline.structure.positions:
            raise ValueError(f"the module has no parameter {name!r}")
        first_name = outline.first_name(name)
        if found.setdefault(first_name, params[name]) is not params[name]:
            raise ValueError(f"the tied weight {outline.names_of[first_name]} was given two values; give one")
    if missing := [name for name in outline.paths if name not in found]:
        raise ValueError(f"parameter {missing[0]!r} is missing ({len(missing)} in all)")
    return {name: found[name] for name in outline.paths}
