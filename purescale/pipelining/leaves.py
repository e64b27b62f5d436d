"""A device's weights as leaves of autograd, and the way from their gradients to a session's sum."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias
from weakref import proxy

import torch
from torch import Tensor

from purescale.pipelining.aliases import ReadOnly
from purescale.spmd.tensor import local_of
from purescale.trees.params import Params
from purescale.zero.lazy_weights import LazyWeight, guarded
from purescale.zero.reach import refuse_stray_backward
from purescale.zero.session import Session
from purescale.zero.workspace import Workspace

Add: TypeAlias = Callable[..., object]
"""`add(total, *factors)` adds a gradient, in place, to a tensor that is shaped like the weight."""
Deferred: TypeAlias = list[tuple[str, Add, "ReadOnly"]]

_WROTE_FACTOR = (
    "a factor of a weight's gradient was written in place before W could use it. Leave the gradients that a "
    "backward function is given, and what forward has saved, as they are; or use a schedule with whole B's"
)


class LeafWeights:
    """Each weight is a leaf of its own, so that a backward pass can leave out just some of them."""

    def __init__(self, space: Workspace, weights: Mapping[str, Tensor], session: Session) -> None:
        session.wait()
        layout = space.layout
        if space.split_weights:
            weights = {path: local_of(weight) for path, weight in weights.items()}
        self.session, self.mesh, self._outline = session, space.mesh, layout.outline
        self._entries = {entry.path: entry for bucket in layout.held for entry in bucket.entries}
        self._buckets = {entry.path: n for n, bucket in enumerate(layout.held) for entry in bucket.entries}
        self.weights = {path: weight.detach() for path, weight in weights.items()}
        for path in self.weights.keys() - layout.outline.frozen:
            hook = partial(LeafWeights._take_grad, proxy(self), path)
            self.weights[path].requires_grad_().register_post_accumulate_grad_hook(hook)
        self.wholes = self.weights
        if space.split_weights:
            with torch.enable_grad():
                self.wholes = {path: space.as_whole(0, path, x) for path, x in self.weights.items()}
        self.paths = {id(weight): path for path, weight in self.weights.items()}
        self.may_meet_hooks = False
        """Whether any hook was registered in a forward pass. Looking for them costs time."""
        self._memories = {w.untyped_storage().data_ptr() for w in weights.values() if type(w) is Tensor}
        self._named: dict[tuple[str, ...], Params] = {}
        self._is_backward = False

    def holds(self, tensor: Tensor) -> bool:
        """Whether the tensor is a weight, or a view of one."""
        if type(tensor) is Tensor and tensor.layout == torch.strided:
            return tensor.untyped_storage().data_ptr() in self._memories
        return isinstance(tensor, LazyWeight)

    def named(self, names: tuple[str, ...]) -> Params:
        """What a stage with these names sees."""
        if names not in self._named:
            with torch.enable_grad():
                paths = {name: self._outline.first_name(name) for name in names}
                weights = {path: guarded(path, self.wholes[path]) for path in paths.values()}
            params = Params({name: weights[paths[name]] for name in names})
            self._named[names] = Params.tree_unflatten(self.session.marked(params.structure), params.values())
        return self._named[names]

    @contextmanager
    def accumulating(self, paths: Iterable[str], later: Collection[str] = ()) -> Iterator[Deferred]:
        """Run a backward pass in here. The gradients of the weights in `later` go into the list instead.

        `paths` has one for each `add` to come, so that a bucket is reduced as soon as it is complete.
        """
        self._expected = Counter([self._buckets[path] for path in paths if path not in later])
        self._is_backward, self._later, self._deferred = True, later, Deferred()
        try:
            yield self._deferred
        finally:
            self._is_backward, self._deferred = False, []

    def add(self, path: str, add: Add, *factors: Tensor) -> None:
        """Gradients are summed on the stream of the call, though a stage may make them on a side stream."""
        stream = self.session.stream
        if stream is not None and (maker := torch.accelerator.current_stream(stream.device)) != stream:
            stream.wait_stream(maker)
            for factor in factors:
                factor.record_stream(stream)
            with stream:
                self.add(path, add, *factors)
        elif path in self._later:
            self._deferred.append((path, add, ReadOnly(factors, _WROTE_FACTOR)))
        else:
            self.session.reach.missing.discard(path)
            add(self._entries[path].view(self.session.reducer.local(bucket := self._buckets[path])), *factors)
            self._expected[bucket] -= 1
            if not self._expected[bucket]:
                self.session.reducer.receive(bucket, ())

    def _take_grad(self, path: str, weight: Tensor) -> None:
        grad, weight.grad = weight.grad, None
        if not self._is_backward:
            refuse_stray_backward(repr(path))
        elif grad is not None:
            self.add(path, Tensor.add_, grad)
