"""What Hugging Face's models need. Nothing here imports transformers."""

import copy
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from purescale.modules.blueprint import Blueprint
from purescale.modules.private import (
    CHECKPOINT_FUNCTION,
    FORWARD_HOOKS,
    IGNORED_ON_LOAD,
    INPUT_GRADIENT_HOOK,
    USE_KERNELS,
)
from purescale.trees.params import Structure

_OWN_CONFIG = "_config_before_remat"


def take_over_checkpointing(blueprint: Blueprint, checkpoint: Any) -> None:
    """Have layers whose gradient checkpointing is on call `checkpoint(fn, *args, **kwargs)`."""
    if not any(CHECKPOINT_FUNCTION in part.attributes for part in blueprint.parts):
        return
    for part in blueprint.parts:
        if CHECKPOINT_FUNCTION in part.attributes:
            part.attributes[CHECKPOINT_FUNCTION] = checkpoint
        # Only reentrant checkpoints need this hook. It fails under torch.func, and wastes a backward.
        hooks = part.attributes.get(FORWARD_HOOKS, {})
        for handle, hook in list(hooks.items()):
            if getattr(hook, "__name__", None) == INPUT_GRADIENT_HOOK:
                del hooks[handle]


def prepare_for_remat(blueprint: Blueprint, numbers: frozenset[int]) -> None:
    """Keep these parts from being recomputed twice, and keys and values from being cached by default."""
    configs: dict[int, Any] = {}
    for number, part in enumerate(blueprint.parts):
        if number in numbers and CHECKPOINT_FUNCTION in part.attributes:
            part.attributes["gradient_checkpointing"] = False
        config = part.attributes.get("config")
        if _comes_from(config, "transformers.configuration_utils") and getattr(config, "use_cache", False):
            part.attributes[_OWN_CONFIG] = config
            part.attributes["config"] = configs.setdefault(id(config), copy.copy(config))
            part.attributes["config"].use_cache = False


def restore_configs(modules: Iterable[nn.Module]) -> None:
    """Give a clone the model's own configs back, so that `save_pretrained` does not turn the cache off."""
    for state in map(vars, modules):
        if _OWN_CONFIG in state:
            state["config"] = state.pop(_OWN_CONFIG)


def keep_kernels(modules: Iterable[nn.Module]) -> None:
    """Keep a clone's `train` from choosing kernels anew. That fails on meta, and reaches shared functions."""
    for state in map(vars, modules):
        if USE_KERNELS in state:
            state[USE_KERNELS] = False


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


def is_cache(value: object) -> bool:
    """Whether the value is a cache of keys and values, or a layer of one. Running a block appends to it."""
    return _comes_from(value, "transformers.cache_utils")


def _comes_from(value: object, module: str) -> bool:
    return any(cls.__module__ == module for cls in type(value).__mro__)
