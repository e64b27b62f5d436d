"""Carrying messages between devices, when only the sender knows their size.

A message is a description, which goes from host to host, and a payload on the device. For each, both ends set
aside as much room as recent messages on that route needed, so a receive is posted before anything is known.
What does not fit follows when the transfer is waited for. No size is ever read from the device.

In a steady call, both ends assume a description that the last two calls had, and no host waits for it.
A sender that has another sends a blank one, with a payload of zeros, and the call is void. Ranks that split
values must all find so, and a gradient's description has only a part's shape, so its activation decides.
"""

import struct
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import proxy

import torch
from torch import Tensor

from purescale.comm import Backend, Handle
from purescale.gradients.batches.cutting import CutBatch
from purescale.gradients.steady import CallPath
from purescale.pipelining.messages import VOID, StageMessage, decode, encode
from purescale.pipelining.program import Address, SendRecv
from purescale.pipelining.stage import Stage

_HEAD = struct.Struct("qq")  # A description begins with its own size and the payload's.
_REMEMBERED = 16
_SENDS_UNWAITED = 4  # Waiting for a send at once would tie its sender to the receiver's pace.


class _Started(NamedTuple):
    host: Tensor
    payload: Tensor
    rooms: tuple[int, int]
    handles: list[Handle[None]]
    """That of the description comes first."""
    assumed: bytes


