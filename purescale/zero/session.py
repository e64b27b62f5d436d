"""One call's use of sharded parameters: weights go out to the model, and gradients come back."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import compress, repeat
from operator import is_not
from typing import Any
from weakref import proxy

import optree
import torch
from torch import Tensor

from purescale.comm.group import DONE
from purescale.comm.scope import refuse
from purescale.layout.sharded import Sharded, bucket_leaves
from purescale.layout.unreached import as_gradients
from purescale.trees.devices import outside_inference_mode
from purescale.trees.mutation import written_error
from purescale.trees.outline import PyTree, walk
from purescale.trees.params import Arrivals, Loan, Params, Structure
from purescale.trees.private import run_when_ready, write_count
from purescale.zero.all_gather import Streamer, gather
from purescale.zero.graphs import function_inputs
from purescale.zero.lazy_weights import guarded
from purescale.zero.ordering import CallOrder, Phase
from purescale.zero.reach import Reach, refuse_stray_backward
from purescale.zero.reduce_scatter import Reducer
from purescale.zero.workspace import Workspace

_ELSEWHERE = torch.empty(0, device="meta")
"""For a leaf that another pipeline device holds."""
SKIPPED_FUNCTION = (
    "autograd passed by a Function whose backward may reach weights, so the call must run again"
)


class Session:
    """Gives whole weights for this rank's buckets, and sums the gradients that reach them.

    The weights are read, and `backward` is run, only inside a `phase`. All ranks that take different rows go
    through the same phases, though what they compute there may differ.

    Attributes:
        stream: The call's own, on which transfers start and gradients are summed, whichever a model uses.
        anchor: Every weight's gradient leads here; a backward pass with it among its inputs hands them over.
    """

    def __init__(
        self,
        params: Sharded,
        space: Workspace,
        others: Sequence[Sharded] = (),
        *,
        differentiate: bool = True,
        gathers: bool = True,
    ) -> None:
        """Without `gathers` it only sums gradients, for a caller that has weights of its own."""
        self._space, device = space, space.backend.device
        own = iter([leaf for tree in (params, *others) for leaf in _leaves_at_home(tree, device)])
        leaves = [next(own) if route.is_held else _ELSEWHERE for route in space.routes]
        space.pool.forget_busy()
        self.stream: Any = torch.accelerator.current_stream(device) if device.type == "cuda" else None
        self.anchor = torch.zeros(0, device=device, requires_grad=True)
        trained = [i for i, bucket in enumerate(space.layout.held) if differentiate and not bucket.frozen]
        self._streamer, self.reducer = Streamer(space, leaves, self.stream), Reducer(space, trained)
        self.order = CallOrder(space.peers.group, space.plans, self.reducer, self._streamer)
        self._streams = gathers and space.streams_weights
        self.reach, self._unseen, self._is_backward = Reach(space), set[str](), False

        started = {i: gather(space, i, leaves[i]) for i in (space.gather_order() if gathers else ())}
        self._buffers = {i: (buffer, write_count(buffer)) for i, (buffer, _) in started.items()}
        self._in_flight = {i: handle for i, (_, handle) in started.items() if handle is not DONE}
        self._weights: list[dict[str, Tensor]] = [{} for _ in space.layouts]
        self._arrivals = Arrivals()
        with torch.enable_grad():
            for i, route in enumerate(space.routes if gathers else ()):
                make = partial(self._streamer.views, i)
                if not route.is_streamed:
                    make = partial(route.bucket.views, started[i].buffer)
                if differentiate and not (route.bucket.frozen or route.tree):
                    views = _Tap.apply(self.anchor, make, partial(Session._receive, proxy(self), i))  # type: ignore[no-untyped-call]
                    run_when_ready(views[0].grad_fn)
                else:
                    views = make()
                if space.mesh is not None:
                    views = list(map(partial(space.as_whole, route.tree), route.paths, views))
                self._weights[route.tree].update(zip(route.paths, views, strict=True))
                if i in self._in_flight:
                    self._arrivals.update(dict.fromkeys(map(id, views), self._in_flight[i].wait))
        self.weights = self._weights[0]
        self.other_weights = [weight for weights in self._weights[1:] for weight in weights.values()]

    def wait(self) -> None:
        """Wait for all weights. Otherwise each layer starts as soon as its own are there."""
        for handle in self._in_flight.values():
            handle.wait()

    def tree(self, number: int = 0) -> PyTree:
        """The weights of the parameters, or of one of the others, as a tree that reads like the whole one."""
        space, weights, arrivals = self._space, self._weights[number], self._arrivals
        guard = partial(_guard, dict(zip(map(id, weights.values()), weights, strict=True)), arrivals, {})
        nodes, treespec = optree.tree_flatten(space.layouts[number].outline.build(weights), is_leaf=is_params)
        places = {id(x): at for at, x in walk(treespec.unflatten(nodes), stop_at=Params) if is_params(x)}
        return treespec.unflatten(
            Params.lent(
                self.marked(x.structure, places[id(x)], number), Loan(x.tree_flatten()[0], arrivals, guard)
            )
            if is_params(x)
            else guard(x)
            for x in nodes
        )

    def marked(self, structure: Structure, path: str = "", number: int = 0) -> Structure:
        """It tells `apply` the precision, and the shapes of split weights."""
        layout = self._space.layouts[number]
        if layout.compute_dtype is None and not layout.share_shapes:
            return structure
        precision = layout.precision and layout.precision.within(path)
        return replace(structure, precision=precision, share_shapes=layout.share_shapes)

    @contextmanager
    def phase(
        self, name: Hashable, *, backward: bool = False, closes: Collection[int] = (), keep: bool = False
    ) -> Iterator[None]:
        """A stretch of computation, at whose end the ranks have made every transfer that any of them needs.

        Args:
            name: Phases of one name usually read the same units in the same order. None learns no order.
            backward: Whether gradients may reach the weights in it.
            closes: The stages that get no more gradients after it. Without a pipeline, the one stage is 0.
            keep: Leave the last unit and the root gathered, for a backward pass that follows at once.
        """
        space, streamer, reducer, self._is_backward = self._space, self._streamer, self.reducer, backward
        reducer.open_stages.difference_update(closes)
        reduces = space.moves_gradients and (bool(closes) or (backward and space.reduces_each))
        if not self._streams and not reduces:
            yield
            return
        key = name, reduces, () if space.reduces_each else tuple(closes)
        sequencer = self.order.begin(phase := Phase(name, key, tuple(closes)))
        reducer.sequencer = sequencer if reduces else None
        streamer.begin(sequencer, backward=backward, has_plan=key in space.plans or not self._streams)
        sequencer.advance()
        yield
        any_is_missing = self.order.end(phase, sequencer, flag=bool(self.reach.missing))
        if reduces:
            self.reach.may_differ, reducer.sequencer = any_is_missing, None
        streamer.end(keep=keep)

    def backward(self, loss: Tensor, seed: Tensor, path: int) -> None:
        """Add the weights' gradients to the sum. No `.grad` is written.

        Looking through the graph takes time, so it is spared on a `path` where nothing was found before.
        """
        may_hide, self._unseen = self._space.may_hide_weights, set(self._space.trainable)
        edges: list[Any] = function_inputs(loss) if may_hide.get(path, True) else []
        may_hide.setdefault(path, bool(edges))
        try:
            torch.autograd.grad(loss, [self.anchor, *edges], seed, allow_unused=True)
        except RuntimeError:
            function_inputs(loss)  # A reentrant checkpoint may be to blame.
            raise
        if self._unseen and not may_hide[path] and function_inputs(loss):
            may_hide[path] = True
            refuse(SKIPPED_FUNCTION)

    def finish(self, factor: Tensor | None = None, *, is_whole: bool = True) -> Sharded:
        """The summed gradients times `factor`, laid out like the parameters, with the unreached ones marked.

        With `is_whole`, the pipeline's other devices finish too.
        """
        if self.reducer.open_stages:
            with self.phase("the end", closes=sorted(self.reducer.open_stages)):
                pass
        grads: Sharded = as_gradients(self.reducer.finish(factor), self.reach.unused(is_whole), ())
        return grads

    def close(self) -> None:
        """Let go of the weights."""
        self.wait()
        self.require_unwritten()
        self._streamer.end()
        self.weights, self._buffers, self._in_flight = {}, {}, {}
        self._weights, self._arrivals, self.other_weights = [], Arrivals(), []

    def require_unwritten(self) -> None:
        for index, (buffer, writes) in self._buffers.items():
            if write_count(buffer) != writes:
                raise written_error(" or ".join(self._space.routes[index].paths))

    def _receive(self, index: int, grads: Sequence[Tensor | None]) -> None:
        route = self._space.routes[index]
        paths = list(compress(route.paths, map(is_not, grads, repeat(None))))
        if not self._is_backward:
            refuse_stray_backward(repr((paths or route.paths)[0]))
            return
        self.reach.missing.difference_update(paths)
        self._unseen.difference_update(paths)
        self.reducer.receive(index, grads)


def _leaves_at_home(tree: Sharded, device: torch.device) -> Sequence[Tensor]:
    pairs, home = bucket_leaves(tree), "cpu" if tree.layout.offload else device.type
    if pairs and pairs[0][1].device.type != home:
        raise ValueError(
            f"these sharded parameters are on {pairs[0][1].device}, but this rank keeps them on "
            f"{home}. Move them with optree.tree_map(lambda x: x.to({home!r}), params)"
        )
    return tree.leaves


def is_params(node: object) -> bool:
    return isinstance(node, Params)


def _guard(paths: dict[int, str], arrivals: Arrivals, made: dict[int, Tensor], weight: Tensor) -> Tensor:
    if (key := id(weight)) not in made:
        if wait := arrivals.get(key):
            wait()
        with outside_inference_mode(), torch.enable_grad():
            made[key] = guarded(paths[key], weight, wait)
    return made[key]


class GradientSource(torch.autograd.Function):
    """Gives the tensors of `make()`, and hands all their gradients to `receive` at once."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, make: Callable[[], Any], receive: Callable[[Any], None]) -> Any:
        ctx.set_materialize_grads(False)
        ctx.receive = receive
        return make()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, None, None]:
        ctx.receive(grads)
        return None, None, None


class _Tap(GradientSource):
    """The source of one bucket's weights."""
