"""A user's own `init`, `update` and `direction` as a transform, checked wherever they see only slices."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import optree

from purescale.layout.sharded import Sharded
from purescale.layout.unreached import unmarked
from purescale.optim import private
from purescale.optim.agreement import common_key, on_any_peer, raise_together, ranks_of
from purescale.optim.rates import Scalar, rate_at
from purescale.optim.recording import is_recording
from purescale.optim.slices import SliceChecker, foreign_noise
from purescale.optim.transform import Context, Paths, Transform, Updated, Updates
from purescale.optim.trees import checked_like, on_one_layout, times
from purescale.optim.unused import marks_on, skipping
from purescale.trees.lags import Lags
from purescale.trees.outline import Outline, PyTree, cloned, walk
from purescale.trees.private import forcing_eager, outside_graphs

_INIT_DRAWS = "Start from zeros and draw in the first update, or write ps.optim.per_tensor(opt)"
_COMPILED_DRAWS = "Leave the function uncompiled"
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Custom(Transform):
    functions: Mapping[str, Callable[..., PyTree]]
    """`init`, `update` and perhaps `direction`."""
    rate: float | Callable[[PyTree], Scalar]
    name: str
    has_direction: bool
    checked: dict[str, int] = field(default_factory=dict)
    """For a compiled function, how many graphs there were when it was last checked."""

    is_built_in = False

    def bind(self, outline: Outline, paths: Paths) -> Transform:
        return replace(self, checked={})

    def init(self, params: PyTree) -> PyTree:
        return self._call("init", [params], Context(), lambda state: state)

    def update(self, grads: Updates, state: PyTree, params: PyTree, context: Context) -> Updated:
        unused = context.unused

        def check(result: Any) -> Updated:
            if not isinstance(result, tuple | list) or len(result) != 2:
                found = type(result).__name__
                raise TypeError(f"{self.name}'s update must return (updates, state), not {found}")
            updates, new_state = (optree.tree_map(unmarked, x) for x in result) if unused else result
            updates = checked_like(updates, params, f"{self.name}'s updates", any_dtype=True)
            return skipping(unused, updates, new_state, state)

        # The marks are for any of our optimizers that it calls, and the copy in case it writes in place.
        shown = cloned(state) if unused or context.when is not None else state
        has_ours = unused and any(isinstance(node, Lags) for _, node in walk(state, stop_at=Lags))
        is_compiled = private.uncompiled(self.functions["update"]) is not self.functions["update"]
        marked = marks_on(grads.clipped(), unused if has_ours or not is_compiled else frozenset())
        return self._call("update", [marked, shown, params], context, check)

    def direction(self, state: PyTree, params: PyTree, context: Context, *, at_rate: bool) -> PyTree:
        check = partial(checked_like, params=params, what=f"{self.name}'s direction", any_dtype=True)
        direction = self._call("direction", [state, params], context, check)
        if not at_rate:
            return direction
        return times(rate_at(self.rate(state) if callable(self.rate) else self.rate, 0), direction)

    def _call(self, role: str, trees: list[PyTree], context: Context, check: Callable[[Any], T]) -> T:
        """`check` of its function's result. The last tree is the parameters. All ranks raise a refusal."""
        fn, params, backend = self.functions[role], trees[-1], context.backend
        who = f"{'your optimizer' if self.name in ('update', '<lambda>') else self.name}'s {role}"
        options = {} if role == "init" else {"backend": None if context.is_staged else backend}
        ranks, eager = ranks_of(params, backend), private.uncompiled(fn)
        if ranks == 1 and not isinstance(params, Sharded):
            return check((eager if is_recording() else fn)(*trees, **options))
        if eager is fn or role == "init":
            key_of = partial(common_key, params, backend, across_devices=not context.is_staged)
            checker = SliceChecker(who, params, ranks == 1, _INIT_DRAWS if role == "init" else key_of)
            return _checked(checker, partial(eager, **options), trees, context, check)
        try:
            return check(fn(*on_one_layout(trees, params), **options))
        finally:  # No check sees into a graph, so each new one is followed by an eager run on copies.
            graphs = private.graphs_made()
            if on_any_peer(self.checked.get(role) != graphs, params, context):
                checker = SliceChecker(who, params, ranks == 1, _COMPILED_DRAWS)
                _checked(checker, partial(eager, **options), cloned(trees), context, check)
                self.checked[role] = graphs


@outside_graphs
def _checked(
    checker: SliceChecker, fn: Any, trees: list[PyTree], context: Context, check: Callable[[Any], T]
) -> T:
    error: Exception | None = None
    try:  # The checker would not see into the graphs of compiled functions that `fn` calls.
        with forcing_eager():
            result = check(checker.run(fn, *trees))
    except Exception as raised:
        if not (checker.problem or isinstance(raised, ValueError)):
            raise
        error = raised
    error = ValueError(checker.problem) if checker.problem else error
    raise_together(error, trees[-1], context, sorted(map(repr, checker.numbers)), foreign_noise(checker.who))
    return result
