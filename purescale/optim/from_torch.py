"""`from_torch`: a torch.optim optimizer whose state is a pytree, and stays sharded."""

from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor

from purescale.comm import Backend
from purescale.comm.collectives import all_gather_json
from purescale.layout.axes import STAGE_AXES
from purescale.layout.sharded import Sharded, local_pieces
from purescale.optim.optimizer import Optimizer, optimizer_of
from purescale.optim.per_tensor import GRAD, PARAM, noise_key, slots_of
from purescale.optim.rates import Rate, checked_rate, rate_at
from purescale.optim.state import COUNT, ByPath, Fetch
from purescale.optim.torch_optimizer import REST, Maker, TorchEntry, TorchOptimizer, require_separable
from purescale.optim.transform import Context, Paths, Transform, Updated, Updates
from purescale.optim.trees import by_path, is_traced, leaves_of, paths_of
from purescale.optim.whole import Wholes, map_whole
from purescale.sharding.mesh import along, require_fit
from purescale.sharding.unshard import unshard
from purescale.trees.generators import fold_key, seeded
from purescale.trees.outline import Outline, PyTree, cloned


def from_torch(
    optimizer: Callable[..., torch.optim.Optimizer],
    lr: Rate | None = None,
    *,
    elementwise: bool = False,
    **options: Any,
) -> Optimizer:
    """Any `torch.optim.Optimizer` that needs no closure, as a pure optimizer.

    Args:
        optimizer: Its class, or a function that makes it from a list of the trainable parameters.
        lr: A number, a function of the count, or a scheduler. By default, each group keeps its own rate.
        elementwise: Update each rank's slices where they lie. Otherwise each whole tensor goes to one rank.
        options: Further arguments of `optimizer`.

    `init` tries it on small tensors, and raises if it couples parameters, or is not as elementwise as told.

    Example:
        >>> opt, w = ps.optim.from_torch(torch.optim.Adagrad, lr=0.5), torch.ones(2)
        >>> ps.step(opt, w, opt.init(w), torch.ones(2))[0]
        tensor([0.5000, 0.5000])
    """
    if not callable(optimizer):
        raise TypeError(
            f"from_torch takes an optimizer's class or a function, not a {type(optimizer).__name__}"
        )
    lr = None if lr is None else checked_rate(lr)
    if lr is not None and isinstance(optimizer, type):
        options["lr"] = float(rate_at(lr, 0))
    name = optimizer.__name__.lower() if isinstance(optimizer, type) else "from_torch"
    return optimizer_of(FromTorch(partial(optimizer, **options), lr, elementwise, name))


