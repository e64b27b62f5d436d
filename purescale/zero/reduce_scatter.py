"""The reduce-scatter of gradients, and their sums over microbatches, copies and a tie's devices."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial, reduce

import torch
from torch import Tensor

from purescale.comm.group import Handle
from purescale.layout.ownership import is_exclusive
from purescale.layout.sharded import Sharded
from purescale.trees.dry import note_role
from purescale.zero.ordering import Sequencer, Transfer
from purescale.zero.workspace import Workspace


class Reducer:
    """One call's gradients, by bucket. Sums are in float32 or wider, unless `reduce_dtype` says less.

    A gradient that fills a bucket is used where autograd left it, and copied only before a write.
    """

    def __init__(self, space: Workspace, trained: Sequence[int]) -> None:
        self._space, self._routes = space, space.routes[: len(space.layout.held)]
        self._offload = space.offload if space.layout.offload else None
        self.sequencer: Sequencer | None = None
        """That of the present phase, if it reduces."""
        self.open_stages = {stage for route in self._routes for stage in route.stages}
        self._fresh: dict[int, Sequence[Tensor | None]] = {}  # As autograd gave them.
        self._local: dict[int, Tensor] = {}  # Flat, and this rank's alone.
        self._scattered: dict[int, Tensor] = {}  # This rank's slice, not yet summed over its copies.
        self._total: dict[int, Tensor] = {}
        self._unclaimed = set(trained if self._offload is None else ())  # Those with no result's buffer yet.
        self._on_host: dict[int, Tensor] = {}  # Where offloaded totals will go.
        if self._offload is not None and trained:
            forms = [([self._routes[i].bucket.chunk], self._routes[i].sum_dtype) for i in trained]
            self._on_host = dict(zip(trained, self._offload.host_buffers(forms), strict=True))
        self._in_flight: deque[tuple[int, Handle[None], Iterator[Handle[None]]]] = deque()
        self._size_in_flight = 0

    def receive(self, index: int, grads: Sequence[Tensor | None]) -> None:
        """Take the last of a phase's gradients for a bucket, and reduce it if its turn has come."""
        self._pack(index)
        self._fresh[index] = grads
        if self.sequencer is None or not self._may_reduce(index):
            self._pack(index)
            return
        self.sequencer.advance()
        if not self.sequencer.planned and index in self._fresh:
            self.sequencer.require(Transfer(index, is_gather=False))

    def local(self, index: int) -> Tensor:
        """The bucket's flat buffer, to add to in a backward phase. Keep no view of it."""
        route = self._routes[index]
        if index in self._local:
            self._local[index] = self._writable(index, self._local[index], route.sum_dtype)
        else:
            self._local[index] = self._buffer(index, route.padded_size, route.sum_dtype).zero_()
        return self._local[index]

    def wanted(self) -> Transfer | None:
        waiting = filter(self._may_reduce, [*self._fresh, *self._local] if self.sequencer else [])
        return next((Transfer(index, is_gather=False) for index in waiting), None)

    def pack_all(self) -> None:
        for index in list(self._fresh):
            self._pack(index)

    def is_due(self, number: int) -> bool:
        return number in self._fresh

    def start(self, number: int, turn: int) -> None:
        """Start to reduce what this rank has of a bucket, be it nothing."""
        size = self._routes[number].common_size
        self._retire(down_to=self._space.most_in_flight - size)
        self._pack(number)
        if number not in self._local:
            self.local(number)
        elif self.sequencer is not None:
            self.sequencer.useful.add(turn)
        self._step(size, self._reduce(number))

    def finish(self, factor: Tensor | None) -> Sharded:
        """The gradients, times `factor`."""
        space = self._space
        if not space.moves_gradients:
            self._total, self._local = self._local, {}
        self._retire(down_to=-1)
        for index in sorted(self._scattered):
            self._step(0, self._sum_copies(index, self._scattered.pop(index)))
        self._retire(down_to=-1)
        if space.offload is not None:
            space.offload.synchronise()
        if self._offload is not None:
            factor = None if factor is None else factor.cpu()
        if factor is not None and factor.is_cpu and factor == 1:
            factor = None
        leaves = list(map(self._leaf, range(len(self._routes))))
        if space.has_ties:
            _sum_ties(space, leaves)
        for index, bucket in enumerate(space.layout.held):
            if factor is not None and not bucket.frozen:
                leaves[index].mul_(factor)
            leaves[index] = leaves[index].to(bucket.dtype)
        note_role("gradients", leaves)
        return Sharded(space.layout, leaves)

    def _may_reduce(self, index: int) -> bool:
        return self._space.reduces_each or self.open_stages.isdisjoint(self._routes[index].stages)

    def _pack(self, index: int) -> None:
        """Add what was received to the bucket's flat buffer."""
        if not (grads := self._fresh.pop(index, None)):
            return
        bucket, size = self._routes[index].bucket, self._routes[index].padded_size
        if index in self._local:
            flat = self.local(index)
            for entry, grad in zip(bucket.entries, grads, strict=True):
                if grad is not None:
                    entry.view(flat).add_(grad)
        elif len(grads) == 1 and (grad := grads[0]) is not None and _fills(grad, size, bucket.dtype):
            self._local[index] = grad.view(size).detach()
        else:
            zeros = partial(torch.zeros, dtype=bucket.compute_dtype, device=self._space.backend.device)
            parts = [
                zeros(entry.stop - entry.start) if grad is None else grad.to_dense().reshape(-1)
                for entry, grad in zip(bucket.entries, grads, strict=True)
            ]
            parts += [zeros(padding)] if (padding := size - bucket.entries[-1].stop) else []
            # One term is exact, so it needs no wider type yet.
            self._local[index] = torch.cat(parts, out=self._buffer(index, size, bucket.dtype))

    def _reduce(self, index: int) -> Iterator[Handle[None]]:
        route, part = self._routes[index], self._local.pop(index)
        if not self._space.reduces_each:
            note_role("gradients", part)  # It has held their sum over the microbatches.
        is_last = self.open_stages.isdisjoint(route.stages)
        if route.shards.size > 1:
            flat = self._on_wire(index, part)
            part = self._buffer(index, route.bucket.chunk, flat.dtype)
            yield route.shards.reduce_scatter(part, flat, label=f"reduce {route.paths[0]}")
            del flat
        if route.copies.size > 1 and self._offload is None:
            if not is_last or index in self._scattered:
                self._add(self._scattered, index, part)
            if not is_last:
                return
            part = self._scattered.pop(index, part)
        steps = self._sum_copies(index, part)
        del part  # If it is copied, it must not stay until the sum has ended.
        yield from steps

    def _sum_copies(self, index: int, part: Tensor) -> Iterator[Handle[None]]:
        if (route := self._routes[index]).copies.size > 1:
            part = self._writable(index, self._on_wire(index, part))
            yield route.copies.all_reduce(part, "sum", label=f"reduce {route.paths[0]}")
        if self._offload is None:
            self._add(self._total, index, part)
        else:
            has_some, self._total[index] = index in self._total, self._on_host[index]
            yield self._offload.download(self._total[index], part, add=has_some)

    def _step(self, size: int, steps: Iterator[Handle[None]]) -> None:
        if (handle := next(steps, None)) is not None:
            self._in_flight.append((size, handle, steps))
            self._size_in_flight += size

    def _retire(self, *, down_to: int) -> None:
        # This may start a sum over copies. It runs only at a reduction's turn, so ranks agree on the order.
        while self._in_flight and self._size_in_flight > down_to:
            size, handle, steps = self._in_flight.popleft()
            self._size_in_flight -= size
            handle.wait()
            self._step(size, steps)

    def _leaf(self, index: int) -> Tensor:
        space, bucket, size = self._space, self._routes[index].bucket, len(self._routes[index].span)
        self._on_host.pop(index, None)
        if index in self._total:
            return self._writable(index, self._total.pop(index))[:size].detach()
        device = space.backend.device if self._offload is None else "cpu"
        zeros = torch.zeros(1 if bucket.frozen else size, dtype=bucket.dtype, device=device)
        return zeros.expand(size).detach()

    def _add(self, sums: dict[int, Tensor], index: int, part: Tensor) -> None:
        if index in sums:
            sums[index] = self._writable(index, sums[index]).add_(part)
        else:
            sums[index] = part.to(self._routes[index].sum_dtype)

    def _on_wire(self, index: int, x: Tensor) -> Tensor:
        dtype = (x.is_floating_point() and self._space.layout.reduce_dtype) or self._routes[index].sum_dtype
        return x if dtype is x.dtype else self._buffer(index, x.numel(), dtype).copy_(x)

    def _writable(self, index: int, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or x.dtype
        return x if dtype is x.dtype and is_exclusive(x) else self._buffer(index, x.numel(), dtype).copy_(x)

    def _buffer(self, index: int, size: int, dtype: torch.dtype) -> Tensor:
        """The first buffer that has the result's size and type becomes the result."""
        bucket = self._routes[index].bucket
        if index not in self._unclaimed or (size, dtype) != (bucket.chunk, bucket.dtype):
            return self._space.pool.scratch(size, dtype)
        self._unclaimed.remove(index)
        return self._space.pool.lasting(index, size, dtype)


def _sum_ties(space: Workspace, leaves: list[Tensor]) -> None:
    """Over the pipeline devices that hold one bucket."""
    terms = {}
    for index, bucket in enumerate(space.layout.held):
        if not bucket.frozen and len(devices := space.layout.devices(bucket)) > 1:
            leaves[index] = leaves[index].to(space.routes[index].sum_dtype)
            terms[index] = {device: torch.empty_like(leaves[index]) for device in devices}
    sends = [(device, leaves[index]) for index in terms for device in terms[index]]
    recvs = [pair for by_device in terms.values() for pair in by_device.items()]
    space.pipe.group.exchange(sends, recvs, label="tied gradients").wait()
    for index, by_device in terms.items():
        leaves[index] = reduce(Tensor.add_, by_device.values())  # In one order, so the copies stay equal.


def _fills(grad: Tensor, size: int, dtype: torch.dtype) -> bool:
    """Whether its memory can serve as a bucket's flat buffer."""
    is_plain = type(grad) is Tensor and grad.layout is torch.strided and not (grad.is_conj() or grad.is_neg())
    return is_plain and grad.dtype is dtype and grad.numel() == size and grad.is_contiguous()
