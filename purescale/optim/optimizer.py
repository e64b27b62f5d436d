"""`Optimizer`, the face of a transform: it checks arguments, and hides frozen and tied weights."""

from collections.abc import Callable, Hashable

import optree
from torch import Tensor

from purescale.comm import Backend
from purescale.layout.sharded import Sharded, bucket_leaves, describe
from purescale.layout.unreached import are_as_given
from purescale.optim import trees
from purescale.optim.agreement import Steady, agreed_context
from purescale.optim.custom import Custom
from purescale.optim.rates import Scalar
from purescale.optim.state import COUNT, INITIAL, IS_UNREAD
from purescale.optim.transform import Context, Transform, Updates, choose
from purescale.optim.unused import marks_off, marks_on
from purescale.sharding.mesh import require_fit
from purescale.trees.outline import PyTree, walk

_STRUCTURES_KEPT = 64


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
        self._transform: Transform = Custom(functions, rate, name or maker, direction is not None)
        self._bound: dict[Hashable, Bound] = {}

    def init(self, params: PyTree) -> PyTree:
        """The state before the first update, laid out like `params`. It never communicates."""
        bound = bind(self, params)
        state = trees.apart_from(params, bound.transform.init(bound.trainable(params)))
        if not bound.transform.is_built_in:
            paths = dict.fromkeys(bound.outline.paths)
            for leaf in (leaf for leaf in trees.leaves_of(state) if isinstance(leaf, Tensor)):
                setattr(leaf, INITIAL, paths)
        elif COUNT in state and not any(map(callable, bound.transform.rates)):
            setattr(state[COUNT], IS_UNREAD, True)
        return state

    def update(
        self, grads: PyTree, state: PyTree, params: PyTree, *, backend: Backend | None = None
    ) -> tuple[PyTree, PyTree]:
        """What to add to `params`, and the next state. `ps.step` does both, and faster."""
        bound = bind(self, params, backend)
        plain, weights, context = bound.arguments(grads, params, backend)
        updates, new_state = bound.transform.update(Updates(plain), state, weights, context)
        tree, state = trees.apart_from((grads, state, params), (updates.clipped(), new_state))
        return marks_on(bound.with_zeros(params, tree), context.unused), state

    @property
    def direction(self) -> Callable[..., PyTree] | None:
        """`direction(state, params, *, backend=None)`, or None if this optimizer has none."""
        return self._direction if self._transform.has_direction else None

    def _direction(self, state: PyTree, params: PyTree, *, backend: Backend | None = None) -> PyTree:
        bound, context = bind(self, params, backend), Context(backend, self._is_staged)
        direction = bound.transform.direction(state, bound.trainable(params), context, at_rate=False)
        return bound.with_zeros(params, trees.apart_from((state, params), direction))

    def __repr__(self) -> str:
        return f"Optimizer({self._transform.name})"

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_bound": {}}


def optimizer_of(transform: Transform, *, is_staged: bool = False) -> Optimizer:
    opt = Optimizer.__new__(Optimizer)
    opt._transform, opt._is_staged, opt._bound = transform, is_staged, {}
    return opt


def transform_of(opt: Optimizer) -> Transform:
    if not isinstance(opt, Optimizer):
        raise TypeError(f"expected a ps.optim.Optimizer, such as ps.optim.adamw(1e-3), not {opt!r}")
    return opt._transform


class Bound:
    """An optimizer with its selectors matched against one structure of parameters."""

    def __init__(self, opt: Optimizer, params: PyTree) -> None:
        if any(isinstance(node, Sharded) and node is not params for _, node in walk(params, stop_at=Sharded)):
            raise TypeError("params has a sharded tree inside it: shard them as one, or step each by itself")
        self.outline = outline = describe(params)
        self.transform = opt._transform.bind(outline, frozenset(outline.paths))
        self.is_staged, self._steady = opt._is_staged, Steady()
        has_ties = not isinstance(params, Sharded) and len(outline.leaf_paths) > len(outline.paths)
        self._leaf_paths = outline.leaf_paths if has_ties else ()  # Only if one tensor is at two leaves.
        self._is_partial = has_ties or bool(outline.frozen)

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
        context = agreed_context(context, params, guessed, when, is_plain=is_plain, steady=self._steady)
        return grads, params, context

    def traced_step(self, grads: PyTree, state: PyTree, weights: PyTree, context: Context) -> PyTree:
        """The next weights and state, with no write to any tensor."""
        updates, new_state = self.transform.update(Updates(grads), state, weights, context)
        moved = optree.tree_map(lambda w, update: (w + update).to(w.dtype), weights, updates.clipped())
        return choose(context.when, (moved, new_state), (weights, state))


def bind(opt: Optimizer, params: PyTree, backend: Backend | None = None) -> Bound:
    """Check the arguments of a public call, and match the optimizer once for each structure."""
    transform_of(opt)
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
