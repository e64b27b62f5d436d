"""`save_pretrained`: from sharded weights to a folder in the hub's layout, a parameter at a time."""

import copy
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from purescale.checkpoint.data_files import blocks_of
from purescale.checkpoint.model_files import into_files, model_writer
from purescale.checkpoint.storage import locate
from purescale.comm.agreement import raising_together
from purescale.comm.backend import Backend
from purescale.hub.adapters import adapter_paths, write_adapters
from purescale.hub.conversions import as_stored, saved_together
from purescale.hub.private import never_saved, transformers
from purescale.layout.sharded import Sharded, describe, take_part
from purescale.modules import Apply
from purescale.sharding import unshard
from purescale.trees.dtypes import cast_in_range
from purescale.trees.outline import Outline, PyTree
from purescale.trees.params import Params


def save_pretrained(
    folder: str | os.PathLike[str],
    apply: Apply,
    params: PyTree,
    backend: Backend | None,
    *,
    buffers: Mapping[str, Tensor] | None = None,
    dtype: torch.dtype | None = None,
    max_file_bytes: int = 5 * 10**9,
) -> None:
    """Write a Hugging Face model as its own `save_pretrained` would. Every rank calls it.

    The folder gets the config, the generation config, and safetensors files with the hub's names and a tied
    weight once. Rank 0 writes them, and holds one parameter at a time. The file that a loader looks for
    comes last. Of a peft model, only the adapters are gathered and written, in peft's format.

    Args:
        folder: A folder or URL that holds no model yet.
        apply: That of a transformers or peft model.
        params: Its parameters, in any layout.
        backend: The one that they are sharded over.
        buffers: Those that training returned, if it changes any.
        dtype: A floating type to round the parameters to, but for those that the model keeps in float32.
        max_file_bytes: A larger model is cut into several files, with an index.

    Example:
        >>> from transformers import AutoModel, GPT2Config
        >>> config = GPT2Config(n_embd=2, n_head=1, n_layer=1)
        >>> apply, params = ps.from_pretrained(config, None, cls=AutoModel)
        >>> ps.save_pretrained("tiny", apply, params, None)
        >>> AutoModel.from_pretrained("tiny").ln_f.weight.tolist()
        [1.0, 1.0]
    """

    def together(work: Callable[[], Any]) -> Any:
        return raising_together(backend, work, kinds=[ImportError]) if backend else work()

    def on_writer(work: Callable[..., Any], *args: Any) -> Any:
        return together(lambda: None if backend and backend.rank else work(*args))

    outline = describe(params)
    model = together(partial(_on_meta, apply, outline, buffers, dtype))
    if hasattr(model, "peft_config"):
        paths = together(partial(adapter_paths, model, outline))
        weights = _gathered(params, paths, backend)
        on_writer(lambda: write_adapters(locate(folder), model, weights, buffers or apply.buffers, dtype))
        return
    plan: _SavePlan = together(partial(_SavePlan, apply, model, outline, buffers, dtype, max_file_bytes))

    def append(write: Callable[..., None], group: list[str], keys: Iterable[str], weights: Any) -> None:
        tensors = plan.convert(group, weights)
        for key in keys:
            write(key, blocks_of(tensors[key]))

    with ExitStack() as stack:
        write = on_writer(
            lambda: stack.enter_context(model_writer(locate(folder), plan.files, _configs(model)))
        )
        for group, keys in groupby(chain(*plan.files.values()), plan.groups.__getitem__):
            on_writer(append, write, group, keys, _gathered(params, plan.paths(group), backend))
        on_writer(stack.close)


def _on_meta(apply: Apply, outline: Outline, buffers: Any, dtype: torch.dtype | None) -> Any:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating type such as torch.bfloat16, not {dtype!r}")
    return apply.bind({path: outline.meta(path) for path in outline.paths}, buffers)


class _SavePlan:
    """What goes where. All ranks make the same, from shapes alone."""

    def __init__(
        self,
        apply: Apply,
        model: Any,
        outline: Outline,
        buffers: Mapping[str, Tensor] | None,
        dtype: torch.dtype | None,
        max_file_bytes: int,
    ) -> None:
        self.model, self._outline, self._dtype = model, outline, dtype
        metas = {path: outline.meta(path) for path in outline.paths}
        if not isinstance(self.model, transformers().PreTrainedModel):
            raise TypeError(f"{apply} is no transformers model: use ps.save and ps.checkpoint.export")
        own, state = apply.buffers if buffers is None else buffers, self.model.state_dict(keep_vars=True)
        first_names = {id(buffer): name for name, buffer in self.model.named_buffers()}
        by_name = self.model.named_buffers(remove_duplicate=False)
        self._buffers = {name: own[first_names[id(buffer)]] for name, buffer in by_name}
        positions = outline.structure.positions
        ties = [
            (x, y) for x, y in self.model.all_tied_weights_keys.items() if x in positions and y in positions
        ]
        left_out = {x for x, y in ties if positions[x] == positions[y]}
        left_out |= set(never_saved(self.model)) - outline.trainable
        kept = {name: self._value(name, metas).detach() for name in state if name not in left_out}
        groups = saved_together(self.model, kept)
        # Some renames depend on which other names there are, so these are found for the whole model.
        whole, names = as_stored(self.model, kept), {id(tensor): name for name, tensor in kept.items()}
        self._keys = {names[id(tensor)]: key for key, tensor in whole.items() if id(tensor) in names}
        self.groups = {key: group for group in groups for key in self.convert(group, metas)}
        if strays := whole.keys() ^ self.groups.keys():
            raise ValueError(f"{min(strays)!r} cannot be written alone: use ps.unshard and apply.bind")
        self.files = into_files({key: whole[key] for key in self.groups}, max_file_bytes)
        floating = next(path for path in outline.paths if path not in outline.structure.full_precision)
        self.model.config = _saved_config(self.model, dtype or outline.dtype(floating))

    def paths(self, group: list[str]) -> frozenset[str]:
        return frozenset(self._outline.first_name(name) for name in group if name not in self._buffers)

    def convert(self, group: list[str], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if all(name in self._keys for name in group):
            return {self._keys[name]: self._value(name, weights) for name in group}
        return as_stored(self.model, {name: self._value(name, weights) for name in group})

    def _value(self, name: str, weights: Mapping[str, Tensor]) -> Tensor:
        if name in self._buffers:
            return self._buffers[name]
        value = weights[path := self._outline.first_name(name)]
        if self._dtype and value.is_floating_point() and path not in self._outline.structure.full_precision:
            return cast_in_range(value, self._dtype, repr(name))
        return value


def _saved_config(model: Any, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for each in filter(None, (config, *(getattr(config, name, None) for name in config.sub_configs))):
        each.dtype = dtype
    return config


def _gathered(params: PyTree, paths: frozenset[str], backend: Backend | None) -> Any:
    if paths and isinstance(params, Sharded):
        return unshard(take_part(params, paths), backend, to_rank=0, device="cpu")
    return params if isinstance(params, Sharded) else Params(params).select(paths)


def _configs(model: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        if model.is_remote_code():
            transformers("dynamic_module_utils").custom_object_save(model, folder, config=model.config)
        model.config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
