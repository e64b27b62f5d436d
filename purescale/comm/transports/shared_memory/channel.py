"""A two-way channel between two processes on one host: data in shared rings, notices on a Unix socket.

The socket wakes the reader, orders memory on any processor, and closes when its process dies. A piece is
either copied into the ring's next slot, or lent: the reader is told where it lies, and fetches it from there.
"""

import ctypes
import mmap
import os
import socket
import struct
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from purescale.comm.failure import SIGNATURE_BYTES, abridged
from purescale.comm.group import Call

SLOTS = 16
_HEADER = mmap.PAGESIZE
# How many pieces the notice's sender has consumed so far, and the address of a lent piece.
# The signature of the new piece follows, if there is one.
_NOTICE = struct.Struct("QQ")
_CLOSE_ON_EXEC = 1
_LIBC = ctypes.CDLL(None, use_errno=True)
_Span = ctypes.c_size_t * 2  # struct iovec
_ONE_SPAN, _NO_FLAGS = ctypes.c_ulong(1), ctypes.c_ulong(0)


def new_ring(slot_bytes: int) -> int:
    """The descriptor of a ring. It has no name in any file system, and ends with its last user."""
    # A Python that was built for an old C library, as conda-forge's is, has no os.memfd_create.
    ring: int = _LIBC.memfd_create(b"purescale", _CLOSE_ON_EXEC)
    if ring < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        # Reserved now, a shortage is an OSError here and not a SIGBUS later.
        os.posix_fallocate(ring, 0, _HEADER + SLOTS * slot_bytes)
    except OSError:
        os.close(ring)
        raise
    return ring


class Message:
    """A tensor on its way through channels, piece by piece. Even an empty one is one piece."""

    def __init__(self, call: Call, x: Tensor, after: Sequence["Message"] = (), lend: bool = False) -> None:
        """One that is sent waits for those that it comes `after`, which give it its values."""
        self.call, self.tensor, self.after, self.lend = call, x, after, lend
        self.signature = abridged(call.signature(x))
        self.address, self.length = x.data_ptr(), x.nbytes
        self.moved = 0
        self.done = False

    def advance(self, length: int) -> None:
        self.moved += length
        self.done = self.moved == self.length

    def read_piece(self, channels: Sequence["Channel"]) -> bool:
        """Take the oldest piece of each channel that feeds this message, unless it is too soon."""
        length = self.next_length(channels[0])
        channels[0].read(self.address + self.moved, length)
        self.advance(length)
        return True

    def next_length(self, channel: "Channel") -> int:
        left = self.length - self.moved
        return left if channel.arrived[0].lent_at else min(left, channel.slot_bytes)


class _Arrival(NamedTuple):
    signature: bytes
    lent_at: int  # its address in the peer, or 0 if it is in the ring


