"""The files of a peft model's adapters, which peft itself writes from just the parameters that it needs."""

import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from purescale.checkpoint.storage import Place, make_folder, names_in, written_whole
from purescale.trees.dtypes import cast_in_range
from purescale.trees.outline import Outline

_CONFIG = "adapter_config.json"


def adapter_paths(model: Any, outline: Outline) -> frozenset[str]:
    """Those that train, and others that peft stores, such as resized embeddings."""
    state, state_of = model.state_dict(), import_module("peft").get_peft_model_state_dict
    stored = {id(x) for name in model.peft_config for x in state_of(model, state, name).values()}
    names = (name for name in outline.structure.positions if id(state.get(name)) in stored)
    return outline.trainable.union(map(outline.first_name, names))


def write_adapters(out: Place, model: Any, weights: Any, dtype: torch.dtype | None) -> None:
    """`model` is on meta, and `weights` is a `Params`. The file that a loader looks for comes last."""
    if _CONFIG in names_in(out):
        raise ValueError(f"{out / _CONFIG} is in the way: delete it, or write to another folder")
    state = model.state_dict() | {
        name: cast_in_range(weights[name], dtype or weights[name].dtype, repr(name))
        for name in weights.structure.positions
    }
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, state_dict=state)
        for path in sorted(filter(Path.is_file, Path(folder).rglob("*")), key=lambda x: x.name == _CONFIG):
            make_folder((target := out / path.relative_to(folder).as_posix()).parent)
            with written_whole(target) as file:
                file.write(path.read_bytes())
