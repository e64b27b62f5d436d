"""Stored names and tensors to a model's own and back, by the table of the installed transformers."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from purescale.checkpoint.manifest import SAFETENSORS_TYPES
from purescale.hub.private import USED_CONVERSIONS, transformers
from purescale.hub.stored import Stored

DTYPES = {name: dtype for dtype, name in SAFETENSORS_TYPES.items()}
_Source = tuple[str, Stored]
"""A stored tensor, after the converter's pattern that it matched."""


@dataclass(frozen=True)
class Converted(Stored):
    """A tensor that is made of stored ones, such as a stack of experts. It has the first one's key."""

    make: Callable[[], Tensor]

    def read(self) -> Tensor:
        return self.make()

    def equals(self, other: Stored) -> bool:
        return torch.equal(self.read(), other.read())

    def read_rows(self, rows: slice) -> Tensor:
        return self.read()[rows]


def as_the_model_names(model: Any, stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """The stored tensors, renamed, merged and split as `from_pretrained` would. None is read."""
    core, state = transformers("core_model_loading"), model.state_dict()
    table = transformers("conversion_mapping").get_model_conversion_mapping(model)
    renamings = [entry for entry in table if isinstance(entry, core.WeightRenaming)]
    converters = [entry for entry in table if isinstance(entry, core.WeightConverter)]
    by_pattern = {pattern: entry for entry in converters for pattern in entry.source_patterns}
    tensors: dict[str, Stored] = {}
    merges = defaultdict[str, list[_Source]](list)
    for key in sorted(stored, key=core.dot_natural_key):
        name, pattern = core.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name in state and pattern is not None:
            merges[name].append((pattern, stored[key]))
        else:
            tensors.setdefault(name if name in state else key, stored[key])
    for name, sources in merges.items():
        convert, first = partial(_convert, model, by_pattern[sources[0][0]], name, sources), sources[0][1]
        if narrow := [source.key for _, source in sources if source.is_narrow]:
            raise ValueError(f"{narrow[0]!r} in {first.file} is quantised: load the unquantised files")
        try:
            results = convert(_on_meta)
        except (RuntimeError, ValueError, KeyError) as error:
            raise ValueError(
                f"{name!r} cannot be made of the {len(sources)} tensors like {first.key!r} in "
                f"{first.file.parent}. Is one missing or misshapen? {error}"
            ) from error
        for target, result in results.items():
            make = partial(_pick, convert, target)
            tensors[target] = Converted(first.file, first.key, tuple(result.shape), first.dtype, make)
    return tensors


def _on_meta(stored: Stored) -> Tensor:
    return torch.empty(stored.shape, dtype=DTYPES[stored.dtype], device="meta")


def _pick(convert: Callable[[Callable[[Stored], Tensor]], dict[str, Tensor]], name: str) -> Tensor:
    return convert(Stored.read)[name]


def _convert(
    model: Any, converter: Any, name: str, sources: list[_Source], read: Callable[[Stored], Tensor]
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)  # It collects its tensors in itself.
    for pattern, stored in sources:
        converter.add_tensor(name, stored.key, pattern, partial(read, stored))
    results = converter.convert(name, model=model, config=model.config)
    return {target: value[0] if isinstance(value, list) else value for target, value in results.items()}


def saved_together(model: Any, names: Iterable[str]) -> list[list[str]]:
    """The names in the smallest groups that `as_stored` can take. It notes the table on `model`."""
    core, table = transformers("core_model_loading"), getattr(model, USED_CONVERSIONS, None)
    if table is None:  # As in `save_pretrained`, which would otherwise look it up for each group.
        table = transformers("conversion_mapping").get_model_conversion_mapping(model, add_legacy=False)
        table = [entry for entry in table if not isinstance(entry, getattr(core, "PrefixChange", ()))]
        setattr(model, USED_CONVERSIONS, table)
    converters = [x.reverse_transform() for x in reversed(table) if isinstance(x, core.WeightConverter)]
    groups = defaultdict[str, list[str]](list)
    for name in names:
        groups[core.rename_source_key(name, [], converters)[0]].append(name)
    return list(groups.values())


def as_stored(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The model's tensors as the hub's files name and cut them."""
    return dict(transformers("core_model_loading").revert_weight_conversion(model, dict(tensors)))
