"""`Optimizer`, the face of a chain of transforms: it checks arguments, and hides frozen and tied weights."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, TypeVar

import optree
import torch
from torch import Tensor

from purescale.comm import Backend
from purescale.layout.layout import ShardLayout
from purescale.layout.sharded import Sharded, bucket_leaves, describe
from purescale.layout.unreached import are_as_given, unmarked
from purescale.optim import private, trees
from purescale.optim.agreement import (
    Steady,
    agreed_context,
    common_key,
    on_any_peer,
    raise_together,
    ranks_of,
)
from purescale.optim.links import Chain
from purescale.optim.rates import Scalar, rate_at
from purescale.optim.recording import is_recording
from purescale.optim.slices import SliceChecker, foreign_noise
from purescale.optim.state import COUNT, INITIAL, IS_UNREAD
from purescale.optim.transform import Context, Paths, Transform, Updated, Updates, choose
from purescale.optim.trees import checked_like, on_one_layout, times
from purescale.optim.unused import marks_off, marks_on, skipping
from purescale.sharding.mesh import require_fit
from purescale.trees.lags import Lags
from purescale.trees.outline import Outline, PyTree, cloned, walk

_STRUCTURES_KEPT = 64
_INIT_DRAWS = "Start from zeros and draw in the first update, or write ps.optim.per_tensor(opt)"
_COMPILED_DRAWS = "Leave the function uncompiled"
T = TypeVar("T")


class Optimizer:
    """A way to turn gradients into updates, as pure functions. `ps.step` applies it.

    Args:
        init: `init(params) -> state`, any pytree.
        update: `update(grads, state, params, *, backend=None) -> updates, state`. Updates are added to the
            parameters. On a sharded tree the leaves are flat slices, so anything but elementwise maths
            raises, and needs `per_tensor`. Pass `torch.compile(update)` to fuse its operations.
        direction: `direction(state, params, *, backend=None)`, the step for each unit of rate that the state
            gives now. Only `predict_weights` needs it.
        rate: What `predict_weights` multiplies the direction by: a number, or a function of the state.
        name: Tells its slots from others of the same name in a chain. By default, the name of the function
            that defines `update`.

    The three functions never see frozen parameters: if there are any, they get a tree of just the others.
    What `update` returns for a parameter that the loss did not reach is dropped, state included.

    Example:
        >>> opt = ps.optim.Optimizer(lambda params: (), lambda g, state, p, backend: (-g.sign(), state))
        >>> ps.step(opt, torch.ones(2), (), torch.tensor([5.0, -5.0]))
        (tensor([0., 2.]), ())
    """

    _is_staged = False

    def __init__(
        self,
        init: Callable[..., PyTree],
        update: Callable[..., tuple[PyTree, PyTree]],
        direction: Callable[..., PyTree] | None = None,
        *,
        rate: float | Callable[[PyTree], Scalar] = 1.0,
        name: str | None = None,
    ) -> None:
        functions = {"init": init, "update": update} | ({} if direction is None else {"direction": direction})
        if not all(map(callable, functions.values())):
            raise TypeError("Optimizer takes functions: init, update and, optionally, direction")
        maker = getattr(update, "__qualname__", type(update).__name__).split(".<locals>.")[-2:][0]
        self._chain = Chain(Custom(functions, rate, name or maker, direction is not None))
        self._bound: dict[Hashable, Bound] = {}

    def init(self, params: PyTree) -> PyTree:
        """The state before the first update, laid out like `params`. It never communicates."""
        bound = bind(self, params)
        state = trees.apart_from(params, bound.chain.init(bound.trainable(params)))
        paths = dict.fromkeys(bound.outline.paths)
        for leaf in () if bound.chain.is_built_in else trees.leaves_of(state):
            if isinstance(leaf, Tensor):
                setattr(leaf, INITIAL, paths)
        if bound.chain.is_built_in and COUNT in state and not any(map(callable, bound.chain.rates)):
            setattr(state[COUNT], IS_UNREAD, True)
        return state

    def update(
        self, grads: PyTree, state: PyTree, params: PyTree, *, backend: Backend | None = None
    ) -> tuple[PyTree, PyTree]:
        """What to add to `params`, and the next state. `ps.step` does both, and faster."""
        bound = bind(self, params, backend)
        plain, weights, context = bound.arguments(grads, params, backend)
        updates, new_state = bound.chain.update(Updates(plain), state, weights, context)
        tree, state = trees.apart_from((grads, state, params), (updates.clipped(), new_state))
        return marks_on(bound.with_zeros(params, tree), context.unused), state

    @property
    def direction(self) -> Callable[..., PyTree] | None:
        """`direction(state, params, *, backend=None)`, or None if this optimizer has none."""
        return self._direction if self._chain.has_direction else None

    def _direction(self, state: PyTree, params: PyTree, *, backend: Backend | None = None) -> PyTree:
        bound, context = bind(self, params, backend), Context(backend, self._is_staged)
        direction = bound.chain.direction(state, bound.trainable(params), context, at_rate=False)
        return bound.with_zeros(params, trees.apart_from((state, params), direction))

    def __repr__(self) -> str:
        return f"Optimizer({self._chain.name})"

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_bound": {}}


def optimizer_of(*members: Transform, is_staged: bool = False) -> Optimizer:
    opt = Optimizer.__new__(Optimizer)
    opt._chain, opt._is_staged, opt._bound = Chain(*members), is_staged, {}
    return opt


def chain_of(opt: Optimizer) -> Chain:
    if not isinstance(opt, Optimizer):
        raise TypeError(f"expected a ps.optim.Optimizer, such as ps.optim.adamw(1e-3), not {opt!r}")
    return opt._chain


class Bound:
    """An optimizer with its selectors matched against one structure of parameters."""

    def __init__(self, opt: Optimizer, params: PyTree) -> None:
        if any(isinstance(node, Sharded) and node is not params for _, node in walk(params, stop_at=Sharded)):
            raise TypeError("params has a sharded tree inside it: shard them as one, or step each by itself")
        self.outline = outline = describe(params)
        self.chain, self.is_staged = opt._chain.bind(outline, frozenset(outline.paths)), opt._is_staged
        has_ties = not isinstance(params, Sharded) and len(outline.leaf_paths) > len(outline.paths)
        self._leaf_paths = outline.leaf_paths if has_ties else ()  # Only if one tensor is at two leaves.
        self._is_partial = has_ties or bool(outline.frozen)
        self._steady = Steady()

    def trainable(self, tree: PyTree) -> PyTree:
        """What the transforms see of a tree like the parameters."""
        return trees.part(tree, self.outline.trainable) if self._is_partial else tree

    def with_trainable(self, tree: PyTree, trainable: PyTree) -> PyTree:
        """The inverse: a tree with its ties, and with new tensor objects on the frozen values of `tree`."""
        whole = trees.apart_from(tree, trees.with_parts(tree, [trainable])) if self._is_partial else trainable
        if not self._leaf_paths:
            return whole
        return optree.tree_structure(tree).unflatten(map(trees.by_path(whole).get, self._leaf_paths))

    def with_zeros(self, params: PyTree, trainable: PyTree) -> PyTree:
        return self.with_trainable(trees.zeros_like(params) if self.outline.frozen else params, trainable)

    def arguments(
        self, grads: PyTree, params: PyTree, backend: Backend | None, when: Tensor | bool | None = None
    ) -> tuple[PyTree, PyTree, Context]:
        """The trainable parameters' gradients, if they fit, those parameters, and what the ranks agree on."""
        grads = trees.arranged_like(grads, params, "the gradients")
        if self._is_partial:
            leaves, grads, params = trees.leaves_of(grads), self.trainable(grads), self.trainable(params)
            for path, leaf in zip(self._leaf_paths, leaves, strict=False):
                if path in self.outline.trainable and leaf is not grads[path]:
                    raise ValueError(
                        f"{path!r} is at two leaves of the parameters, but has two gradients. "
                        "Make it one tied weight with ps.Params(tensors) before taking gradients"
                    )
        is_plain = backend is not None and backend.size > 1 and are_as_given(grads)
        grads, unused, guessed = marks_off(grads)
        grads = trees.checked_like(grads, params, "the gradients")
        context = Context(backend, self.is_staged, unused)
        return (
            grads,
            params,
            agreed_context(context, params, guessed, when, is_plain=is_plain, steady=self._steady),
        )

    def traced_step(self, grads: PyTree, state: PyTree, weights: PyTree, context: Context) -> PyTree:
        """The next weights and state, with no write to any tensor."""
        updates, new_state = self.chain.update(Updates(grads), state, weights, context)
        moved = optree.tree_map(lambda w, update: (w + update).to(w.dtype), weights, updates.clipped())
        return choose(context.when, (moved, new_state), (weights, state))


