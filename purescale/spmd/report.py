"""Showing a tensor plan, and where it fell back to gathering."""

import inspect
import re
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from purescale.layout.sharded import Sharded
from purescale.layout.split import Split
from purescale.spmd.tensor import Part

_Gathers = dict[tuple[str, str, str | None], list[int]]
"""The bytes of each, by operation, line and weight."""
_GATHERS = ContextVar[_Gathers | None]("gathers", default=None)


class Fallback(NamedTuple):
    """One place in the code that gathered a split value."""

    operation: str
    line: str
    weight: str | None
    """The path of the weight that was gathered, if it was one."""
    calls: int
    bytes: int
    """The size of the whole values, over all calls."""


@dataclass(frozen=True)
class Explanation:
    """What `explain` returns. It prints as two tables.

    Attributes:
        plan: Each parameter's split along the tensor axis. It serves as a `tensor_plan`.
        fallbacks: The most costly first.

    Example:
        >>> print(ps.spmd.Explanation({"head.weight": ps.Split(0)}, []))
        head.weight  Split(dim=0, parts=1)
        Nothing was gathered.
    """

    plan: dict[str, Split | None]
    fallbacks: list[Fallback]

    def __str__(self) -> str:
        alike = dict.fromkeys((re.sub(r"\b\d+\b", "*", path), split) for path, split in self.plan.items())
        width = max(len(path) for path, _ in alike)
        lines = [f"{path:{width}}  {split or 'whole'}" for path, split in alike]
        lines.append("Gathered:" if self.fallbacks else "Nothing was gathered.")
        for operation, line, weight, calls, size in self.fallbacks:
            lines.append(f"{size:>15,} bytes  {calls} x {operation}{f' of {weight}' * bool(weight)}, {line}")
        return "\n".join(lines)


def explain(fn: Callable[..., Any], params: Sharded, /, *args: Any, **kwargs: Any) -> Explanation:
    """Call `fn(params, *args, **kwargs)`, such as a `grad_fn`, and list its gathers. Every rank calls it.

    Example:
        >>> def run(backend):
        ...     mesh = backend.mesh(tensor=2)
        ...     params = ps.shard({"w": torch.ones(4, 2)}, mesh, tensor_plan={"w": ps.Split(0)})
        ...     grad_fn = ps.value_and_grad(lambda params, x: params["w"].cummax(0).values.sum(), mesh)
        ...     return [(x.weight, x.bytes) for x in ps.spmd.explain(grad_fn, params, None).fallbacks]
        >>> ps.launch(run, ranks=2, engine="simulated")[0]
        [('w', 32)]
    """
    if not isinstance(params, Sharded):
        raise TypeError(f"explain takes the result of ps.shard, not {type(params).__name__}")
    token = _GATHERS.set(gathers := _Gathers())
    try:
        fn(params, *args, **kwargs)
    finally:
        _GATHERS.reset(token)
    splits = dict(params.layout.tensor_plan)
    plan = {path: splits.get(path) for path in params.layout.outline.paths}
    fallbacks = (Fallback(*place, len(sizes), sum(sizes)) for place, sizes in gathers.items())
    return Explanation(plan, sorted(fallbacks, key=lambda x: -x.bytes))


def note_gather(func: Any, x: Part) -> None:
    if (gathers := _GATHERS.get()) is None:
        return
    users_lines = (
        f"{Path(frame.f_code.co_filename).name}:{line}"
        for frame, line in traceback.walk_stack(inspect.currentframe())
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "purescale")
    )
    place = getattr(func, "__name__", str(func)), next(users_lines, ""), x.path
    gathers.setdefault(place, []).append(x.meta.nbytes)
