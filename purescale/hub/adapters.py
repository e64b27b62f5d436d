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
    # A learnt prompt is stored as its encoder's output, which meta weights cannot give.
    plain = [name for name, config in model.peft_config.items() if not config.is_prompt_learning]
    stored = {id(x) for name in plain for x in state_of(model, state, name).values()}
    names = (x for x in outline.structure.positions if id(state.get(x)) in stored or "prompt_encoder." in x)
    return outline.trainable.union(map(outline.first_name, names))


def write_adapters(out: Place, model: Any, weights: Any, buffers: Any, dtype: torch.dtype | None) -> None:
    """`model` is on meta, but for these while it saves. The file that a loader looks for comes last."""
    if _CONFIG in names_in(out):
        raise ValueError(f"{out / _CONFIG} is in the way: delete it, or write to another folder")
    real = {name: cast_in_range(x, dtype or x.dtype, repr(name)) for name, x in weights.items()} | {**buffers}
    holder = torch.nn.ModuleDict({"model": model})
    vars(holder)["forward"] = model.save_pretrained
    with tempfile.TemporaryDirectory() as folder:
        torch.func.functional_call(holder, {f"model.{name}": x.cpu() for name, x in real.items()}, folder)
        for path in sorted(filter(Path.is_file, Path(folder).rglob("*")), key=lambda x: x.name == _CONFIG):
            make_folder((target := out / path.relative_to(folder).as_posix()).parent)
            with written_whole(target) as file:
                file.write(path.read_bytes())