@dataclass(frozen=True, eq=False)
class FromTorch(Transform):
    """Tensors that a trial finds in the entries have slots. The rest is kept alike by all ranks."""

    make: Maker
    lr: Rate | None
    elementwise: bool
    name: str
    inner: TorchOptimizer = field(default=None)  # type: ignore[assignment]

    is_built_in = False

    def bind(self, outline: Outline, paths: Paths) -> Transform:
        likes = {path: outline.meta(path) for path in outline.paths if path in paths & outline.trainable}
        return replace(self, inner=TorchOptimizer(self.make, likes)) if likes else self

    def init(self, params: PyTree) -> PyTree:
        inner, here = self.inner, next((x.device for x in leaves_of(params)), torch.device("cpu"))
        device, local = torch.device("cpu") if here.type == "meta" else here, _local_values(params)
        columns: dict[Any, Wholes] = defaultdict(dict)
        for path in inner.places if inner else ():
            for name, x in inner.trial(path, device).items():
                is_shaped = x.shape == inner.likes[path].shape
                shape = x.shape if not is_shaped else local[path].shape if path in local else (0,)
                columns[name, is_shaped][path] = torch.zeros(shape, dtype=x.dtype, device=here)
        if inner:
            require_separable(self.make, inner.likes, device, self.elementwise)
        count = torch.zeros((), dtype=torch.int64, device="cpu")
        return {COUNT: count, REST: dict.fromkeys(paths_of(params), b"")} | slots_of(params, columns)[1]

    def update(self, grads: Updates, state: PyTree, params: PyTree, context: Context) -> Updated:
        slots, rest = self.split(state, params)
        if is_traced((grads.tree, slots, params)):
            raise ValueError(f"{self.name} is not differentiable: step under torch.no_grad(), or donate")
        if context.when is not None and not context.when:  # Its Python state would wait for the GPU anyway.
            return Updates(optree.tree_map(torch.zeros_like, params)), state
        lr = None if self.lr is None else float(rate_at(self.lr, int(state[COUNT])))
        is_cut, news, errors = self.elementwise and isinstance(params, Sharded), {}, []
        key = None if self.elementwise else noise_key(params, context.backend)

        def run(path: str, given: Wholes) -> Wholes:
            if path in context.unused or path not in self.inner.places:
                return given
            own: Wholes = cloned(given)
            weight, grad = own.pop(PARAM), own.pop(GRAD)
            try:
                entry = TorchEntry.unpacked(own, rest[path], weight.device) if rest[path] else None
                with seeded(None if key is None else fold_key(key, path), weight.device):
                    entry = self.inner.update_(path, weight, grad, entry, lr)
                taken, news[path] = entry.packed(own)
                if is_cut and len(taken) < sum(x.dim() > 0 for _, x in entry.tensors()):
                    raise ValueError("it has made a new tensor from a slice. Leave elementwise=True out")
            except Exception as error:  # The other ranks are waiting for this one's results.
                errors.append((f"{self.inner.name} cannot update {path!r}: {error}", error))
                return given
            return own | taken | {PARAM: weight}

        like = {PARAM: params, **slots}
        inputs = like | {GRAD: grads.clipped()}
        on_wholes = partial(map_whole, params=params, backend=context.backend)
        slots = (_map_local if is_cut else on_wholes)(run, inputs, like)
        for bucket in params.layout.held if is_cut else ():  # One copy speaks for all.
            for entry in bucket.entries if params.layout.position(*params.layout.copy_axes(bucket)) else ():
                news.pop(entry.path, None)
        rest = rest | _shared(news, params, context, errors[:1])
        moved, state = slots.pop(PARAM), {COUNT: state[COUNT] + 1, REST: rest, **slots}
        if context.writes is None:
            return Updates(optree.tree_map(torch.sub, moved, params)), state
        context.writes.append(partial(optree.tree_map_, Tensor.copy_, params, moved))  # A sum would round.
        return Updates(None), state

    def split(self, state: PyTree, params: PyTree) -> tuple[dict[str, PyTree], dict[str, bytes]]:
        """The slots of tensors, and the rest."""
        if not isinstance(state, Mapping) or {*state.get(REST, [None])} != {*paths_of(params)}:
            raise ValueError(f"this state is not that of this {self.name}: make it with its init")
        return {key: slot for key, slot in state.items() if key not in (COUNT, REST)}, state[REST]

    def entries(
        self, state: PyTree, params: PyTree, backend: Backend | None, **to: Any
    ) -> dict[str, TorchEntry]:
        """Copies of the optimizer's own entries, so far as it has made any. `to` are options of `unshard`."""
        slots, rest = self.split(state, params)
        # In an asynchronous pipeline, only a parameter's holders are up to date.
        rest = rest | _shared({path: rest[path] for path in _local_values(params)}, params, Context(backend))
        if (wholes := unshard(cloned(slots), backend, **to)) is None:
            return {}
        columns = {key: by_path(slot) for key, slot in wholes.items()}
        device = torch.device(to["device"] or next((x.device for x in leaves_of(params)), "cpu"))
        rows = {path: {key: own[path] for key, own in columns.items() if path in own} for path in rest}
        return {path: TorchEntry.unpacked(rows[path], rest[path], device) for path in rest if rest[path]}

    def split_entries(
        self, state: PyTree, entries: ByPath, options: ByPath, fetch: Fetch, backend: Backend | None
    ) -> tuple[ByPath, dict[str, bytes]]:
        """For each parameter with an entry, the tensors for its slots, yet to be fetched, and the rest."""
        inner, slots, rest = self.inner, defaultdict[str, dict[str, Tensor]](dict), {}

        def place(path: str, likes: Wholes, name: str, saved: Tensor) -> Tensor:
            if (like := inner.trial(path).get(name)) is None:
                return fetch(saved)
            is_apart = like.shape != inner.likes[path].shape and f"{name}_whole" in state
            key = f"{name}_whole" if is_apart else name
            slots[path][key], likes[key] = saved, like
            return like

        for path in sorted(path for path in inner.places if path in options):
            likes: Wholes = {}
            changed = {key: x for key, x in options[path].items() if key in inner.changing}
            if entries[path] or changed:
                entry = TorchEntry(entries[path], changed).mapped(partial(place, path, likes))
                _, rest[path] = entry.packed(likes)
            if entries[path] and (names := list(inner.trial(path))) and not likes:
                raise ValueError(f"the state dict has none of {names} for {path!r}: is it another's?")
        return slots, _shared(rest, None, Context(backend))  # Equal values need not give equal bytes.


def _shared(
    news: dict[str, bytes], params: PyTree, context: Context, errors: Sequence[tuple[str, Exception]] = ()
) -> dict[str, bytes]:
    """All ranks' new bytes, the first rank's where several have some. If any had an error, all raise."""
    peers: Backend | None = context.backend
    if isinstance(params, Sharded):
        layout, peers = params.layout, require_fit(params.layout, peers)
        peers = along(peers, layout, STAGE_AXES) if context.is_staged else peers
    mine = {path: b64encode(rest).decode() for path, rest in news.items()}, [text for text, _ in errors]
    heard = [mine] if peers is None or peers.size == 1 else all_gather_json(peers.group, mine)
    if messages := [message for _, theirs in heard for message in theirs]:
        raise ValueError(messages[0]) from (errors[0][1] if errors else None)
    return {path: b64decode(rest) for theirs, _ in reversed(heard) for path, rest in theirs.items()}


def _local_values(tree: PyTree) -> Wholes:
    """Views of what this rank has of each parameter."""
    if not isinstance(tree, Sharded):
        return by_path(tree)
    return {piece.path: values for _, piece, values in local_pieces(tree)}


def _map_local(
    fn: Callable[[str, Wholes], Wholes], inputs: Mapping[str, PyTree], like: Mapping[str, PyTree]
) -> dict[str, PyTree]:
    """As `map_whole`, but on this rank's flat slices."""
    outputs = {key: optree.tree_map(torch.empty_like, tree) for key, tree in like.items()}
    given, targets = (
        {key: _local_values(tree) for key, tree in trees.items()} for trees in (inputs, outputs)
    )
    for path in given[PARAM]:
        results = fn(path, {key: own[path] for key, own in given.items() if path in own})
        for key in (key for key in targets if path in targets[key]):
            targets[key][path].copy_(results[key])
    return outputs