def bind(opt: Optimizer, params: PyTree, backend: Backend | None = None) -> Bound:
    """Check the arguments of a public call, and match the optimizer once for each structure."""
    chain_of(opt)
    if backend is not None and not isinstance(backend, Backend):
        raise TypeError(f"backend must be a ps.Backend or None, not {type(backend).__name__}")
    if isinstance(params, Sharded):
        bucket_leaves(params)
        key: Hashable = params.layout
        if backend is not None:
            require_fit(params.layout, backend)
    else:
        (leaves, treespec), firsts = optree.tree_flatten(params), dict[int, int]()
        places = [firsts.setdefault(id(leaf), index) for index, leaf in enumerate(leaves)]
        key = treespec, *places, *[(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in leaves]
    if (bound := opt._bound.get(key)) is None:
        if len(opt._bound) >= _STRUCTURES_KEPT:
            opt._bound.clear()
        bound = opt._bound[key] = Bound(opt, params)
    return bound


@dataclass(frozen=True, eq=False)
class Custom(Transform):
    functions: Mapping[str, Callable[..., PyTree]]
    """`init`, `update` and perhaps `direction`."""
    rate: float | Callable[[PyTree], Scalar]
    name: str
    has_direction: bool
    checked: dict[Hashable, int] = field(default_factory=dict)
    """For a compiled function, how many graphs there were when it was last checked."""

    def bind(self, outline: Outline, paths: Paths) -> Transform:
        return replace(self, checked={})

    def init(self, params: PyTree) -> PyTree:
        if isinstance(params, Sharded) and params.layout.buckets and not params.leaves:
            self._try_init_of_holder(params.layout)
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
        trees = [
            marks_on(grads.clipped(), unused if has_ours or not is_compiled else frozenset()),
            shown,
            params,
        ]
        return self._call("update", trees, context, check)

    def direction(self, state: PyTree, params: PyTree, context: Context, *, at_rate: bool) -> PyTree:
        check = partial(checked_like, params=params, what=f"{self.name}'s direction", any_dtype=True)
        direction = self._call("direction", [state, params], context, check)
        if not at_rate:
            return direction
        return times(rate_at(self.rate(state) if callable(self.rate) else self.rate, 0), direction)

    def _call(self, role: str, trees: list[PyTree], context: Context, check: Callable[[Any], T]) -> T:
        """`check` of its function's result. The last tree is the parameters. All ranks raise a refusal."""
        fn, params, backend, who = self.functions[role], trees[-1], context.backend, self._its(role)
        options = {} if role == "init" else {"backend": None if context.is_staged else backend}
        ranks, eager = ranks_of(params, backend), private.uncompiled(fn)
        if ranks == 1 and not isinstance(params, Sharded):
            return check((eager if is_recording() else fn)(*trees, **options))
        if eager is fn or role == "init":
            key_of = partial(common_key, params, backend, across_devices=not context.is_staged)
            checker = SliceChecker(who, params, ranks == 1, _INIT_DRAWS if role == "init" else key_of)
            return self._checked(checker, partial(eager, **options), trees, context, check)
        try:
            return check(fn(*on_one_layout(trees, params), **options))
        finally:  # No check sees into a graph, so each new one is followed by an eager run on copies.
            graphs = private.graphs_made()
            if on_any_peer(self.checked.get(role) != graphs, params, context):
                checker = SliceChecker(who, params, ranks == 1, _COMPILED_DRAWS)
                self._checked(checker, partial(eager, **options), cloned(trees), context, check)
                self.checked[role] = graphs

    def _checked(
        self, checker: SliceChecker, fn: Any, trees: list[PyTree], context: Context, check: Callable[[Any], T]
    ) -> T:
        error: Exception | None = None
        try:
            result = check(checker.run(fn, *trees))
        except Exception as raised:
            if not (checker.problem or isinstance(raised, ValueError)):
                raise
            error = raised
        error = ValueError(checker.problem) if checker.problem else error
        numbers = sorted(map(repr, checker.numbers))
        raise_together(error, trees[-1], context, numbers, foreign_noise(checker.who))
        return result

    def _try_init_of_holder(self, layout: ShardLayout) -> None:
        """`init` never communicates, so a rank that has none of the parameters finds a refusal by itself."""
        layout = replace(layout, rank=next(r for r in count() if layout.holds(layout.buckets[0], r)))
        sizes = zip(layout.held, layout.leaf_sizes, strict=True)
        params = Sharded(layout, [torch.empty(size, dtype=x.dtype, device="meta") for x, size in sizes])
        checker = SliceChecker(self._its("init"), params, is_alone=True, key_of=_INIT_DRAWS)
        with suppress(Exception):  # Not all that is right works on meta tensors.
            checker.run(self.functions["init"], params)
        if checker.problem:
            raise ValueError(checker.problem)

    def _its(self, function: str) -> str:
        return f"{'your optimizer' if self.name in ('update', '<lambda>') else self.name}'s {function}"
