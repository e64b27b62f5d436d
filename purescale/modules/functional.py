"""`functional`: from a module to a function and its parameters."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from purescale.modules import batch_norm, compilation, huggingface, mixtures, quantised
from purescale.modules.apply import Apply
from purescale.modules.cloner import Cloner, Tensors, Transform
from purescale.modules.experts import expect_dispatch
from purescale.modules.naming import by_path, named_modules
from purescale.modules.original import Original
from purescale.modules.own_buffers import OwnBuffers
from purescale.modules.parameters import require_separate_memory
from purescale.modules.precision import follow_precision
from purescale.modules.remat import recompute_modules
from purescale.modules.selective import Policy, checked_policy
from purescale.modules.snapshot import Snapshot
from purescale.modules.units import UnitBoundaries
from purescale.trees.outline import Outline, ancestors, outline_of, without_wrappers
from purescale.trees.params import Params, class_name
from purescale.trees.selectors import Selector, select_parameters, select_parts


def functional(
    module: nn.Module,
    *,
    remat: "Selector | None" = None,
    remat_policy: Policy = "full",
    compile: "Selector | bool" = False,
    compile_options: Mapping[str, Any] | None = None,
    frozen: "Selector | None" = None,
    buffers: Tensors | None = None,
) -> tuple[Apply, Params]:
    """Split a module into a pure function and its parameters: `apply(params, x)` is `module(x)`.

    The module is never written to. `params` shares its memory, and holds a tied weight once. `apply` has the
    module's structure, hooks and training mode as they are now, and no reference to its parameters.

    Args:
        module: Any initialised module but TorchScript. A Hugging Face model's own gradient checkpointing is
            taken over.
        remat: Selects submodules whose activations are recomputed in backward.
        remat_policy: "selective" keeps the results of their matrix products and attention.
        compile: Selects submodules for `torch.compile`. True selects the repeated blocks.
        compile_options: Its keyword arguments. Without `fullgraph`, a graph break gives a warning.
        frozen: Selects parameters that are never trained, besides those that need no gradient.
        buffers: Values in place of some of the module's buffers, such as those that are on the meta device.

    Example:
        >>> model, x = nn.Linear(3, 2), torch.randn(4, 3)
        >>> apply, params = ps.functional(model)
        >>> torch.equal(apply(params, x), model(x))
        True
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"functional takes an nn.Module, not {type(module).__name__}")
    params = parameters_of(module)
    outline = outline_of(params)[0]
    if frozen is not None:
        outline = outline.freeze(select_parameters(frozen, outline, role="frozen"))
        params = Params.tree_unflatten(outline.structure, params.values())

    require_separate_memory(module)
    snapshot, parts = Snapshot(module), list(named_modules(module).values())
    recomputed = frozenset() if remat is None else _select_modules(remat, outline, snapshot, "remat")
    options = compilation.already_compiled(module, snapshot)
    options |= dict.fromkeys(_to_compile(compile, compile_options, outline, snapshot), compile_options or {})
    compiled = compilation.compiled_modules(options, snapshot, outline)
    # What to keep of a compiled module is chosen among its graph's operations.
    within = recomputed.intersection(compiled if checked_policy(remat_policy) == "selective" else ())
    transforms: tuple[Transform, ...] = (
        *quantised.transforms_for(module, parts),
        *batch_norm.transforms_for(snapshot),
        *mixtures.transforms_for(snapshot, outline),
        *huggingface.transforms_for(parts, recomputed, bool(compile)),
        partial(compilation.compile_modules, compiled, within),
        UnitBoundaries(),
        partial(recompute_modules, recomputed - within, remat_policy),
        follow_precision,
        partial(expect_dispatch, outline),
    )
    buffers = _buffers_of(module, buffers or {})
    own, original = OwnBuffers(snapshot.submodules[0].cls.__name__, buffers), Original(parts)
    cloner = Cloner(snapshot, original, outline, buffers, own, transforms, recomputed, frozenset(compiled))
    return Apply(cloner), params


def _to_compile(
    selector: "Selector | bool", options: Mapping[str, Any] | None, outline: Outline, snapshot: Snapshot
) -> list[int]:
    if selector is False or selector is None:
        if options:
            raise ValueError("compile_options has no effect without compile=True or a selector")
        return []
    torch.compile(**(options or {}))  # It names an option that it does not know.
    if selector is True:
        return sorted(snapshot.numbers[x] for x in compilation.called_blocks(snapshot, outline) or [""])
    return sorted(_select_modules(selector, outline, snapshot, "compile"))


def _buffers_of(module: nn.Module, given: Tensors) -> dict[str, Tensor]:
    own = by_path(module.named_buffers())
    for name, value in given.items():
        if name not in own:
            raise ValueError(f"the module has no buffer {name!r}")
        if not isinstance(value, Tensor) or value.shape != own[name].shape:
            raise ValueError(f"buffer {name!r} must be a tensor of shape {tuple(own[name].shape)}")
    given = {**huggingface.unfilled_token_backups(own), **given}
    return {name: given.get(name, buffer).detach() for name, buffer in own.items()}


def parameters_of(module: nn.Module) -> Params:
    named = by_path(module.named_parameters(remove_duplicate=False))
    for name, tensor in (*named.items(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name!r} has no shape yet. Run the lazy module once before calling functional")
    own = Params(named, frozen=[name for name, parameter in named.items() if not parameter.requires_grad])
    modules = tuple(
        (path, tuple(map(class_name, type(part).__mro__[:-1])))
        for path, part in named_modules(module, remove_duplicate=False).items()
    )
    kept = own.structure.select(map(without_wrappers, huggingface.kept_in_float32(module))).names
    styles = huggingface.tensor_styles(module)
    structure = replace(own.structure, modules=modules, full_precision=frozenset(kept), tensor_styles=styles)
    return Params.tree_unflatten(structure, [p.detach() for p in own.values()])


def _select_modules(selector: Selector, outline: Outline, snapshot: Snapshot, role: str) -> frozenset[int]:
    """The outermost: recomputing inside what is recomputed would run it a third time."""
    paths = select_parts(selector, outline, role=role)
    if others := sorted(paths - snapshot.numbers.keys()):
        raise ValueError(f"{role} selects the parameter {others[0]!r}; select the module that holds it")
    if idle := sorted(path for path in paths if not snapshot.submodules[snapshot.numbers[path]].is_called):
        raise ValueError(f"{role} selects {idle[0]!r}, a container that is never called; select its children")
    return frozenset(snapshot.numbers[path] for path in paths if paths.isdisjoint(ancestors(path)))
