"""CPU tensors over gloo's sends and receives. All of a rank's groups share one socket to each peer.

gloo's own collectives need a process group for each set of ranks. They take no tag and abort the process if
ranks' calls differ, so none could start before all ranks were there. Its all-reduce is also slow in float16,
and goes round a ring, so a vote would take two hops for each rank.
"""

import threading
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from purescale.comm.failure import lost_peer, timed_out
from purescale.comm.group import FEW_RANKS, Call, Wait, as_bytes, writing_to
from purescale.comm.transports.rounds import by_doubling, combine, rounds

Tagged = Sequence[tuple[int, Tensor, int]]  # the peer's global rank, tensor, tag
# What each peer gets in a round of a large all-reduce. Larger buffers would be fresh pages every time.
_ROUND_BYTES = 4 << 20


class GlooTransport:
    """gloo matches transfers by tag alone, and answers a wrong size or dtype with garbage or an abort.

    So a tag here hashes the transfer's signature and its place in line: transfers that differ never meet.
    """

    def __init__(self, process_group: Any, timeout: float) -> None:
        self.timeout = timeout
        self.awaited: dict[int, int] = {}
        """For each thread that waits, the peer."""
        self._gloo = process_group
        self._counts = Counter[tuple[object, ...]]()  # of each group's collectives, and of its transfers

    def start(self, call: Call) -> Wait:
        if call.uneven:
            return self._post(call, self._counts)
        self._counts[call.group.name,] += 1
        number, counts = self._counts[call.group.name,], Counter[tuple[object, ...]]()
        steps = rounds(call, _ROUND_BYTES * call.group.size)
        if len(steps) == 1 and call.group.size <= FEW_RANKS:
            return self._post(steps[0], counts, number)
        errors: list[Exception] = []

        # Peers need the later rounds even if this rank computes, or waits for something else first.
        def all_rounds() -> None:
            try:
                with writing_to(call.output):
                    for step in _with_few_peers(steps):
                        self._post(step, counts, number)()
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=all_rounds, daemon=True)
        thread.start()

        def wait() -> None:
            thread.join()
            if errors:
                raise errors[0]

        return wait

    def _post(self, call: Call, counts: Counter[tuple[object, ...]], number: int = 0) -> Wait:
        def tagged(way: str, peer: int, x: Tensor) -> tuple[int, Tensor, int]:
            counts[sequence := (call.group.name, way, peer)] += 1
            tag = zlib.crc32(f"{number} {counts[sequence]} {call.signature(x)}".encode()) >> 1
            return call.group.ranks[peer], x, tag

        outgoing, incoming = call.transfers()
        sends = [tagged("to", *each) for each in outgoing]
        recvs = [tagged("from", *each) for each in incoming]
        if not call.op:
            return self.transfer(call, sends, recvs)
        own = call.own
        # An output apart from the input can take the first peer's values, which saves a buffer.
        direct = int(own.data_ptr() != call.output.data_ptr())
        recvs = [*recvs[:direct], *((peer, torch.empty_like(x), tag) for peer, x, tag in recvs[direct:])]
        wait_for_transfers = self.transfer(call, sends, recvs)

        def wait() -> None:
            wait_for_transfers()
            combine(call, [x for _, x, _ in recvs], own, call.output)

        return wait

    def transfer(self, purpose: object, sends: Tagged, recvs: Tagged) -> Wait:
        """Start raw transfers; errors say that they were for `purpose`."""
        works: list[tuple[int, dist.Work]] = []
        for post, transfers in ((self._gloo.recv, recvs), (self._gloo.send, sends)):
            for peer, x, tag in transfers:
                try:
                    works.append((peer, post([as_bytes(x)], peer, tag)))
                except RuntimeError as error:
                    raise lost_peer(peer, purpose) from error

        def wait() -> None:
            deadline, thread = time.monotonic() + self.timeout, threading.get_ident()
            while works:
                peer, work = works[0]
                self.awaited[thread] = peer
                try:
                    work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0) + 0.002))
                except RuntimeError as error:
                    if time.monotonic() < deadline:
                        raise lost_peer(peer, purpose) from error
                    raise timed_out([peer], purpose, self.timeout) from error
                del works[0]
            self.awaited.pop(thread, None)

        return wait

    def hang_up(self, peer: int) -> None:
        """Make every wait fail, here and on the peers. gloo does that only when a wait times out."""
        with suppress(RuntimeError):
            self._gloo.recv([torch.empty(1, device="cpu")], peer, 0).wait(timedelta(milliseconds=1))


def _with_few_peers(steps: list[Call]) -> Iterator[Call]:
    for step in steps:
        yield from [step] if step.uneven or step.group.size <= FEW_RANKS else by_doubling(step)
