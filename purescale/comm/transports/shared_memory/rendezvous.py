"""Sets up shared memory among the ranks of one node."""

import ctypes
import mmap
import os
import secrets
import socket
import struct
from contextlib import ExitStack, suppress

from purescale.comm.agreement import raising_together
from purescale.comm.backend import Backend
from purescale.comm.collectives import all_gather_json
from purescale.comm.transports.shared_memory.channel import SLOTS, Channel, new_ring
from purescale.comm.transports.shared_memory.rings import RingTransport

# What a rank's outgoing rings hold in all. It maps as much again for those coming in.
RING_BYTES = 8 << 20
_SMALLEST_SLOT = 64 << 10
_CREDENTIALS = struct.Struct("iII")  # process, user, group


def over_shared_memory(backend: Backend, timeout: float) -> RingTransport | None:
    """The ranks of `backend`, joined by shared memory; None, on all of them, if any cannot have it.

    Each rank calls every peer to offer it a ring. All ranks end a stage before any starts the next, so none
    blocks. What is in `scaffolding` is closed afterwards, and what is in `kept` only if a stage fails.
    """
    group, scaffolding, kept = backend.group, ExitStack(), ExitStack()
    address = f"\0purescale-{secrets.token_hex(16)}"  # abstract, so it is in no file system
    sample = ctypes.create_string_buffer(address.encode())
    everyone = all_gather_json(group, (address, ctypes.addressof(sample)))
    addresses, samples = zip(*everyone, strict=True)
    offers: dict[int, tuple[socket.socket, int]] = {}
    channels: dict[int, Channel] = {}

    def listen() -> tuple[socket.socket, int]:
        kept.callback(os.close, doorbell := os.eventfd(0))
        listener = scaffolding.enter_context(_new_socket())
        listener.bind(address)
        listener.listen(group.size)
        return listener, doorbell

    def offer() -> None:
        pages = max(RING_BYTES // len(group.peers) // SLOTS, _SMALLEST_SLOT) // mmap.PAGESIZE
        for peer in group.peers:
            # A pair keeps the socket on which its higher rank called.
            sock = (kept if peer < group.rank else scaffolding).enter_context(_new_socket())
            sock.connect(addresses[peer])
            _own_process_at(sock)
            scaffolding.callback(os.close, ring := new_ring(pages * mmap.PAGESIZE))
            socket.send_fds(sock, [str(group.rank).encode()], [ring, doorbell])
            offers[peer] = sock, ring

    def accept() -> None:
        for _ in group.peers:
            with listener.accept()[0] as sock:
                pid = _own_process_at(sock)
                sock.setblocking(False)
                name, (incoming, their_doorbell), _, _ = socket.recv_fds(sock, 16, 2)
                scaffolding.callback(os.close, incoming)
                kept.callback(os.close, their_doorbell)
                os.set_inheritable(their_doorbell, False)
                called, outgoing = offers[peer := int(name)]
                chosen = called if peer < group.rank else kept.enter_context(sock.dup())
            chosen.setblocking(True)
            channels[peer] = Channel(group.ranks[peer], pid, their_doorbell, chosen, (outgoing, incoming))

    def can_read(peer: int) -> bool:
        found = ctypes.create_string_buffer(len(address))
        with suppress(AttributeError, OSError):
            channels[peer].fetch(samples[peer], ctypes.addressof(found), len(found))
        return bool(found.raw == addresses[peer].encode())

    with scaffolding, kept:
        try:
            listener, doorbell = raising_together(backend, listen, kinds=[AttributeError])
            for stage in offer, accept:
                raising_together(backend, stage, kinds=[AttributeError])
        # A system may lack a call, and a message lacks its descriptors if this process may open no more.
        except (AttributeError, OSError, ValueError):
            return None
        lends = all(all_gather_json(group, all(map(can_read, channels))))
        kept.pop_all()
    return RingTransport(list(channels.values()), doorbell, timeout, lends=lends)


def _new_socket() -> socket.socket:
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    sock.setblocking(False)
    return sock


def _own_process_at(sock: socket.socket) -> int:
    """The id of the process at the other end, which must be this user's."""
    pid, user, _ = _CREDENTIALS.unpack(
        sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )
    if user != os.geteuid():
        raise PermissionError(f"Process {pid} is another user's.")
    return int(pid)