class P2P:
    """One device's transfers along the `pipe` axis. Both ends call `start`, and later `wait`."""

    def __init__(self, pipe: Backend, stages: Sequence[Stage], *, has_aux: bool) -> None:
        self.pipe, self._stages, self._has_aux = pipe, stages, has_aux
        self._sizes: dict[Hashable, deque[Any]] = defaultdict(lambda: deque([(_HEAD.size, 0)], _REMEMBERED))
        self._started: dict[SendRecv, _Started] = {}
        self._sent: deque[list[Handle[None]]] = deque()
        self._histories: dict[bool, dict[Hashable, tuple[Any, bool]]] = defaultdict(dict)
        self._unread: list[tuple[SendRecv, Tensor, Handle[None]]] = []
        self.is_out_of_step = False
        """Whether this device has left a call, in which the others go on."""

    def begin(self, path: CallPath, has_backward: bool, batch: CutBatch | None) -> None:
        """Begin a call. A device whose batch has other shapes than the last assumes nothing, if all agree."""
        self._path, self._history, self._remembers = proxy(path), self._histories[has_backward], bool(batch)
        # On a payload of the wrong form, a stage may fail while other replicas wait in its collectives.
        self._assumes = path.assumes and not path.communicates
        self._is_real: dict[Address, bool] = {}  # For each gradient that may be assumed.
        if batch:
            shapes = hash(tuple(x.shape for _, x in batch.tensors()))
            extremes, path.listen = torch.tensor([shapes, -shapes], device="cpu"), self.listen
            vote = self.pipe.group.all_reduce(extremes, "max", label="the batch's description")
            self._batches_differ = vote.then(lambda _: bool(extremes.sum()))
            if not self._remember("batch", shapes) and self._assumes:
                self._assumes = self._batches_differ.wait()  # Then some device may be assuming.
                path.is_void |= self._assumes

    def listen(self) -> None:
        """Wait for what was assumed, and see if it holds. After the closing vote, it has all been sent."""
        self._path.is_void |= self._batches_differ.wait()
        while self._unread:
            transfer, host, handle = self._unread.pop()
            handle.wait()
            if transfer.source != self.pipe.rank:
                self._read(transfer, host)

    def start(self, transfer: SendRecv, message: StageMessage | None) -> None:
        """Start to send the message or, given none, to receive it."""
        host_room, room = map(max, zip(*self._route(transfer), strict=True))
        kind, stage, number = transfer.address
        may_assume = self._assumes and (kind != "gradient" or transfer.address in self._is_real)
        last, is_repeated = self._history.get(transfer, (b"", False))
        assumed = last if may_assume and is_repeated and last[_HEAD.size] else b""
        host_room, is_blank = max(host_room, len(assumed)), False
        if message is None:
            host = torch.empty(host_room, dtype=torch.uint8, device="cpu")
            payload = torch.empty(room, dtype=torch.uint8, device=self.pipe.device)
        else:
            description, payload, size = encode(message, self.pipe.device, room)
            text = _HEAD.pack(_HEAD.size + len(description), size) + description
            if is_blank := message is VOID or text != (assumed or text):
                self._path.is_void, like = True, assumed or text
                text = like[: _HEAD.size].ljust(len(like), b"\0")
                payload = payload.new_zeros(max(room, _HEAD.unpack_from(text)[1]))
            self._remember(transfer, text)
            host = torch.frombuffer(bytearray(text.ljust(host_room)), dtype=torch.uint8)
        if assumed and kind == "activation":
            self._is_real["gradient", stage - 1, number] = not is_blank
        handles = self._exchange(transfer, host[:host_room], payload[:room])
        self._started[transfer] = _Started(host, payload, (host_room, room), handles, assumed)

    def wait(self, transfer: SendRecv) -> StageMessage | None:
        """Move what did not fit. The receiver gets the message."""
        host, payload, (host_room, room), handles, assumed = self._started.pop(transfer)
        is_sender = transfer.source == self.pipe.rank
        if assumed:
            self._unread.append((transfer, host, handles.pop(0)))
        if not is_sender:
            _wait(handles)
        host_size, size = sizes = _HEAD.unpack_from(assumed or host.numpy().data)
        self._route(transfer).append(sizes)
        host, payload = _grown(host, host_size), _grown(payload, size)
        rest = self._exchange(transfer, host[host_room:host_size], payload[room:size])
        if is_sender:
            self._sent.append(handles + rest)
            if len(self._sent) > _SENDS_UNWAITED:
                _wait(self._sent.popleft())
            return None
        _wait(rest)
        text = assumed or self._read(transfer, host)
        if not (text[_HEAD.size] and self._is_real.get(transfer.address, True)):
            return VOID
        kind, stage, _ = transfer.address
        # Only what the user's own code returns may be a pickle. `split` has seen whether its stages' is.
        is_users = kind == "activation" and getattr(self._stages[stage - 1].fn, "may_return_objects", True)
        takes_objects = is_users or (kind == "result" and self._has_aux)
        if message := decode(text[_HEAD.size :], payload, takes_objects):
            return message
        self.is_out_of_step = True
        raise ValueError(
            f"device {transfer.source} sends a pickle as its {kind}, where only data is expected. If the "
            "module's parts hand on objects of your own, give ps.split an example for which they do too"
        )

    def drain(self) -> None:
        """Wait for all that was started, and drop what was not read. Every device must be at one step."""
        while self._sent:
            _wait(self._sent.popleft())
        while self._started:
            _wait(self._started.popitem()[1].handles)

    def _read(self, transfer: SendRecv, host: Tensor) -> bytes:
        text: bytes = host.numpy()[: _HEAD.unpack_from(host.numpy().data)[0]].tobytes()
        self._path.is_void |= not text[_HEAD.size]
        self._remember(transfer, text)
        return text

    def _remember(self, key: Hashable, value: Any) -> bool:
        """It says whether the last call had it too."""
        is_repeated = bool(value == self._history.get(key, (None,))[0])
        if self._remembers:  # An asynchronous run never repeats a transfer.
            self._history[key] = value, is_repeated
        return is_repeated

    def _exchange(self, transfer: SendRecv, host: Tensor, payload: Tensor) -> list[Handle[None]]:
        (kind, stage, number), source, destination = transfer
        label = f"{kind} {number} of stage {stage}"
        # What goes to every device is not worth a NCCL communicator for each pair.
        send = partial(self.pipe.group.transfer, own_stream=kind in ("activation", "gradient"))
        parts = (host, f"{label}, its description"), (payload, label)
        return [send(x, source, destination, label=name) for x, name in parts if x.numel()]

    def _route(self, transfer: SendRecv) -> deque[tuple[int, ...]]:
        return self._sizes[transfer.address[:2], transfer.source, transfer.destination]


def _wait(handles: list[Handle[None]]) -> None:
    for handle in handles:
        handle.wait()


def _grown(buffer: Tensor, size: int) -> Tensor:
    return buffer if size <= buffer.numel() else torch.cat([buffer, buffer.new_empty(size - buffer.numel())])
