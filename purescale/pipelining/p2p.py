"""Carrying messages between devices, when only the sender knows their size.

A message is a description, which goes from host to host, and a payload on the device. For each, both ends set
aside as much room as recent messages on that route needed, so a receive is posted before anything is known.
What does not fit follows when the transfer is waited for. No size is ever read from the device.

In a steady call, both ends assume a description that the last two calls had, and no host waits for it.
A sender that has another sends a blank one, with a payload of zeros, and the call is void.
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
from purescale.pipelining.program import SendRecv
from purescale.pipelining.stage import Stage

# A description begins with its own size, the payload's, and a hash of the batch's shapes.
_HEAD = struct.Struct("qqq")
_REMEMBERED = 16
_SENDS_UNWAITED = 4  # Waiting for a send at once would tie its sender to the receiver's pace.


class _Started(NamedTuple):
    host: Tensor
    payload: Tensor
    rooms: tuple[int, int]
    handles: list[Handle[None]]
    """That of the description comes first."""
    assumed: bytes | None


class P2P:
    """One device's transfers along the `pipe` axis. Both ends call `start`, and later `wait`."""

    def __init__(self, pipe: Backend, stages: Sequence[Stage], *, has_aux: bool) -> None:
        self.pipe, self._stages, self._has_aux = pipe, stages, has_aux
        self._sizes: dict[Hashable, deque[Any]] = defaultdict(lambda: deque([(_HEAD.size, 0)], _REMEMBERED))
        self._started: dict[SendRecv, _Started] = {}
        self._sent: deque[list[Handle[None]]] = deque()
        self._histories: dict[bool, dict[Hashable, deque[Any]]] = defaultdict(dict)
        self._unread: list[tuple[SendRecv, Tensor, Handle[None]]] = []
        self.is_out_of_step = False
        """Whether this device has left a call, in which the others go on."""

    def begin(self, path: CallPath, has_backward: bool, batch: CutBatch | None) -> None:
        """Begin a call. All devices have its batch, so each knows if other shapes rule out assuming."""
        self._path, self._history, self._remembers = proxy(path), self._histories[has_backward], bool(batch)
        self._shapes = hash(tuple(x.shape for _, x in batch.tensors())) if batch else 0
        self._assumes, path.listen = (
            self._remember("batch", self._shapes) is not None and path.assumes,
            self._listen,
        )

    def end(self) -> None:
        """After the closing vote, every description that was assumed has been sent."""
        self._listen()
        while self._unread:
            self._unread.pop()[-1].wait()

    def start(self, transfer: SendRecv, message: StageMessage | None) -> None:
        """Start to send the message or, given none, to receive it."""
        host_room, room = map(max, zip(*self._route(transfer), strict=True))
        last = _repeated(self._history.get(transfer, ())) if self._assumes else None
        assumed = last if last and _HEAD.size < len(last) <= host_room and last[_HEAD.size] else None
        if message is None:
            host = torch.empty(host_room, dtype=torch.uint8, device="cpu")
            payload = torch.empty(room, dtype=torch.uint8, device=self.pipe.device)
        else:
            description, payload, size = encode(message, self.pipe.device, room)
            text = _HEAD.pack(_HEAD.size + len(description), size, self._shapes) + description
            if message is VOID or text != (assumed or text):
                self._path.is_void, like = True, assumed or text
                text = like[: _HEAD.size].ljust(len(like), b"\0")
                payload = payload.new_zeros(max(room, _HEAD.unpack_from(text)[1]))
            self._remember(transfer, text)
            host = torch.frombuffer(bytearray(text.ljust(host_room)), dtype=torch.uint8)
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
        host_size, size = sizes = _HEAD.unpack_from(assumed or host.numpy().data)[:2]
        self._route(transfer).append(sizes)
        host, payload = _grown(host, host_size), _grown(payload, size)
        rest = self._exchange(transfer, host[host_room:host_size], payload[room:size])
        if is_sender:
            self._sent.append(handles + rest)
            if len(self._sent) > _SENDS_UNWAITED:
                _wait(self._sent.popleft())
            return None
        _wait(rest)
        if not (text := assumed or self._read(transfer, host))[_HEAD.size]:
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

    def _listen(self) -> None:
        """Read the descriptions that this device has assumed."""
        received = [each for each in self._unread if each[0].source != self.pipe.rank]
        self._unread = [each for each in self._unread if each[0].source == self.pipe.rank]
        for transfer, host, handle in received:
            handle.wait()
            self._read(transfer, host)

    def _read(self, transfer: SendRecv, host: Tensor) -> bytes:
        length, _, shapes = _HEAD.unpack_from(host.numpy().data)
        text: bytes = host.numpy()[:length].tobytes()
        # Devices that were wrongly given different batches may not have assumed alike.
        self._path.is_void |= not text[_HEAD.size] or (self._path.assumes and shapes != self._shapes)
        self._remember(transfer, text)
        return text

    def _remember(self, key: Hashable, value: Any) -> Any:
        """It gives the value back if the last call had it too."""
        if not self._remembers:
            return None
        (values := self._history.setdefault(key, deque(maxlen=2))).append(value)
        return _repeated(values)

    def _exchange(self, transfer: SendRecv, host: Tensor, payload: Tensor) -> list[Handle[None]]:
        (kind, stage, number), source, destination = transfer
        label = f"{kind} {number} of stage {stage}"
        # What goes to every device is not worth a NCCL communicator for each pair.
        send = partial(self.pipe.group.transfer, own_stream=kind in ("activation", "gradient"))
        parts = (host, f"{label}, its description"), (payload, label)
        return [send(x, source, destination, label=name) for x, name in parts if x.numel()]

    def _route(self, transfer: SendRecv) -> deque[tuple[int, ...]]:
        return self._sizes[transfer.address[:2], transfer.source, transfer.destination]


def _repeated(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 2 and values[0] == values[1] else None


def _wait(handles: list[Handle[None]]) -> None:
    for handle in handles:
        handle.wait()


def _grown(buffer: Tensor, size: int) -> Tensor:
    return buffer if size <= buffer.numel() else torch.cat([buffer, buffer.new_empty(size - buffer.numel())])
