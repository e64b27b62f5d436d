"""What Hugging Face's models need. Nothing here imports transformers."""

import copy
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from purescale.modules.cloner import Clone, Cloner, Tensors, Transform
from purescale.modules.private import (
    ADAPTERS_ARE_OFF,
    CHECKPOINT_FUNCTION,
    FORWARD_HOOKS,
    IGNORED_ON_LOAD,
    INPUT_GRADIENT_HOOK,
    KEPT_IN_FLOAT32,
    RECORDED_OUTPUTS,
    TENSOR_PLAN,
    USE_KERNELS,
    comes_from,
    register_outputs,
)
from purescale.modules.snapshot import Snapshot
from purescale.trees.outline import join
from purescale.trees.params import Structure


def transforms_for(
    snapshot: Snapshot, recomputed: frozenset[int], checkpoint: Any, compiles: bool
) -> Iterator[Transform]:
    """Layers whose gradient checkpointing is on will call `checkpoint(fn, *args, **kwargs)`."""
    states = [part.attributes for part in snapshot.submodules]
    if layers := [number for number, state in enumerate(states) if CHECKPOINT_FUNCTION in state]:
        hooked = [number for number, state in enumerate(states) if state.get(FORWARD_HOOKS)]
        yield partial(_take_over_checkpointing, layers, hooked, recomputed, checkpoint)
    if models := [
        n for n, part in enumerate(snapshot.submodules) if getattr(part.cls, RECORDED_OUTPUTS, None)
    ]:
        yield partial(_register_outputs, models)
    configs: dict[int, Any] = (
        {number: state.get("config") for number, state in enumerate(states)} if recomputed or compiles else {}
    )
    if cached := {number: config for number, config in configs.items() if _uses_cache(config)}:
        copies = {id(config): copy.copy(config) for config in cached.values()}
        for config in copies.values():
            config.use_cache = False
        yield partial(_turn_cache_off, {number: copies[id(config)] for number, config in cached.items()})


def _register_outputs(models: list[int], clone: Clone) -> None:
    register_outputs([clone.modules[number] for number in models])


def _take_over_checkpointing(
    layers: list[int], hooked: list[int], recomputed: frozenset[int], checkpoint: Any, clone: Clone
) -> None:
    for number in layers:
        state = vars(clone.modules[number])
        state[CHECKPOINT_FUNCTION] = checkpoint
        if number in recomputed:
            state["gradient_checkpointing"] = False
    for number in hooked:
        # Only reentrant checkpoints need this hook. It fails under torch.func, and wastes a backward.
        hooks = vars(clone.modules[number])[FORWARD_HOOKS]
        for handle, hook in list(hooks.items()):
            if getattr(hook, "__name__", None) == INPUT_GRADIENT_HOOK:
                del hooks[handle]


def _uses_cache(config: Any) -> bool:
    return comes_from(config, "transformers.configuration_utils") and getattr(config, "use_cache", False)


def _turn_cache_off(configs: dict[int, Any], clone: Clone) -> None:
    """A cache would keep the keys and values of each recomputed block, and give each block its own graph."""
    for number, config in configs.items():
        vars(clone.modules[number])["config"] = config


def restore_configs(clone: Clone) -> None:
    """Give a clone the model's own configs back, so that `save_pretrained` does not turn the cache off."""
    for part, module in zip(clone.snapshot.submodules, clone.modules, strict=True):
        if _uses_cache(config := part.attributes.get("config")):
            vars(module)["config"] = config


def keeps_only_modes(train: Any) -> bool:
    """Whether it is transformers' own override of `train`, which otherwise only chooses kernels."""
    return getattr(train, "__module__", None) == "transformers.modeling_utils"


def keep_kernels(modules: Iterable[nn.Module]) -> None:
    """Keep a clone's `train` from choosing kernels anew. That reaches shared functions."""
    for state in map(vars, modules):
        if USE_KERNELS in state:
            state[USE_KERNELS] = False


def without_adapters(cloner: Cloner) -> Cloner:
    """Its clones are as inside peft's `disable_adapter`."""
    states = [part.attributes for part in cloner.snapshot.submodules]
    switches = (getattr(part.cls, "disable_adapters", None) for part in cloner.snapshot.submodules)
    layers = [number for number, switch in enumerate(switches) if isinstance(switch, property)]
    configs = [config for state in states for config in state.get("peft_config", {}).values()]
    if not layers or any(config.is_prompt_learning for config in configs):
        raise ValueError(
            "the module has no adapter layers of peft. To turn off a learnt prompt, make an apply inside "
            "its context: `with module.disable_adapter(): base, _ = ps.functional(module)`"
        )
    return replace(cloner, transforms=(*cloner.transforms, partial(_turn_adapters_off, layers)))


def _turn_adapters_off(layers: list[int], clone: Clone) -> None:
    for number in layers:
        vars(clone.modules[number])[ADAPTERS_ARE_OFF] = True


def unfilled_token_backups(buffers: Tensors) -> dict[str, Tensor]:
    """peft keeps trainable tokens' first rows only to undo a merge, so only a bound module needs them."""
    unfilled = {name: x for name, x in buffers.items() if x.is_meta and ".trainable_tokens_original." in name}
    return {name: torch.zeros_like(x, device="cpu") for name, x in unfilled.items()}


def back_up_tokens(modules: Iterable[Any]) -> None:
    """From the weights that a module is bound to. After a meta start no others were known."""
    for layer in modules:
        if "token_indices" in vars(layer) and not vars(layer).get("merged_adapters", True):
            for adapter, rows in layer.token_indices.items():
                layer.trainable_tokens_original[adapter] = layer.get_base_layer().weight.detach()[rows]


def kept_in_float32(module: nn.Module) -> Iterator[str]:
    """The names of the parameters that the module, or one inside it, wants in full precision."""
    for path, part in module.named_modules():
        listed = [getattr(part, attribute, None) for attribute in KEPT_IN_FLOAT32]
        if globs := [glob for each in listed if isinstance(each, list | tuple | set) for glob in each]:
            pattern = re.compile(rf"(?<![^.])({'|'.join(globs).replace('*', '.*')})(?![^.])")
            names = dict(part.named_parameters(remove_duplicate=False))
            yield from (join(path, name) for name in names if pattern.search(name))


def tensor_styles(module: nn.Module) -> tuple[tuple[str, str], ...]:
    """The weights that the module's own tensor plan splits by columns or by rows, with its word for that."""
    plan = getattr(module, TENSOR_PLAN, None) or {}
    styles = ((path, plan.get(re.sub(r"\b\d+\b", "*", path), "")) for path, _ in module.named_modules())
    return tuple(
        (f"{path}.weight", style) for path, style in styles if re.match("colwise|rowwise", str(style))
    )


def obsolete_names(structure: Structure) -> Callable[[str], bool]:
    """A test for stored names that the model's classes pass over, such as masks that were once buffers."""
    patterns: list[str] = []
    for name in {name for _, classes in structure.modules for name in classes}:
        home, _, cls = name.rpartition(".")
        if cls == "PreTrainedModel":
            patterns += [r"rotary_emb\.inv_freq$", r"\bposition_ids$"]
        patterns += getattr(getattr(sys.modules.get(home), cls, None), IGNORED_ON_LOAD, None) or ()
    # GPT-2's "attn.bias" must not also excuse a stray "c_attn.bias".
    return lambda key: any(re.search(rf"(?<![^.])(?:{pattern})", key) for pattern in patterns)
