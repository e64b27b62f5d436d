"""A transform that runs a clone's chosen modules through `torch.compile`, on plain tensors."""

import warnings
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import lru_cache, partial
from itertools import count
from types import FunctionType
from typing import Any

import torch
from torch import nn

from purescale.comm.scope import LOSS_SCOPE, refuse
from purescale.layout.blocks import is_numbered, repeated_blocks
from purescale.modules.cloner import Clone, wrap_forward
from purescale.modules.plain_weights import PlainWeights
from purescale.modules.private import compiler_errors, without_giving_up
from purescale.modules.remat import recompute, unoptimised
from purescale.modules.snapshot import Snapshot
from purescale.modules.units import called_in_place_of
from purescale.spmd.compiling import call_on_parts, holds_split_values
from purescale.spmd.lowering import NotLowered
from purescale.trees.outline import Outline
from purescale.trees.private import is_transformed, never_compile
from purescale.trees.templates import Opaque

_LEAST_LIMIT, _GRAPHS_A_MODULE = 64, 8
_NUMBERS = count()
IS_WATCHED = ContextVar("is_watched", default=False)
"""Whether each operation is being followed, as on a pipeline's example. Then nothing is compiled."""


def called_blocks(snapshot: Snapshot, outline: Outline, within: str = "") -> frozenset[str]:
    """The repeated blocks. One that is only a container, such as a ModuleList, gives way to its items."""
    blocks = (snapshot.numbers[path] for path in repeated_blocks(outline, within))
    called = (snapshot.submodules[n].path for block in blocks for n in called_in_place_of(snapshot, block))
    return frozenset(outline.names_within.keys() & called)


def compile_modules(modules: Mapping[int, "CompiledModule"], selective: frozenset[int], clone: Clone) -> None:
    """Those in `selective` also recompute, by that policy."""
    clone.around += [unoptimised] if selective else []
    for number, compiled in modules.items():
        wrap_forward(clone.modules[number], partial(_run, compiled, number in selective))


def compiled_modules(
    options: Mapping[int, Mapping[str, Any]], snapshot: Snapshot, outline: Outline
) -> dict[int, "CompiledModule"]:
    """`options` has those of `torch.compile` for each module. They also serve its repeated blocks."""
    modules: dict[int, CompiledModule] = {}
    limit = max(_LEAST_LIMIT, _GRAPHS_A_MODULE * len(options))
    for number, own in options.items():
        part = snapshot.submodules[number]
        if is_wrapper := bool(
            blocks := [] if is_numbered(part.path) else called_blocks(snapshot, outline, part.path)
        ):
            modules |= compiled_modules({snapshot.numbers[path]: own for path in blocks}, snapshot, outline)
        shapes = [outline.shape(name) for name in outline.names_within.get(part.path, ())]
        modules[number] = CompiledModule(
            part.path or part.cls.__name__, (part.cls, *shapes), own, is_wrapper, limit
        )
    return modules


