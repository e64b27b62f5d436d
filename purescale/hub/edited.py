"""The `init` of `meta_pretrained`. It follows what is done to the model since: wrapping, resizing, peft."""

import copy
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from purescale.hub.private import MEAN_RESIZERS, initialise, transformers
from purescale.modules.huggingface import unfilled_token_backups
from purescale.modules.private import IS_INITIALISED
from purescale.sharding.shard import Init
from purescale.trees.generators import fold_key, seeded
from purescale.trees.outline import Outline, ancestors

_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_BEYOND_A_LAYER = ("modules_to_save", "modules_to_tie", "trainable_token_indices", "layer_replication")
_FROM_MEAN, _HAD_ADAPTER = "new_tokens_start_at_mean", "had_adapter_loaded"


class EditedModel:
    """An `init` that knows each parameter by what it is, since wrappers change the names."""

    def __init__(self, model: Any, init: Init) -> None:
        self._model, self._init = model, init
        self._first_names = {parameter: name for name, parameter in model.named_parameters()}
        self._shapes = {name: x.shape for name, x in model.named_parameters(remove_duplicate=False)}
        self._now = dict(model.named_parameters(remove_duplicate=False))
        model.register_load_state_dict_pre_hook(_make_room)
        vars(model).update({name: partial(_start_at_mean, name) for name in MEAN_RESIZERS})

    def check(self, outline: Outline, unfilled: Collection[str]) -> None:
        self._now = dict(self._model.named_parameters(remove_duplicate=False))
        was_unloaded = hasattr(self._model, _HAD_ADAPTER) and not hasattr(self._model, "peft_config")
        is_merged = any(vars(module).get("merged_adapters") for module in self._model.modules())
        new = (
            x for name, x in self._now.items() if x not in self._first_names and not self._is_resized(name)
        )
        if unfilled and (
            was_unloaded or is_merged or any(x.is_meta and IS_INITIALISED in vars(x) for x in new)
        ):
            raise ValueError(
                "an adapter was merged or loaded into meta weights, which keep no values. Load it with "
                "peft.PeftModel.from_pretrained, and merge it only into a model that transformers has loaded"
            )
        if unfilled and hasattr(self._model, "peft_config"):
            _require_whole_in_layers(self._model)
        for path in sorted(unfilled):
            self._source(path, 0)

    def with_seed(self, seed: int) -> Init:
        return partial(self, seed=seed)

    def __call__(
        self, path: str, meta: Tensor, generator: torch.Generator, seed: int | None = None
    ) -> Tensor:
        return self._source(path, generator.initial_seed() if seed is None else seed)(meta)

    def _source(self, path: str, seed: int) -> Callable[[Tensor], Tensor]:
        parts = path.split(".")
        for name in filter(self._now.__contains__, (".".join(parts[at:]) for at in range(len(parts)))):
            if (original := re.sub(r"\.modules_to_save\.[^.]+", ".original_module", name)) != name:
                return self._source(original, seed)
            for layer in ancestors(name) if hasattr(self._model, "peft_config") else ():
                if _is_adapted(self._model.get_submodule(layer)):
                    return partial(self._adapted, layer, name, seed)
            if self._now[name] in self._first_names or self._is_resized(name):
                return partial(self._pretrained, name, seed)
        raise ValueError(
            f"{path!r} is on the meta device, but is not one of the parameters that meta_pretrained gave. "
            "Give it values before ps.shard"
        )

    def _is_resized(self, name: str) -> bool:
        old, new = self._shapes.get(_PEFT_WRAPPERS.sub("", name)), self._now[name].shape
        words = getattr(self._model.config.get_text_config(), "vocab_size", None)
        return old is not None and old != new == (words, *old[1:])

    def _pretrained(self, name: str, seed: int, meta: Tensor) -> Tensor:
        first = self._first_names.get(self._now[name]) or _PEFT_WRAPPERS.sub("", name)
        generator = torch.Generator().manual_seed(key := fold_key(seed, first))
        if not self._is_resized(name):
            return self._init(first, meta, generator)
        old = self._init(first, meta.new_empty(self._shapes[first]), generator)
        added = old.new_zeros(max(len(meta) - len(old), 0), *old.shape[1:])
        if any(_FROM_MEAN in vars(module) for module in self._model.modules()):
            # In float64, so that a resumed run has the same base with any number of threads.
            added += sum(rows.double().sum(0) for rows in old.split(1024)) / len(old)
        elif added.dim() == 2:
            with seeded(key, "cpu"):
                initialise(self._model, nn.Embedding.from_pretrained(added))
        return torch.cat([old[: len(meta)], added])

    def _adapted(self, path: str, name: str, seed: int, meta: Tensor) -> Tensor:
        """peft adapts this one layer again, on real weights. DoRA reads those, and PiSSA changes them."""
        layer, names = self._model.get_submodule(path), {x: name for name, x in self._now.items()}
        real: dict[int, Any] = {
            id(x): nn.Parameter(self._pretrained(names[x], seed, x.to(meta.dtype)))
            for x in layer.get_base_layer().parameters()
            if x.is_meta
        }
        base = copy.deepcopy(layer.get_base_layer(), real)
        if hasattr(layer, "token_indices"):  # Trainable tokens start from their rows.
            rows = layer.token_indices.get(name.rpartition(".")[2])
            return base.get_parameter(name.rpartition(".")[2]) if rows is None else base.weight[rows]  # type: ignore[no-any-return]
        holder = base
        for part in reversed(path.split(".")):
            holder, inner = nn.Module(), holder
            holder.add_module(part, inner)
        adapters = {part for own in layer.state_dict() for part in own.split(".")}
        with seeded(fold_key(seed, path), "cpu"), warnings.catch_warnings(action="ignore"):
            for adapter in filter(adapters.__contains__, self._model.peft_config):
                config = copy.copy(self._model.peft_config[adapter])
                vars(config).update(dict.fromkeys(vars(config).keys() & _BEYOND_A_LAYER))
                import_module("peft").inject_adapter_in_model(config, holder, adapter)
        return holder.get_parameter(name).detach()  # type: ignore[no-any-return]


