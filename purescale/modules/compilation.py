"""A transform that runs a clone's chosen modules through `torch.compile`, on plain tensors."""

import warnings
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import lru_cache, partial
from itertools import count
from types import FunctionType
from typing import Any, TypeAlias

import torch
from torch import nn

from purescale.comm.scope import LOSS_SCOPE, refuse
from purescale.layout.blocks import is_numbered, repeated_blocks
from purescale.modules import private
from purescale.modules.cloner import Clone, wrap_forward
from purescale.modules.plain_weights import PlainWeights
from purescale.modules.remat import recompute, unoptimised
from purescale.modules.snapshot import Snapshot
from purescale.modules.units import called_in_place_of
from purescale.spmd.compiling import call_on_parts, holds_split_values
from purescale.spmd.lowering import NotLowered
from purescale.trees.outline import Outline, without_wrappers
from purescale.trees.private import is_transformed, never_compile
from purescale.trees.templates import Opaque

Options: TypeAlias = Mapping[str, Any]
Compiled: TypeAlias = dict[int, "CompiledModule"]
_LEAST_LIMIT, _GRAPHS_A_MODULE = 64, 8
_NUMBERS = count()
IS_WATCHED = ContextVar("is_watched", default=False)
"""Whether each operation is being followed, as on a pipeline's example. Then nothing is compiled."""


def called_blocks(snapshot: Snapshot, outline: Outline, within: str = "") -> frozenset[str]:
    """The repeated blocks. One that is only a container, such as a ModuleList, gives way to its items."""
    blocks = (snapshot.numbers[path] for path in repeated_blocks(outline, within))
    called = (snapshot.submodules[n].path for block in blocks for n in called_in_place_of(snapshot, block))
    return frozenset(outline.names_within.keys() & called)


def already_compiled(module: nn.Module, snapshot: Snapshot) -> dict[int, Options]:
    """The options of each module that the user has compiled."""
    found: dict[int, Options] = {}
    for path, part in module.named_modules():
        if own := private.compile_options_of(part):
            has_hooks = vars(part)[private.FORWARD_HOOKS] or vars(part)[private.FORWARD_PRE_HOOKS]
            if has_hooks and private.unwrapped(part) is not part:
                raise ValueError(
                    f"{path!r} has hooks on torch.compile's wrapper. Register them before you compile"
                )
            # Equal options must be one object, so that equal blocks share a graph.
            equal = (options for options in found.values() if options == own)
            found[snapshot.numbers[without_wrappers(path)]] = next(equal, own)
    return found


def compiled_modules(options: dict[int, Options], snapshot: Snapshot, outline: Outline) -> Compiled:
    """A module's options also serve its repeated blocks."""
    modules: Compiled = {}
    limit = max(_LEAST_LIMIT, _GRAPHS_A_MODULE * len(options))
    for number, own in options.items():
        part = snapshot.submodules[number]
        blocks = () if is_numbered(part.path) else called_blocks(snapshot, outline, part.path)
        modules |= compiled_modules({snapshot.numbers[path]: own for path in blocks}, snapshot, outline)
        kind = part.cls, *map(outline.shape, outline.names_within.get(part.path, ()))
        modules[number] = CompiledModule(part.path or part.cls.__name__, kind, own, bool(blocks), limit)
    return modules


def compile_modules(modules: Compiled, selective: frozenset[int], clone: Clone) -> None:
    """Those in `selective` also recompute, by that policy."""
    clone.around += [unoptimised] if selective else []
    for number, compiled in modules.items():
        wrap_forward(clone.modules[number], partial(_run, compiled, number in selective))


