"""`meta_pretrained` and `from_pretrained`: from a model's name to its weights, one at a time."""

import copy
import inspect
import json
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from purescale.comm.agreement import raising_together
from purescale.comm.backend import Backend
from purescale.files import local_path
from purescale.hub.conversions import DTYPES, as_the_model_names
from purescale.hub.edited import EditedModel
from purescale.hub.initialiser import OwnInitialiser
from purescale.hub.private import construct, may_be_missing, never_saved, transformers
from purescale.hub.stored import Stored, list_tensors, read_index
from purescale.hub.weight_files import WeightFiles
from purescale.modules import Apply, functional
from purescale.modules.functional import parameters_of
from purescale.modules.huggingface import obsolete_names
from purescale.sharding import shard
from purescale.sharding.shard import Init
from purescale.trees.outline import outline_of
from purescale.trees.selectors import Selector, select_parameters

if TYPE_CHECKING:
    from purescale.sharding.shard import ShardedTree

_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
_MODEL_OPTIONS = ("attn_implementation", "dtype", "experts_implementation")


def from_pretrained(source: Any, backend: Backend | None, **options: Any) -> "tuple[Apply, ShardedTree]":
    """A Hugging Face model as a function and this rank's part of its weights. Every rank calls it.

    It is `meta_pretrained`, `functional` and `shard`, and an error on one rank is raised on all. The model is
    in evaluation mode, as in transformers: train `apply.with_training(True)`.

    Args:
        source: As for `meta_pretrained`.
        backend: A backend or mesh, or None for one rank.
        **options: Those of `shard` and `functional`, such as `zero=` and `remat=`. The rest go to
            `meta_pretrained`.

    Example:
        >>> from transformers import GPT2Config, GPT2Model
        >>> GPT2Model(GPT2Config(n_embd=2, n_head=1, n_layer=1)).save_pretrained("tiny")
        >>> apply, params = ps.from_pretrained("tiny", None, zero=3)
        >>> apply
        Apply(GPT2Model)
    """
    for_shard, for_functional = (
        _take(options, inspect.signature(fn).parameters) for fn in (shard, functional)
    )

    def prepare() -> tuple[Apply, Any, Init]:
        model, init = meta_pretrained(source, **options)
        return *functional(model, **for_functional), init

    together = partial(raising_together, backend, prepare, kinds=[ImportError]) if backend else prepare
    apply, params, init = together()
    return apply, shard(params, backend, init=init, **for_shard)


def meta_pretrained(
    source: Any, cls: Any = None, *, fresh: "Selector | None" = None, **config: Any
) -> tuple[Any, Init]:
    """A Hugging Face model with meta parameters, and the `init` with which `shard` fills them.

    Its ties, buffers, types, mode and generation config are those that transformers' `from_pretrained` gives.
    `init` reads one parameter at a time, also if the model has since been wrapped, has had its token
    embeddings resized, or has been given adapters by peft.

    Args:
        source: A name on the hub or a folder, with safetensors files. Or a config, to start from scratch.
        cls: A model class or an auto class. By default the one that was saved. With another, a head that the
            files lack is initialised, with a warning.
        fresh: Selects parameters that get the model's own initialiser, whatever the files hold.
        **config: `dtype`, `attn_implementation`, `experts_implementation`, `trust_remote_code`, the hub's
            `revision`, `subfolder`, `token`, `cache_dir` and `local_files_only`, and changes to the config.

    Raises:
        ImportError: Without transformers.
        ValueError: Naming the tensor, if one is missing, misshapen or quantised.

    Example:
        >>> from transformers import AutoModel, GPT2Config
        >>> model, init = ps.meta_pretrained(GPT2Config(n_embd=2, n_head=1, n_layer=1), AutoModel)
        >>> params = ps.shard(ps.functional(model)[1], None, init=init)
        >>> ps.unshard(params, None)["ln_f.weight"]
        tensor([1., 1.])
    """
    hf = transformers()
    hub, options = _take(config, _HUB_OPTIONS), _take(config, _MODEL_OPTIONS)
    trust = {"trust_remote_code": config.pop("trust_remote_code", False)}
    if from_scratch := isinstance(source, hf.PreTrainedConfig):
        settings, stored = copy.deepcopy(source), {}
        unknown = [key for key in config if not hasattr(settings, key)]
        settings.update(config)
    else:
        source = str(path := local_path(source))
        if not path.is_dir() and (path.exists() or len(path.parts) > 2 or path.is_absolute()):
            raise FileNotFoundError(f"{source} is neither a folder nor a name on the hub")
        if (path / "adapter_config.json").exists() and not (path / "config.json").exists():
            raise ValueError(
                f"{source} holds only an adapter: load its base, then peft.PeftModel.from_pretrained"
            )
        reader = getattr(cls, "config_class", None) or hf.AutoConfig
        hub_and_trust = hub | (trust if reader is hf.AutoConfig else {})
        settings, unused = reader.from_pretrained(
            source, return_unused_kwargs=True, **hub_and_trust, **config
        )
        unknown, settings.name_or_path = [key for key in config if key in unused], source
        if getattr(settings, "quantization_config", None) or "quantization_config" in config:
            raise ValueError(
                f"{source} is quantised, or is to be, and such weights cannot start on meta. Load the "
                "unquantised model; for QLoRA, load it with transformers, then call functional and shard"
            )
        stored = _stored_tensors(source, hub)
    if unknown:
        raise TypeError(f"{unknown[0]!r} is neither an option nor a setting of {type(settings).__name__}")
    cls = cls or _saved_class(settings)
    if options.get("dtype") in (None, "auto"):
        floating = (DTYPES[x.dtype] for x in stored.values() if x.is_floating and not x.is_narrow)
        options["dtype"] = settings.dtype or next(floating, torch.get_default_dtype())
    build = partial(construct, cls, settings, **options, **(trust if hasattr(cls, "from_config") else {}))
    model, init = build(), OwnInitialiser(build)
    if from_scratch:
        return model, EditedModel(model, init)
    if model.eval().can_generate():
        _read_generation_config(model, source, hub)
    return model, EditedModel(model, _weight_files(model, source, stored, fresh, init))