class Channel:
    """The rings and the socket to one peer, and the messages that wait their turn on it."""

    def __init__(self, rank: int, pid: int, doorbell: int, sock: socket.socket, rings: Sequence[int]) -> None:
        """Takes the peer's global rank, process id and eventfd, the socket, and the rings out and in."""
        self.rank, self.pid, self._doorbell, self.socket = rank, pid, doorbell, sock
        self.closed = False
        self.sends: deque[Message] = deque()
        self.recvs: deque[Message] = deque()
        self.lent: deque[tuple[int, Message]] = deque()  # each with its place among the pieces written
        self.arrived: deque[_Arrival] = deque()
        self._written = self._freed = 0  # Those that the peer is known to have consumed are freed.
        self._consumed = self._announced = 0
        self._outgoing, self._incoming = (mmap.mmap(ring, 0) for ring in rings)
        self.slot_bytes = (len(self._outgoing) - _HEADER) // SLOTS
        self._out_address, self._in_address = (
            ctypes.addressof(ctypes.c_char.from_buffer(ring, _HEADER))
            for ring in (self._outgoing, self._incoming)
        )
        # A child, such as a data loader's worker, would keep the socket open after this process has died.
        os.register_at_fork(after_in_child=sock.close)

    def read_notices(self) -> None:
        while True:
            try:
                notice = self.socket.recv(_NOTICE.size + SIGNATURE_BYTES, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except ConnectionResetError:
                continue  # Reported ahead of the notices that the peer sent before it ended.
            if not notice:
                self.closed = True
                return
            self._freed, lent_at = _NOTICE.unpack_from(notice)
            if len(notice) > _NOTICE.size:
                self.arrived.append(_Arrival(notice[_NOTICE.size :], lent_at))
            while self.lent and self.lent[0][0] <= self._freed:
                self.lent.popleft()[1].done = True

    @property
    def has_room(self) -> bool:
        return self._written - self._freed < SLOTS and not self.closed

    def held_up(self) -> list[Message]:
        """The messages that need the peer to act."""
        unsent, unreceived = () if self.has_room else self.sends, () if self.arrived else self.recvs
        return [*(message for _, message in self.lent), *unsent, *unreceived]

    def send_piece(self) -> bool:
        """Write the next piece, or lend a whole message, which is done once the peer has consumed it."""
        message = self.sends[0]
        if not self.has_room or not all(earlier.done for earlier in message.after):
            return False
        if message.lend:
            self.lent.append((self._written + 1, message))
        else:
            slot = self._out_address + self._written % SLOTS * self.slot_bytes
            length = min(self.slot_bytes, message.length - message.moved)
            ctypes.memmove(slot, message.address + message.moved, length)
            message.advance(length)
        self._written += 1
        self._notify(message.signature, message.address if message.lend else 0)
        if message.lend or message.done:
            self.sends.popleft()
        return True

    def read(self, address: int, length: int, offset: int = 0) -> None:
        """Copy to `address` from the oldest piece."""
        if lent_at := self.arrived[0].lent_at:
            self.fetch(lent_at + offset, address, length)
        else:
            ctypes.memmove(address, self._in_address + self._consumed % SLOTS * self.slot_bytes, length)

    def fetch(self, source: int, target: int, length: int) -> None:
        """Copy straight from the peer, where Linux allows it. An OSError has its rank as the `filename`."""
        while length:
            # The kernel copies under 2 GiB at a time, so the count fits the C int that ctypes expects.
            spans = _Span(target, length), _ONE_SPAN, _Span(source, length), _ONE_SPAN
            if (count := _LIBC.process_vm_readv(self.pid, *spans, _NO_FLAGS)) <= 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), self.rank)
            source, target, length = source + count, target + count, length - count

    def slot(self, like: Tensor) -> Tensor:
        """The oldest piece, in its slot. It is this process's to read and write until `consume`."""
        start = _HEADER + self._consumed % SLOTS * self.slot_bytes
        return torch.frombuffer(self._incoming, dtype=like.dtype, offset=start)[: like.numel()]

    def consume(self) -> bool:
        """Let go of the oldest piece. False if its lender has hung up, and so may have changed it."""
        piece = self.arrived.popleft()
        self._consumed += 1
        if piece.lent_at:
            return self._notify(b"")
        if self._consumed - self._announced >= SLOTS // 4:
            self._notify(b"")
        return True

    def _notify(self, signature: bytes, lent_at: int = 0) -> bool:
        self._announced = self._consumed
        try:
            self.socket.send(_NOTICE.pack(self._consumed, lent_at) + signature, socket.MSG_NOSIGNAL)
        except ConnectionError:
            return False  # That the peer has ended also shows when its notices are read.
        return True

    def hang_up(self) -> None:
        """Take back what is lent. The peer reads the notices so far, and then finds the socket closed."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def show_backlog(self, sends: bool, recvs: bool) -> None:
        """Tell the peer whether waking this process could move anything. It is only a hint."""
        self._outgoing[0], self._outgoing[1] = sends, recvs

    def wake_peer(self, to_receive: bool) -> None:
        """Wake the peer if it has left something unsent or, given `to_receive`, unreceived."""
        if self._incoming[0] or (to_receive and self._incoming[1]):
            os.eventfd_write(self._doorbell, 1)
