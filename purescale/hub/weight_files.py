"""Filling meta parameters from a model's safetensors files."""

import difflib
import re
from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn

from purescale.hub.stored import Stored
from purescale.modules import huggingface
from purescale.sharding.shard import Init
from purescale.trees.dtypes import cast_in_range
from purescale.trees.outline import Outline

_SCALE = re.compile(r"(?<!logit_)(?<!layer_)scal|amax", re.IGNORECASE)


class WeightFiles:
    """A model's weight files as an `init`, as `from_safetensors` returns them."""

    def __init__(
        self, source: str, tensors: dict[str, Stored], ignored: list[str], fallback: Init | None
    ) -> None:
        self._source, self._tensors, self._ignored, self._fallback = source, tensors, ignored, fallback
        self._by_path = tensors
        self._buffers: set[Stored] = set()

    def __call__(self, path: str, meta: Tensor, generator: torch.Generator) -> Tensor:
        if path not in self._by_path and self._fallback:
            return self._fallback(path, meta, generator)
        return self._read(path, self._by_path.get(path), meta)

    def read_buffers(self, module: nn.Module) -> dict[str, Tensor]:
        """The module's persistent buffers, for `functional(module, buffers=...)`."""
        persistent = module.state_dict().keys()
        found = self._match([*persistent, *(name for name, _ in module.named_buffers())])
        values = {}
        for name, buffer in module.named_buffers():
            if name in found:
                self._buffers.add(found[name])
            # Older files lack batch norm's count, and torch loads them all the same.
            if name in persistent and name not in found and name.endswith("num_batches_tracked"):
                values[name] = torch.zeros_like(buffer, device="cpu")
            elif name in persistent:
                values[name] = self._read(name, found.get(name), buffer, copy=True)
        return values

    def check(self, outline: Outline, unfilled: Collection[str] | None = None) -> None:
        """Match the stored tensors to the parameters, of which `unfilled` (by default all) are on meta."""
        unfilled = frozenset(outline.paths if unfilled is None else unfilled)
        found = self._match(outline.structure.positions)
        by_path = {}
        for path, names in outline.names_of.items():
            copies = [self._require(name, found[name], outline.meta(path)) for name in names if name in found]
            if not copies:
                if path in unfilled and not self._fallback:
                    raise self._missing(path, found.values())
                continue
            if path not in unfilled:
                raise ValueError(
                    f"parameter {path!r} has values already, so it would not be read from {self._source}. "
                    "Build the module under `with ps.meta_parameters():`, or list it in ignore="
                )
            by_path[path], *others = copies
            if other := next((other for other in others if not other.equals(copies[0])), None):
                raise ValueError(
                    f"{path!r} is a tied weight, but {self._source} holds different values for "
                    f"{copies[0].key!r} and {other.key!r}. Untie it in the model, or list one in ignore="
                )
            by_path |= dict.fromkeys(names, copies[0])

        used = self._buffers.union(found.values())
        is_obsolete = huggingface.obsolete_names(outline.structure)
        if extra := [s.key for s in self._tensors.values() if s not in used and not is_obsolete(s.key)]:
            for stored in found.values():
                self._require_unscaled(stored, extra)
            raise ValueError(
                f"{self._source} holds {extra[0]!r}, which is no parameter of the model ({len(extra)} in "
                "all). If it is a buffer, load it with ps.functional(module, buffers=init.read_buffers("
                "module)); otherwise list it in ignore="
            )
        self._by_path = by_path

    def _match(self, names: Iterable[str]) -> dict[str, Stored]:
        """The stored tensor for each name that has one, under the reading of the names that fits most."""
        names = list(names)
        readings = [{name: name for name in names}]
        for prefix in _prefixes(names):
            readings.append({name: name.removeprefix(prefix) for name in names})
        for prefix in _prefixes(self._tensors):
            readings.append({name: name if name in self._tensors else prefix + name for name in names})
        best = max(readings, key=lambda keys: len(self._tensors.keys() & set(keys.values())))
        return {name: self._tensors[key] for name, key in best.items() if key in self._tensors}

    def _missing(self, name: str, matched: Iterable[Stored] = ()) -> ValueError:
        taken = self._buffers.union(matched)
        spare = [key for key, stored in self._tensors.items() if stored not in taken]
        nearest = difflib.get_close_matches(name, spare, cutoff=0)
        hint = f", whose nearest other names are {nearest}" if nearest else ""
        return ValueError(
            f"{name!r} is missing from {self._source}{hint}. "
            "Pass rename= if it has another name there, or fallback= to initialise a new parameter"
        )

    def _read(self, name: str, stored: Stored | None, like: Tensor, *, copy: bool = False) -> Tensor:
        value = (stored := self._require(name, stored, like)).read()
        if stored.dtype.startswith("F8") and value.dtype != like.dtype and _fills_range(value):
            raise self._quantised(stored, "the scale that stretched it over that type's range")
        return cast_in_range(value, like.dtype, f"{name!r} in {self._source}", copy=copy)

    def _require_unscaled(self, stored: Stored, unused: Iterable[str]) -> None:
        """Each library has its own names and blocks for a quantised weight's scales, so none are applied."""
        module = stored.key.rpartition(".")[0]
        for key in unused if stored.is_narrow else ():
            parent, _, name = key.rpartition(".")
            is_beside = stored.is_floating and parent == module and name != "bias"
            is_named_for_it = key.startswith((f"{stored.key}.", f"{stored.key}_"))
            names_module = f".{module}.".replace("_", ".") in f".{key}.".replace("_", ".")
            is_scale = _SCALE.search(key) and (stored.is_floating or names_module)
            if is_beside or is_named_for_it or is_scale:
                raise self._quantised(stored, repr(key))

    def _quantised(self, stored: Stored, scale: str) -> ValueError:
        return ValueError(
            f"{stored.key!r} in {self._source} is quantised ({stored.dtype}), and would be wrong "
            f"without {scale}. Load the model's unquantised files, or dequantise these and save them"
        )

    def _require(self, name: str, stored: Stored | None, like: Tensor) -> Stored:
        if stored is None:
            raise self._missing(name)
        if stored.shape != like.shape:
            raise ValueError(
                f"{name!r} has shape {tuple(like.shape)}, but {stored.shape} in {self._source}. "
                "Build the model from the same config, or list it in ignore= and pass fallback="
            )
        if stored.is_floating != like.is_floating_point():
            kind = "floating" if stored.is_floating else "not floating; quantised files are not supported"
            raise ValueError(f"{name!r} is {like.dtype}, but in {self._source} it is {kind}")
        self._require_unscaled(stored, self._ignored)
        return stored


def _fills_range(value: Tensor) -> bool:
    """A scale takes the largest weight into the top octaves of float8, where no trained weight lies."""
    least = torch.finfo(value.dtype).max / 4
    return any(part.float().abs().max() >= least for part in value.flatten().split(2**20) if len(part))


def _prefixes(names: Iterable[str]) -> list[str]:
    """Leading names that may be a base model's. A position in a list is never one."""
    heads = dict.fromkeys(name.partition(".")[0] for name in names if "." in name)
    return [f"{head}." for head in heads if not head.isdigit()]
