"""The types in which each parameter is stored and gathered."""

import math
import re
from dataclasses import replace

import torch

from purescale.trees.outline import Outline
from purescale.trees.params import Precision
from purescale.trees.selectors import Selector, select_parameters

# Classes, with their subclasses. Batch and instance norms' kernels want the type of the running statistics.
_STATISTICS = "_NormBase"
_ROUNDED = {"Linear", "_ConvNd", "MultiheadAttention", "Embedding", "Conv1D", "_GroupedLinear"}
_NEVER_ROUNDED = {"RNNBase", "RNNCellBase", "EmbeddingBag", "Bilinear", "LayerNorm", "ParametrizationList"}
_PACKED = {"Linear4bit", "Embedding4bit"}  # Their bits may be stored as floats, which are no numbers.
_OPERANDS = re.compile(r"(\w+_proj_)?(weight|bias)")
_TABLES = re.compile(r"pos|emb")
_LARGE = 2**16


def as_stored(outline: Outline, param_dtype: torch.dtype | None, full_precision: Selector | None) -> Outline:
    """The outline under these options of `shard`. Neither narrows what is to stay in full precision."""
    exact = outline.structure.full_precision
    if full_precision is not None:
        exact |= select_parameters(full_precision, outline, role="full_precision")
    classes, dtypes = _classes(outline), list(outline.dtypes)
    for place, (path, own) in enumerate(zip(outline.paths, outline.dtypes, strict=True)):
        is_kept = path in exact or _STATISTICS in classes[path]
        is_cast = _is_floating(path, own, classes[path])
        if param_dtype and is_cast and not (is_kept and own.itemsize > param_dtype.itemsize):
            dtypes[place] = param_dtype
    return replace(outline, structure=replace(outline.structure, full_precision=exact), dtypes=tuple(dtypes))


def plan_precision(outline: Outline, dtype: torch.dtype) -> Precision:
    """In 16 bits, only the weights that autocast would round anyway lose digits, and embeddings."""
    classes, wide = _classes(outline), set[str]()
    stored, gathered = dict[str, torch.dtype](), dict[str, torch.dtype]()
    for path, names in outline.names_of.items():
        own, is_exact = outline.dtype(path), path in outline.structure.full_precision
        is_kept = is_exact or _STATISTICS in classes[path]
        if dtype.itemsize == 2 < own.itemsize:
            is_kept = is_kept or not _is_operand(path, outline.shape(path), classes[path])
        if _is_floating(path, own, classes[path]):
            stored |= dict.fromkeys(names, own)
            gathered |= dict.fromkeys(names, own if is_kept else dtype)
        if is_exact and own.itemsize > dtype.itemsize:
            wide.update(names)
    modules = frozenset(path for path, names in outline.names_within.items() if wide.issuperset(names))
    return Precision(dtype, stored, gathered, modules)


def _is_floating(path: str, dtype: torch.dtype, classes: set[str]) -> bool:
    return dtype.is_floating_point and not (classes & _PACKED and path.endswith("weight"))


def _is_operand(path: str, shape: tuple[int, ...], classes: set[str]) -> bool:
    name = path.rpartition(".")[2]
    if classes & _ROUNDED or not classes:  # Nothing tells how a plain tree's tensors are used.
        return not classes or bool(_OPERANDS.fullmatch(name))
    # Such a matrix would cost twice the traffic, and autocast would keep a rounded copy of it for backward.
    is_large = len(shape) > 1 and shape[0] > 1 and math.prod(shape) >= _LARGE
    return is_large and not classes & _NEVER_ROUNDED and not _TABLES.search(name)


def _classes(outline: Outline) -> dict[str, set[str]]:
    """The bare names of the classes of the modules that hold each parameter."""
    modules = dict(outline.structure.modules)
    return {
        path: {cls.rpartition(".")[2] for name in names for cls in modules.get(name.rpartition(".")[0], ())}
        for path, names in outline.names_of.items()
    }
