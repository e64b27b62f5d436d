"""The engine of real processes: it sends each call the best way for its tensors."""

import os
import socket
import weakref
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from purescale.comm.backend import Backend, Engine
from purescale.comm.collectives import all_gather_json
from purescale.comm.failure import SIGNATURE_BYTES, abridged, mismatch
from purescale.comm.group import Call, CollectiveError, Group, Wait
from purescale.comm.transports.gloo import GlooTransport
from purescale.comm.transports.history import MODULUS, CallHistory, first_mismatch
from purescale.comm.transports.nccl import NcclTransport
from purescale.comm.transports.shared_memory.rendezvous import over_shared_memory
from purescale.comm.transports.shared_memory.rings import RingTransport
from purescale.comm.transports.watchdog import Watchdog
from purescale.trees.private import untransformed

_LONGEST_TIMEOUT = 1e6
_SETUP_SECONDS = 60
_CHECKING_TAG = 2**31 - 1


@dataclass(frozen=True)
class Options:
    timeout: float
    shared_memory: bool
    check_calls: bool

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout <= _LONGEST_TIMEOUT:
            raise ValueError(
                f"timeout must be seconds, above 0 and up to {_LONGEST_TIMEOUT:g}, not {self.timeout!r}."
            )

    @property
    def setup_timeout(self) -> timedelta:
        """A short timeout is meant for calls, and must not fail ranks that are still starting."""
        return timedelta(seconds=max(self.timeout, _SETUP_SECONDS))


def new_world(store: dist.Store, rank: int, size: int, device: torch.device, options: Options) -> "World":
    """torch's default group gets no `device_id`, so it costs no NCCL communicator unless the user uses it."""
    has_nccl = device.type == "cuda" and dist.is_nccl_available()
    if has_nccl:
        # Groups have calls in flight at once. NCCL promises no deadlock only if it keeps their launch order.
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    dist.init_process_group(backend, None, options.setup_timeout, size, rank, store)
    return World(device, options, owns_default_group=True)


class World:
    """This process among those of torch's default process group. Its groups share its transports."""

    def __init__(self, device: torch.device, options: Options, *, owns_default_group: bool) -> None:
        self.device = device
        self._rank, everyone = dist.get_rank(), tuple(range(dist.get_world_size()))
        timeout = options.setup_timeout
        # A gloo group costs a socket for each peer. Our tags keep our transfers apart from a user's own.
        of_all: Any = dist.group.WORLD if owns_default_group else dist.new_group(None, timeout, "gloo")
        self._store = of_all.get_group_store()
        self.history, self.gloo = CallHistory(), GlooTransport(of_all, timeout.total_seconds())
        self.watchdog = Watchdog(self._store, options.timeout, self.history, self.gloo)
        weakref.finalize(self, self.watchdog.stop)
        self.rings: RingTransport | None = None
        self.nccl: NcclTransport | None = None
        self._groups: list[DistributedGroup] = []
        self._checked_calls: int | None = None

        starting = Engine(device, self._join)
        group = Backend(starting, everyone).group
        # Two of torchrun's nodes may be containers with one host name, or a test on one machine.
        node = f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}"
        # A device's number says nothing of which GPU it is: each rank may see other GPUs.
        nodes, gpus = zip(*all_gather_json(group, (node, _identify_gpu(device))), strict=True)
        self.has_own_gpus = None not in gpus and len(set(gpus)) == len(gpus)
        if options.shared_memory and nodes.count(node) > 1:
            neighbours = Backend(starting, tuple(rank for rank in everyone if nodes[rank] == node))
            self.rings = over_shared_memory(neighbours, options.timeout)
        if self.has_own_gpus and dist.is_nccl_available() and group.size > 1:
            # torch ends the process at this timeout, so it leaves the watchdog time to say why.
            self.nccl = NcclTransport(group, device, of_all.group_name, 1.25 * timeout)
            self.watchdog.nccl_device = device
        self.gloo.timeout, self._checked_calls = options.timeout, 0 if options.check_calls else None
        self.backend = Backend(Engine(device, self._join), everyone)

    def _join(self, ranks: tuple[int, ...]) -> Group:
        is_near = self.rings and set(ranks) - {self._rank} <= self.rings.channel_to.keys()
        group = DistributedGroup(ranks, ranks.index(self._rank), self, (is_near and self.rings) or self.gloo)
        for other in self._groups:
            group.parts += [other] if set(other.ranks) <= set(ranks) else []
            other.parts += [group] if set(ranks) <= set(other.ranks) else []
        self._groups.append(group)
        return group

    def check(self, call: Call) -> None:
        """Under `check_calls`, a rank and its peers in a call first tell each other what they called.

        All groups share one tag, so it also catches ranks that use their groups in different orders.
        """
        if self._checked_calls is None:
            return
        number = self._checked_calls = self._checked_calls + 1
        group = call.group
        texts = {group.ranks[peer]: f"{call.signature_with(peer)} among {group.name}" for peer in call.flows}
        notes = {peer: bytearray(abridged(text).ljust(SIGNATURE_BYTES)) for peer, text in texts.items()}
        answers = {peer: bytearray(SIGNATURE_BYTES) for peer in notes}
        sends, recvs = (
            [(peer, torch.frombuffer(note, dtype=torch.uint8), _CHECKING_TAG) for peer, note in side.items()]
            for side in (notes, answers)
        )
        self.watchdog.watched(call, self.gloo.transfer(f"call {number}, {call}", sends, recvs))()
        for peer, answer in answers.items():
            if answer != notes[peer]:
                difference = mismatch(peer, answer.decode(errors="replace").rstrip(), self._rank, texts[peer])
                raise CollectiveError(f"{difference} It is call {number} of rank {self._rank}.")

    def finish(self) -> None:
        """Complete the calls that nobody waited for, since peers may depend on them, and the checks."""
        while self.watchdog.unwaited:
            self.watchdog.unwaited.popitem()[0]()
        self.backend.checks.require()
        if self.nccl:  # The last rank to end compares the calls since the last vote.
            self.watchdog.publish()
            self._store.add("purescale/balance", sum(group.balance for group in self._groups))
            is_last = self._store.add("purescale/ended", 1) == self.backend.size
            if is_last and self._store.add("purescale/balance", 0) % MODULUS:
                _require_match({rank: each.calls for rank, each in enumerate(self.watchdog.everyone())})