class CompiledModule(Opaque):
    """What is kept from call to call for one module. Those of one kind share their graphs."""

    def __init__(
        self, name: str, kind: tuple[Any, ...], options: Mapping[str, Any], has_blocks: bool, limit: int
    ) -> None:
        self.name, self.has_blocks, self._kind, self._limit = name, has_blocks, kind, limit
        self._options = {"fullgraph": True, **options}
        self._may_break = "fullgraph" not in options
        self._compiled: Callable[..., Any] | None = None
        self.reading_modes: set[tuple[bool, bool]] = set()
        """Those of training and gradients in which it has run, and has written to no weight."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None}

    def __deepcopy__(self, _: Any) -> "CompiledModule":
        return self

    @property
    def is_whole(self) -> bool:
        return bool(self._options["fullgraph"])

    def call(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._compiled is None:
            self._compiled = torch.compile(_entry(self._kind, repr(self._options)), **self._options)
        try:
            with without_giving_up(self._limit):
                return self._compiled(forward, args, kwargs)
        except compiler_errors() as error:
            reason = _reason(error)
            is_break = not hasattr(error, "inner_exception") and self.is_whole
        if is_break and self._may_break:
            self._options, self._compiled = self._options | {"fullgraph": False}, None
            raise _InPieces(_IN_PIECES.format(self._kind[0].__name__, reason))
        output = forward(*args, **kwargs)  # It keeps the ranks in step, or raises the module's own error.
        refuse(f"{self.name!r} cannot be compiled{' as one graph' if is_break else ''}: {reason}")
        return output

    def call_on_parts(self, forward: Callable[..., Any], tables: Any, args: Any, kwargs: Any) -> Any:
        """On the tensor and context axes. Eager code must not meet the stand-ins, so there are no pieces."""
        errors: tuple[type[Exception], ...] = (NotLowered, *compiler_errors())
        try:
            with without_giving_up(self._limit):
                return call_on_parts(_entry(self._kind, None), self._options, tables, forward, args, kwargs)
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
    compiled: CompiledModule,
    is_selective: bool,
    module: nn.Module,
    forward: Callable[..., Any],
    args: Any,
    kwargs: Any,
) -> Any:
    # The compiler would leave a checkpoint with a break in it eager.
    if is_selective and (not compiled.is_whole or _has_no_rows() or _is_split(module, args, kwargs)):
        return recompute(
            "selective", module, lambda *a, **k: _call(compiled, module, forward, a, k), args, kwargs
        )
    try:
        inner = partial(_selectively, module, forward) if is_selective else forward
        return _call(compiled, module, inner, args, kwargs)
    except _InPieces as found:
        warning = str(found)
    output = _run(compiled, is_selective, module, forward, args, kwargs)
    warnings.warn(warning, stacklevel=1)
    return output


def _selectively(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In here, what to keep is chosen among the graph's operations."""
    return recompute("selective", module, forward, args, kwargs)


def _call(
    compiled: CompiledModule, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    if torch.compiler.is_dynamo_compiling() or IS_WATCHED.get():
        return forward(*args, **kwargs)
    if is_transformed():
        warnings.warn(_TRANSFORMED, stacklevel=1)
        return forward(*args, **kwargs)
    weights = PlainWeights(module)
    if compiled.has_blocks and weights.spans_units:  # One graph would need them all at once.
        return forward(*args, **kwargs)
    mode = module.training, torch.is_grad_enabled()
    with weights.lent(compiled.name, may_write=mode not in compiled.reading_modes):
        # A rank with no rows compiles nothing, but gathers and reduces when the others do.
        if _has_no_rows():
            output = forward(*args, **kwargs)
        elif holds_split_values((tables := weights.tables, args, kwargs)):
            output = compiled.call_on_parts(forward, tables, args, kwargs)
        else:
            output = compiled.call(forward, args, kwargs)
    if weights.was_written or getattr(LOSS_SCOPE.get(), "problem", None):
        compiled.reading_modes.discard(mode)
    else:
        compiled.reading_modes.add(mode)
    return output


never_compile(_run)


def _is_split(module: nn.Module, *inputs: Any) -> bool:
    return not torch.compiler.is_dynamo_compiling() and holds_split_values(
        (PlainWeights(module).tables, inputs)
    )


def _has_no_rows() -> bool:
    return not torch.compiler.is_dynamo_compiling() and getattr(LOSS_SCOPE.get(), "row_count", None) == 0


@lru_cache(256)
def _entry(kind: tuple[Any, ...], options: str | None) -> Callable[..., Any]:
    """The compiler keeps graphs, their limit and the sizes that it has seen by a function's code and name."""
    code = (_call_forward if options else _trace_forward).__code__.replace(
        co_name=f"{kind[0].__name__}_{next(_NUMBERS)}"
    )
    return FunctionType(code, globals())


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