def _take(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _saved_class(config: Any) -> Any:
    hf, (name, *_) = transformers(), config.architectures or [""]
    autos = [auto for auto, code in getattr(config, "auto_map", {}).items() if str(code).endswith(f".{name}")]
    if cls := next(filter(None, (getattr(hf, each, None) for each in (name, *autos) if each)), None):
        return cls
    raise ValueError(
        f"the config names no class of transformers ({name!r}): pass one, such as cls=AutoModelForCausalLM"
    )


def _stored_tensors(source: str, hub: dict[str, Any]) -> dict[str, Stored]:
    fetch = partial(transformers("utils").cached_file, source, **hub)
    for name in ("model.safetensors", "model.safetensors.index.json"):
        if found := fetch(name, _raise_exceptions_for_missing_entries=False):
            if name.endswith(".json") and not os.path.isdir(source):
                for shard_name in sorted(set(read_index(Path(found)).values())):
                    fetch(shard_name)
            return list_tensors(Path(found).absolute())
    raise ValueError(f"{source} has no model.safetensors. Convert other formats with save_pretrained")


def _read_generation_config(model: Any, source: str, hub: dict[str, Any]) -> None:
    cls, fetch = transformers().GenerationConfig, partial(transformers("utils").cached_file, source, **hub)
    if fetch("generation_config.json", _raise_exceptions_for_missing_entries=False):
        model.generation_config = cls.from_pretrained(source, **hub)
    else:  # Older models keep these settings in the config's file, and the config drops them.
        model.generation_config = cls.from_model_config(json.loads(Path(fetch("config.json")).read_bytes()))


def _weight_files(
    model: Any, source: str, stored: Mapping[str, Stored], fresh: "Selector | None", init: Init
) -> Init:
    """Match the files to the model, and read its buffers."""
    tensors = as_the_model_names(model, stored)
    _untie_what_differs(model, tensors)
    outline, state = outline_of(parameters_of(model))[0], model.state_dict(keep_vars=True)
    chosen = frozenset() if fresh is None else select_parameters(fresh, outline, role="fresh")
    kept = [names for path, names in outline.names_of.items() if path not in chosen]
    weights = {name: tensors[name] for names in kept for name in names if name in tensors}
    missing = [names[0] for names in kept if weights.keys().isdisjoint(names)]
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in state}
    missing += [name for name in buffers if name not in tensors and not name.endswith("num_batches_tracked")]
    is_obsolete = obsolete_names(outline.structure)
    unused = [x.key for name, x in tensors.items() if name not in state and not is_obsolete(x.key)]
    _report(model, source, missing, unused)
    for name, tensor in weights.items():
        if tensor.shape != state[name].shape:
            raise ValueError(
                f"{name!r} has shape {tuple(state[name].shape)}, but {tensor.shape} in {source}. "
                "Keep the saved config, or select it with fresh="
            )
    read = WeightFiles(source, tensors, unused, None)
    for name in buffers.keys() & tensors.keys():
        buffers[name].copy_(read(name, buffers[name], torch.Generator()))
    files = WeightFiles(source, weights, unused, init)
    files.check(outline)
    return files


def _untie_what_differs(model: Any, tensors: dict[str, Stored]) -> None:
    """As transformers does: the configs of T5 1.1 and Flan-T5 ask for a tie that their files lack."""
    for target, origin in list(model.all_tied_weights_keys.items()):
        if target not in tensors or origin not in tensors:
            continue
        if tensors[target].shape == tensors[origin].shape and tensors[target].equals(tensors[origin]):
            del tensors[target]
        else:
            parent, _, attribute = target.rpartition(".")
            setattr(model.get_submodule(parent), attribute, copy.deepcopy(model.get_parameter(target)))
            del model.all_tied_weights_keys[target]


def _report(model: Any, source: str, missing: list[str], unused: list[str]) -> None:
    """Another class than the saved one may bring a head or a pooler, but no embedding or block."""
    excused = [*may_be_missing(model), *map(re.escape, never_saved(model))]
    missing = [name for name in missing if not any(re.search(pattern, name) for pattern in excused)]
    cls, base = type(model).__name__, "" if model.base_model is model else f"{model.base_model_prefix}."
    is_saved_class = cls in (model.config.architectures or ())
    for name in missing:
        if is_saved_class or (name.startswith(base) and re.search(r"\.\d+\.|embed", name)):
            raise ValueError(
                f"{name!r} of {cls} is missing from {source} ({len(missing)} in all; of its own tensors, "
                f"{len(unused)} are unused: {unused[:3]}). If it is meant to be new, select it with fresh="
            )
    if missing:
        warnings.warn(f"{source} lacks these of {cls}, so they are new: {missing}", stacklevel=4)
    if unused:
        warnings.warn(f"{cls} does not use {len(unused)} tensors of {source}: {unused[:8]}", stacklevel=4)
