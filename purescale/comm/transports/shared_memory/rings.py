"""Calls among the CPU ranks of one host, through channels.

A rank moves data whenever it starts or waits for a call, on its own core. Its helper thread sleeps until a
peer is blocked on what it has left undone, which is just when that peer's core is free.
"""

import os
import select
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from purescale.comm.failure import lost_peer, mismatch, timed_out
from purescale.comm.group import Call, CollectiveError, Wait
from purescale.comm.transports.rounds import ONE_ROUND_BYTES, combine, rounds
from purescale.comm.transports.shared_memory.channel import Channel, Message

# A peer is often just about to answer, and falling asleep costs more than this.
_SPIN_SECONDS = 300e-6
_LONGEST_NAP_MS = 32
# A lender must wait for its reader, which the sender of a pipeline's activations would rather not.
_BUFFERED_SEND_BYTES = 4 << 20
# What is fetched from a lender is reduced a part at a time, while it is still in the cache.
_FETCH_BYTES = 1 << 20


class RingTransport:
    """All groups within the host share it, so two ranks' messages keep one order across their groups."""

    def __init__(self, channels: Sequence[Channel], doorbell: int, timeout: float, *, lends: bool) -> None:
        self.lends = lends  # whether every rank may read every other's memory
        self.channel_to = {channel.rank: channel for channel in channels}
        self._timeout = timeout
        self._channels = channels
        self._by_descriptor = {channel.socket.fileno(): channel for channel in self._channels}
        self._poll = select.poll()
        for descriptor in self._by_descriptor:
            self._poll.register(descriptor, select.POLLIN)
        self._failure: CollectiveError | None = None
        self._lock = threading.RLock()
        self._is_at_work = False
        threading.Thread(target=self._help, args=(doorbell,), daemon=True, name="purescale-rings").start()

    def start(self, call: Call) -> Wait:
        messages: list[Message] = []
        recvs: list[Message] = []
        buffered = _BUFFERED_SEND_BYTES if call.kind == "exchange" else ONE_ROUND_BYTES
        with self._at_work():
            for step in rounds(call):
                outgoing, incoming = (
                    [(self.channel_to[call.group.ranks[peer]], x) for peer, x in side]
                    for side in step.transfers()
                )
                sends = [Message(step, x, recvs, self.lends and x.nbytes > buffered) for _, x in outgoing]
                if step.op:
                    recvs = [_Reduction(step, sends, [channel for channel, _ in incoming])] * len(incoming)
                else:
                    recvs = [Message(step, x) for _, x in incoming]
                for (channel, _), send in zip(outgoing, sends, strict=True):
                    channel.sends.append(send)
                for (channel, _), recv in zip(incoming, recvs, strict=True):
                    channel.recvs.append(recv)
                messages += [*sends, *recvs]
            self._move()
        return lambda: self._wait(call, messages)

    def _wait(self, call: Call, messages: list[Message]) -> None:
        began = last_news = time.monotonic()
        nap = 0
        with self._at_work():
            while not self._failure and not all(message.done for message in messages):
                if self._listen(nap):
                    self._move()
                    last_news, nap = time.monotonic(), 0
                elif time.monotonic() - last_news < _SPIN_SECONDS:
                    os.sched_yield()
                else:
                    self._fail_if_hopeless(call, messages, time.monotonic() - began > self._timeout)
                    for channel in self._channels:
                        # In a long wait, what a peer has not taken from a third rank may be the cause.
                        channel.wake_peer(bool(channel.sends or channel.lent) or nap == _LONGEST_NAP_MS)
                    nap = min(2 * nap + 1, _LONGEST_NAP_MS)
        if self._failure:
            raise self._failure

    def _fail_if_hopeless(self, call: Call, messages: list[Message], expired: bool) -> None:
        if gone := [channel.rank for channel in self._channels if channel.closed and channel.held_up()]:
            self._fail(lost_peer(gone[0], call))
        elif expired:
            late = [channel for channel in self._channels if set(messages).intersection(channel.held_up())]
            self._fail(timed_out([channel.rank for channel in late or self._channels], call, self._timeout))

    def _fail(self, error: CollectiveError) -> None:
        """A failure is final, so that the tensors of a wait that has raised are neither written nor read."""
        self._failure = self._failure or error
        for channel in self._channels:
            channel.hang_up()

    @contextmanager
    def _at_work(self) -> Iterator[None]:
        """Have the channels to oneself. An exception in here may leave a piece half moved."""
        with self._lock:
            if self._is_at_work:
                raise CollectiveError(
                    "A call began inside another, as from a signal handler. Let the handler set a flag, and "
                    "communicate between steps."
                )
            try:
                self._is_at_work = True
                yield
            except BaseException as error:
                self._fail(CollectiveError(f"A call was cut short by {error!r}, so no more can be made."))
                raise
            finally:
                self._is_at_work = False

    def _help(self, doorbell: int) -> None:
        while os.eventfd_read(doorbell):
            # If the rank itself is at work here, leave it: a peer that still waits rings again.
            if self._lock.acquire(blocking=False):
                try:
                    with self._at_work():
                        self._move()
                finally:
                    self._lock.release()

    def _listen(self, milliseconds: int) -> bool:
        ready = self._poll.poll(milliseconds)
        for descriptor, _ in ready:
            channel = self._by_descriptor[descriptor]
            channel.read_notices()
            if channel.closed:
                self._poll.unregister(descriptor)
        return bool(ready)

    def _move(self) -> None:
        """Send and receive, a piece at a time in turn, until nothing more can move."""
        try:
            while not self._failure:
                moved = False
                for channel in self._channels:
                    moved |= bool(channel.sends) and channel.send_piece()
                for channel in self._channels:
                    moved |= bool(channel.recvs and channel.arrived) and self._receive_piece(channel)
                if not moved and not self._listen(0):
                    break
        except CollectiveError as error:
            self._fail(error)
        unsent = any(channel.sends for channel in self._channels)
        for channel in self._channels:
            channel.show_backlog(unsent, bool(channel.recvs))

    def _receive_piece(self, channel: Channel) -> bool:
        message = channel.recvs[0]
        sources = message.sources if isinstance(message, _Reduction) else [channel]
        ready = [source for source in sources if source.arrived and source.recvs[0] is message]
        for source in ready:
            if (theirs := source.arrived[0].signature) != message.signature:
                sent, expected = (text.decode(errors="replace") for text in (theirs, message.signature))
                group = message.call.group
                raise CollectiveError(mismatch(source.rank, sent, group.ranks[group.rank], expected))
        try:
            if len(ready) < len(sources) or not message.read_piece(sources):
                return False
        except ProcessLookupError as error:
            raise lost_peer(error.filename, message.call) from None
        except (OSError, RuntimeError) as error:
            raise CollectiveError(f"Cannot do {message.call}: {error}") from None
        for source in sources:
            if not source.consume():
                raise lost_peer(source.rank, message.call)
            if message.done:
                source.recvs.popleft()
        return True


