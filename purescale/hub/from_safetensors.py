"""`from_safetensors`: an `init` from any model's files."""

import os
import re
import sys
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

from purescale.files import local_path
from purescale.hub.conversions import Converted, as_the_model_names
from purescale.hub.initialiser import OwnInitialiser
from purescale.hub.private import construct, never_saved
from purescale.hub.stored import Stored, list_tensors
from purescale.hub.weight_files import WeightFiles
from purescale.sharding.shard import Init
from purescale.trees.outline import Outline


def from_safetensors(
    path: str | os.PathLike[str],
    *,
    ignore: str | None = None,
    rename: Callable[[str], str] | None = None,
    fallback: Init | None = None,
) -> WeightFiles:
    """An `init` for `shard` that reads each meta parameter from a model's files, one at a time.

    A tied weight may be stored under any of its names. The files may add or lack one leading name, such as
    "transformer.". Floating tensors are cast to the parameter's type. In a folder with a transformers
    model's config.json, that library's renames and merges apply.

    Args:
        path: A safetensors file, an index of several, or a folder that holds either.
        ignore: A regex for stored names that the model has no use for.
        rename: Gives the model's name for each stored name.
        fallback: An `init` for the parameters that the files lack, such as a new head's.

    Raises:
        ValueError: Now, if the files cannot be read. From `shard`, naming the parameter, if a tensor is
            missing, extra, misshapen, quantised or out of the parameter's range, or would be passed over
            because its parameter is not on meta.

    Example:
        >>> from safetensors.torch import save_file
        >>> save_file({"w": torch.ones(2)}, "model.safetensors")
        >>> init = ps.from_safetensors("model.safetensors")
        >>> ps.unshard(ps.shard({"w": torch.empty(2, device="meta")}, None, init=init), None)
        {'w': tensor([1., 1.])}
    """
    try:
        ignored = re.compile("(?!)" if ignore is None else ignore)
    except re.error as error:
        raise ValueError(f"ignore: {ignore!r} is not a regular expression ({error})") from None
    listed = list_tensors(local_path(path).absolute())
    if ignore is not None and not any(map(ignored.fullmatch, listed)):
        raise ValueError(f"ignore: {ignore!r} matches no whole name in {path}, such as {list(listed)[:4]}")
    tensors: dict[str, Stored] = {}
    for key, stored in listed.items():
        name = key if rename is None else rename(key)
        if not ignored.fullmatch(key) and tensors.setdefault(name, stored) is not stored:
            raise ValueError(f"rename gives both {tensors[name].key!r} and {key!r} the name {name!r}")
    return _ConvertingFiles(str(path), tensors, list(filter(ignored.fullmatch, listed)), fallback)


class _ConvertingFiles(WeightFiles):
    """Where names are missing, it reads the files as the transformers class that is being filled would."""

    def check(self, outline: Outline, unfilled: Collection[str] | None = None) -> None:
        found, files = self._match(outline.structure.positions), [x.file for x in self._tensors.values()]
        is_whole = all(found.keys() & names for names in outline.names_of.values())
        cls = _transformers_class(outline)
        if cls and not is_whole and files and files[0].with_name("config.json").is_file():
            build = partial(construct, cls, cls.config_class.from_pretrained(files[0].parent))
            model, init = build(), OwnInitialiser(build)
            self._tensors = as_the_model_names(model, self._tensors)
            for name in set(never_saved(model)).intersection(outline.paths).difference(self._tensors):
                make = partial(init, name, outline.meta(name), torch.Generator())
                self._tensors[name] = Converted(files[0], name, outline.shape(name), "F32", make)
        super().check(outline, unfilled)


def _transformers_class(outline: Outline) -> Any:
    """The nearest that the root module derives from, if any."""
    for name in dict(outline.structure.modules).get("", ()):
        home, _, cls = name.rpartition(".")
        if home.startswith("transformers.models."):
            found = getattr(sys.modules.get(home), cls, None)
            return found if getattr(found, "config_class", None) else None
    return None
