"""Importing transformers, and its private names. tests/real_models compares their effects with its own."""

import copy
import re
from collections.abc import Collection
from importlib import import_module
from typing import Any

import torch

from purescale.modules import meta_parameters

USED_CONVERSIONS = "_weight_conversions"
MEAN_RESIZERS = "_init_added_embeddings_weights_with_mean", "_init_added_lm_head_bias_with_mean"


def transformers(submodule: str = "") -> Any:
    try:
        version = import_module("transformers").__version__
    except ModuleNotFoundError as error:
        raise ImportError(
            f"Hugging Face models need transformers: pip install 'purescale[hub]' ({error})"
        ) from None
    if int(version.partition(".")[0]) < 5:
        raise ImportError(f"Hugging Face models need transformers 5 or newer, not {version}")
    return import_module(f"transformers.{submodule}" if submodule else "transformers")


def construct(cls: Any, config: Any, **options: Any) -> Any:
    """A model with meta parameters, in the types that `from_pretrained` gives. No public call does that."""
    build = cls.from_config if hasattr(cls, "from_config") else cls._from_config
    with meta_parameters():
        model = build(copy.deepcopy(config), **options)
    for glob, dtype in model._get_dtype_plan(model.config.dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if re.search(glob.replace("*", ".*"), name) and tensor.is_floating_point():
                tensor.data = tensor.data.to(dtype)
    return model


def initialise(model: Any, module: torch.nn.Module) -> None:
    """Run the model's initialiser on one module inside it. The public method runs on them all, once."""
    model._init_weights(module)


def never_saved(model: Any) -> Collection[str]:
    return model._keys_to_ignore_on_save or ()


def may_be_missing(model: Any) -> Collection[str]:
    """Regexes."""
    return model._keys_to_ignore_on_load_missing or ()