class CompiledModule(Opaque):
    """What is kept from call to call for one module. Those of one kind share their graphs."""

    def __init__(self, name: str, kind: Any, options: Options, has_blocks: bool, limit: int) -> None:
        self.name, self.has_blocks, self._kind, self._limit = name, has_blocks, kind, limit
        self._options = {"fullgraph": True, **options}
        self._may_break = "fullgraph" not in options
        self._compiled: Callable[..., Any] | None = None
        self._reading_modes: set[tuple[bool, bool]] = set()
        """Those of training and gradients in which it has run, and has written to no weight."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None}

    def __deepcopy__(self, _: Any) -> "CompiledModule":
        return self

    @property
    def is_whole(self) -> bool:
        return bool(self._options["fullgraph"])

    def call(self, weights: PlainWeights, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        mode, scope = (weights.is_training, torch.is_grad_enabled()), LOSS_SCOPE.get()
        with weights.lent(self.name, may_write=mode not in self._reading_modes):
            # A rank with no rows compiles nothing, but gathers and reduces when the others do.
            if getattr(scope, "row_count", None) == 0:
                output = forward(*args, **kwargs)
            elif weights.is_split or holds_split_values((args, kwargs)):
                output = self._call_on_parts(weights.tables, forward, args, kwargs)
            else:
                output = self._call(forward, args, kwargs)
        is_reading = not (weights.was_written or (scope and scope.problem))
        (self._reading_modes.add if is_reading else self._reading_modes.discard)(mode)
        return output

    def _call(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._compiled is None:
            entry = _copy_of(_call_forward, self._kind, repr(self._options))
            self._compiled = torch.compile(entry, **self._options)
        try:
            with private.without_giving_up(self._limit):
                return self._compiled(forward, args, kwargs)
        except private.compiler_errors() as error:
            reason, is_break = _reason(error), not hasattr(error, "inner_exception") and self.is_whole
        if is_break and self._may_break:
            self._options, self._compiled = self._options | {"fullgraph": False}, None
            raise _InPieces(_IN_PIECES.format(self._kind[0].__name__, reason))
        output = forward(*args, **kwargs)  # It keeps the ranks in step, or raises the module's own error.
        refuse(f"{self.name!r} cannot be compiled{' as one graph' if is_break else ''}: {reason}")
        return output

    def _call_on_parts(self, tables: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """On the tensor and context axes. Eager code must not meet the stand-ins, so there are no pieces."""
        errors: tuple[type[Exception], ...] = (NotLowered, *private.compiler_errors())
        entry = _copy_of(_trace_forward, self._kind)
        try:
            with private.without_giving_up(self._limit):
                return call_on_parts(entry, self._options, tables, forward, args, kwargs)
        except _Uncompiled:
            reason = None
        except errors as error:
            reason = _reason(error)
        output = forward(*args, **kwargs)
        if reason is not None:
            refuse(f"{self.name!r} cannot be compiled on the tensor and context axes: {reason}")
        return output


def _reason(error: Exception) -> str:
    return " ".join(str(getattr(error, "inner_exception", error)).split("\n  Hint")[0].split())[:400]


class _Uncompiled(Exception):
    """The compiler is turned off."""


class _InPieces(Exception):
    """A module was found to break its graph, before any of it ran."""


def _run(
    compiled: CompiledModule, selective: bool, module: nn.Module, own: Any, args: Any, kwargs: Any
) -> Any:
    forward = partial(_selectively, module, own) if selective else own
    if torch.compiler.is_dynamo_compiling() or IS_WATCHED.get():
        return forward(*args, **kwargs)
    if is_transformed():
        warnings.warn(_TRANSFORMED, stacklevel=1)
        return forward(*args, **kwargs)
    weights = PlainWeights(module)
    if compiled.has_blocks and weights.spans_units:  # One graph would need them all at once.
        return forward(*args, **kwargs)
    # Only one graph of plain tensors can hold a checkpoint. Around anything else it must lie outside.
    if selective and not (compiled.is_whole and _is_plain(weights, args, kwargs)):
        return recompute("selective", module, lambda *a, **k: compiled.call(weights, own, a, k), args, kwargs)
    try:
        return compiled.call(weights, forward, args, kwargs)
    except _InPieces as found:
        warning = str(found)
    output = _run(compiled, selective, module, own, args, kwargs)
    warnings.warn(warning, stacklevel=1)
    return output


never_compile(_run)


def _is_plain(weights: PlainWeights, *inputs: Any) -> bool:
    has_rows = getattr(LOSS_SCOPE.get(), "row_count", None) != 0
    return has_rows and not (weights.is_split or holds_split_values(inputs))


def _selectively(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return recompute("selective", module, forward, args, kwargs)


@lru_cache(256)
def _copy_of(function: Any, kind: tuple[Any, ...], *_: str) -> Callable[..., Any]:
    """The compiler keeps graphs, their limit and the sizes that it has seen by a function's code and name."""
    return FunctionType(function.__code__.replace(co_name=f"{kind[0].__name__}_{next(_NUMBERS)}"), globals())


def _call_forward(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _trace_forward(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise _Uncompiled
    return forward(*args, **kwargs)


_IN_PIECES = (
    '{} is compiled in pieces, and runs eagerly between them. compile_options={{"fullgraph": False}} accepts '
    "that. The first break: {}"
)
_TRANSFORMED = "under torch.func's transforms, the modules that compile= selects run eagerly"
