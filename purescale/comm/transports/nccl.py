"""GPU tensors over NCCL's own collectives. Waiting orders streams, and never blocks the host."""

from collections.abc import Callable
from datetime import timedelta
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from purescale.comm.group import Call, Group, Wait, as_bytes
from purescale.comm.private import new_group
from purescale.trees.private import untransformed

_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class NcclTransport:
    """A process group has one communicator and one stream, which its first call makes, with all its ranks.

    That blocks their hosts, but cannot deadlock ranks that make their calls in one order. So a group gets its
    own in its first collective, and a directed pair in its first `transfer`. An exchange may lack some ranks
    of its group, and uses that of all ranks, which is made at once.
    """

    def __init__(self, everyone: Group, device: torch.device, name: str, timeout: timedelta) -> None:
        self._name, self._timeout = name, timeout
        self._of_all = new_group(everyone.ranks, f"{name} all", timeout)
        self._process_groups = {everyone.name: self._of_all}
        dist.all_reduce(torch.zeros(1, device=device), group=self._of_all, async_op=True)

    def start(self, call: Call) -> Wait:
        if call.op and call.input.dtype == torch.int16:
            return call.start_on_copies(self.start, dtype=torch.int32)  # NCCL has no 16-bit integers.
        works = _launch(call, *self._route(call))
        starter = torch.accelerator.current_stream(call.input.device)

        def wait() -> None:
            for work in works:
                work.wait()
            # Once waited for, a tensor's memory may go to new work on the stream that it was made on.
            if (waiter := torch.accelerator.current_stream(call.input.device)) != starter:
                for tensor in chain(*call.memory()):
                    tensor.record_stream(waiter)

        return wait

    def _route(self, call: Call) -> tuple[Any, Callable[[int], int]]:
        """The call's process group, and each peer's number in it."""
        group = call.group
        if call.pair:
            ends = [group.ranks[end] for end in call.pair]
            return self._made(f"{ends[0]} to {ends[1]}", call), lambda peer: int(peer > group.rank)
        if call.kind == "exchange":
            return self._of_all, group.ranks.__getitem__
        return self._made(group.name, call), int

    def _made(self, name: str, call: Call) -> Any:
        if name not in self._process_groups:
            group, label = call.group, f"first {call.name} on the GPU"
            with untransformed():
                # The hosts meet first: NCCL would wait for a missing rank without saying which.
                x, y = torch.zeros(2, 1, device="cpu")
                if call.pair:
                    peer = sum(call.pair) - group.rank
                    group.exchange([(peer, x)], [(peer, y)], label=label).wait()
                else:
                    group.all_reduce(x, label=label).wait()
            ranks = [group.ranks[end] for end in call.pair] if call.pair else group.ranks
            self._process_groups[name] = new_group(sorted(ranks), f"{self._name} {name}", self._timeout)
        return self._process_groups[name]


def _launch(call: Call, process_group: Any, number_of: Callable[[int], int]) -> list[Any]:
    # What is only moved goes as bytes, since NCCL lacks some dtypes.
    x, out = (_as_real(t) if call.op else as_bytes(t) for t in (call.input, call.output))
    options = {"group": process_group, "async_op": True}
    match call.kind:
        case "all_reduce":
            return [dist.all_reduce(x, _OPS[call.op], **options)]
        case "reduce_scatter":
            return [_reduce_scatter(out, x, **options)]
        case "all_gather":
            return [_all_gather(out, x, **options)]
        case "broadcast":
            return [dist.broadcast(x, group_src=call.src, **options)]
    batch = [
        dist.P2POp(post, as_bytes(tensor), group=process_group, group_peer=number_of(peer))
        for post, transfers in zip((dist.isend, dist.irecv), call.transfers(), strict=True)
        for peer, tensor in transfers
        if tensor.numel()
    ]
    return dist.batch_isend_irecv(batch) if batch else []


def _as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x).flatten() if x.is_complex() else x