class _Reduction(Message):
    """Takes a piece from every peer at once, so that it can combine them in rank order."""

    def __init__(self, call: Call, sends: Sequence[Message], sources: Sequence[Channel]) -> None:
        super().__init__(call, call.output)
        self.sources = sources
        self._own = call.own
        # Reducing in place must not overtake the sending of the same elements.
        self._trails = [send for send in sends if send.tensor is self.tensor]

    def read_piece(self, channels: Sequence[Channel]) -> bool:
        length = self.next_length(channels[0])
        if any(send.moved < self.moved + length for send in self._trails):
            return False
        if channels[0].arrived[0].lent_at:
            self._fetch_and_combine(channels)
        else:
            part = slice(self.moved // self.tensor.itemsize, (self.moved + length) // self.tensor.itemsize)
            own, out = self._own[part], self.tensor[part]
            combine(self.call, [channel.slot(out) for channel in channels], own, out)
        self.advance(length)
        return True

    def _fetch_and_combine(self, channels: Sequence[Channel]) -> None:
        count = _FETCH_BYTES // self.tensor.itemsize
        # An output apart from the input can take the first peer's values, which saves a buffer.
        direct = int(self._own.data_ptr() != self.address)
        scratch = self.tensor.new_empty(len(channels) - direct, count).unbind()
        for n, (own, out) in enumerate(zip(self._own.split(count), self.tensor.split(count), strict=True)):
            values = [out] * direct + [buffer[: out.numel()] for buffer in scratch]
            for channel, value in zip(channels, values, strict=True):
                channel.read(value.data_ptr(), out.nbytes, n * _FETCH_BYTES)
            combine(self.call, values, own, out)