def _is_adapted(layer: nn.Module) -> bool:
    return hasattr(type(layer), "get_base_layer")  # peft's wrappers pass on what their class lacks.


def _require_whole_in_layers(model: Any) -> None:
    """`EditedModel` makes one layer's parameters again, but no buffers and nothing that layers share."""
    tuners = import_module("peft.mapping").PEFT_TYPE_TO_TUNER_MAPPING
    kinds = [config.peft_type for config in model.peft_config.values() if config.peft_type in tuners]
    buffers = dict(model.named_buffers())
    lost = [
        f"its buffer {name!r}" for name, x in (buffers | unfilled_token_backups(buffers)).items() if x.is_meta
    ]
    lost += [f"what {kind.value} shares among layers" for kind in kinds if tuners[kind].uses_shared_state]
    if lost:
        raise ValueError(
            f"this adapter cannot start on a meta model, where peft drops the values of {lost[0]}. "
            "Load the model with transformers, add the adapter, then call ps.functional and ps.shard"
        )


def _start_at_mean(method: str, old: Any, new: nn.Module, *args: Any) -> None:
    """transformers' own way to start new tokens cannot read meta weights. A bound model has real ones."""
    if old.weight.is_meta:
        vars(old)[_FROM_MEAN] = vars(new)[_FROM_MEAN] = True
    else:
        getattr(transformers().PreTrainedModel, method)(None, old, new, *args)


def _make_room(model: nn.Module, state: Mapping[str, Any], prefix: str, options: Any, *_: Any) -> None:
    """torch would drop what is loaded into a meta parameter, such as a trained adapter."""
    unfilled = [(name, x) for name, x in model.named_parameters(remove_duplicate=False) if x.is_meta]
    if unfilled and hasattr(model, "peft_config"):
        vars(model)[_HAD_ADAPTER] = True
        if options.get("assign_to_params_buffers"):
            raise ValueError("peft would move this adapter to the meta device: pass low_cpu_mem_usage=False")
    for name, x in unfilled:
        if x.is_meta and prefix + name in state:
            torch.utils.swap_tensors(x, nn.Parameter(torch.empty_like(x, device="cpu"), x.requires_grad))
