"""What Hugging Face's models need. Nothing here imports transformers."""

import copy
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from purescale.modules import private
from purescale.modules.cloner import Clone, Cloner, SetAttributes, Tensors, Transform
from purescale.modules.remat import call_recomputed
from purescale.trees.outline import join
from purescale.trees.params import Structure


class _CacheOff(SetAttributes):
    """A cache would keep the keys and values of each recomputed block, and give each block its own graph."""


def transforms_for(parts: list[nn.Module], recomputed: frozenset[int], compiles: bool) -> Iterator[Transform]:
    """A model's own gradient checkpointing becomes `remat`."""
    states = dict(enumerate(map(vars, parts)))
    if layers := {n for n, state in states.items() if private.CHECKPOINT_FUNCTION in state}:
        yield SetAttributes({(n, private.CHECKPOINT_FUNCTION): call_recomputed for n in layers})
        yield SetAttributes({(n, "gradient_checkpointing"): False for n in layers & recomputed})
        yield partial(_drop_input_hooks, [n for n, state in states.items() if state[private.FORWARD_HOOKS]])
    if models := [n for n, part in enumerate(parts) if getattr(type(part), private.RECORDED_OUTPUTS, None)]:
        yield partial(_register_outputs, models)
    configs = {n: state["config"] for n, state in states.items() if _uses_cache(state.get("config"))}
    if configs and (recomputed or compiles):
        copies = {id(config): copy.copy(config) for config in configs.values()}
        for config in copies.values():
            config.use_cache = False
        yield _CacheOff({(n, "config"): copies[id(config)] for n, config in configs.items()})


def _drop_input_hooks(hooked: list[int], clone: Clone) -> None:
    """Only reentrant checkpoints need this hook. It fails under torch.func, and wastes a backward."""
    for number in hooked:
        hooks = vars(clone.modules[number])[private.FORWARD_HOOKS]
        for handle, hook in list(hooks.items()):
            if getattr(hook, "__name__", None) == private.INPUT_GRADIENT_HOOK:
                del hooks[handle]


def _register_outputs(models: list[int], clone: Clone) -> None:
    private.register_outputs([clone.modules[number] for number in models])


def _uses_cache(config: Any) -> bool:
    is_config = private.comes_from(config, "transformers.configuration_utils")
    return is_config and getattr(config, "use_cache", False)


def for_saving(cloner: Cloner) -> Cloner:
    """Its clones have the model's own configs, so that `save_pretrained` does not turn the cache off."""
    transforms = (x for x in cloner.transforms if not isinstance(x, _CacheOff))
    return replace(cloner, transforms=(*transforms, _back_up_tokens))


def without_adapters(cloner: Cloner) -> Cloner:
    """Its clones are as inside peft's `disable_adapter`."""
    parts = cloner.snapshot.submodules
    layers = [
        n for n, x in enumerate(parts) if isinstance(getattr(x.cls, "disable_adapters", None), property)
    ]
    if not layers or any(
        x.cls.__module__ == "peft.peft_model" and "prompt_encoder" in x.children for x in parts
    ):
        raise ValueError(
            "the module has no adapter layers of peft. To turn off a learnt prompt, make an apply inside "
            "its context: `with module.disable_adapter(): base, _ = ps.functional(module)`"
        )
    return cloner.then(SetAttributes({(n, private.ADAPTERS_ARE_OFF): True for n in layers}))


def unfilled_token_backups(buffers: Tensors) -> dict[str, Tensor]:
    """peft keeps trainable tokens' first rows only to undo a merge, so only a bound module needs them."""
    unfilled = {name: x for name, x in buffers.items() if x.is_meta and ".trainable_tokens_original." in name}
    return {name: torch.zeros_like(x, device="cpu") for name, x in unfilled.items()}


def _back_up_tokens(clone: Clone) -> None:
    """From the weights that a module is bound to. After a meta start no others were known."""
    for layer in cast(list[Any], clone.modules):
        if "token_indices" in vars(layer) and not vars(layer).get("merged_adapters", True):
            for adapter, rows in layer.token_indices.items():
                layer.trainable_tokens_original[adapter] = layer.get_base_layer().weight.detach()[rows]


def kept_in_float32(module: nn.Module) -> Iterator[str]:
    """The names of the parameters that the module, or one inside it, wants in full precision."""
    for path, part in module.named_modules():
        listed = [getattr(part, attribute, None) for attribute in private.KEPT_IN_FLOAT32]
        if globs := [glob for each in listed if isinstance(each, list | tuple | set) for glob in each]:
            pattern = re.compile(rf"(?<![^.])({'|'.join(globs).replace('*', '.*')})(?![^.])")
            names = dict(part.named_parameters(remove_duplicate=False))
            yield from (join(path, name) for name in names if pattern.search(name))


def tensor_styles(module: nn.Module) -> tuple[tuple[str, str], ...]:
    """The weights that the module's own tensor plan splits by columns or by rows, with its word for that."""
    plan = getattr(module, private.TENSOR_PLAN, None) or {}
    styles = ((path, plan.get(re.sub(r"\b\d+\b", "*", path), "")) for path, _ in module.named_modules())
    return tuple((f"{path}.weight", x) for path, x in styles if re.match("colwise|rowwise", str(x)))


def obsolete_names(structure: Structure) -> Callable[[str], bool]:
    """A test for stored names that the model's classes pass over, such as masks that were once buffers."""
    patterns: list[str] = []
    for name in {name for _, classes in structure.modules for name in classes}:
        home, _, cls = name.rpartition(".")
        if cls == "PreTrainedModel":
            patterns += [r"rotary_emb\.inv_freq$", r"\bposition_ids$"]
        patterns += getattr(getattr(sys.modules.get(home), cls, None), private.IGNORED_ON_LOAD, None) or ()
    # GPT-2's "attn.bias" must not also excuse a stray "c_attn.bias".
    return lambda key: any(re.search(rf"(?<![^.])(?:{pattern})", key) for pattern in patterns)