def _identify_gpu(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def _require_match(histories: dict[int, Any]) -> None:
    if difference := first_mismatch(histories):
        raise CollectiveError(difference)


class DistributedGroup(Group):
    """CPU tensors go between hosts. GPU tensors go over NCCL or, on a shared GPU, by way of the host.

    NCCL pairs calls by their order alone. So the hosts' votes also add up checksums of those calls.
    """

    def __init__(
        self, ranks: tuple[int, ...], rank: int, world: World, host: GlooTransport | RingTransport
    ) -> None:
        super().__init__(ranks, rank)
        self._world = world
        self.host = host
        self.parts = [self]
        """The groups whose ranks are all in this one."""
        self.balance = 0
        """This rank's term of a sum that is 0 while the ranks' calls to NCCL agree."""

    def start(self, call: Call) -> Wait:
        world, x = self._world, call.input
        if not x.is_cpu and x.device != world.device:
            # For another GPU, NCCL would set up a new communicator, and wait for peers to do the same.
            raise ValueError(
                f"This rank communicates tensors on {world.device} or the CPU, not on "
                f"{x.device}: move it to backend.device."
            )
        world.check(call)
        term = world.history.note(call)
        if not x.is_cpu and world.nccl:
            self.balance = (self.balance + term) % MODULUS
            finish = world.nccl.start(call)
        elif not x.is_cpu:
            finish = call.start_on_copies(self.host.start, device="cpu")
        elif world.nccl and (call.kind, call.op, x.dtype) == ("all_reduce", "sum", torch.float64):
            return self._start_with_balance(call)
        else:
            finish = self.host.start(call)
        return world.watchdog.watched(call, finish)

    def _start_with_balance(self, call: Call) -> Wait:
        with untransformed():
            own = call.input.new_tensor([sum(part.balance for part in self.parts)])
            table = torch.cat([call.input, own])
        longer = replace(call, input=table, output=table)
        wait_for_sums = self._world.watchdog.watched(call, self.host.start(longer))

        def wait() -> None:
            wait_for_sums()
            call.output.copy_(table[:-1])
            if int(table[-1]) % MODULUS:
                histories = all_gather_json(self, self._world.history.calls())
                _require_match(dict(zip(self.ranks, histories, strict=True)))

        return wait
