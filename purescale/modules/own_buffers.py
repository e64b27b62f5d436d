"""Whether a module's own buffers may stand in for `buffers=`."""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from purescale.comm.group import as_bytes
from purescale.comm.scope import LOSS_SCOPE, refuse
from purescale.modules.private import in_fake_mode
from purescale.modules.writes import differs
from purescale.trees.devices import to_device
from purescale.trees.private import is_transformed, write_count
from purescale.trees.templates import Opaque

_STALE = (
    "a call has changed the buffer {!r}, and this one would use the module's own, from before. Pass the "
    "buffers that training returned, as in apply.with_buffers(params, buffers, x), apply.state_dict(params, "
    "buffers) or a pipeline's buffers=; for those of the start, pass apply.buffers"
)


class OwnBuffers(Opaque):
    """All applies and stages that come from one `functional` share it."""

    def __init__(self, owner: str, buffers: Mapping[str, Tensor], stale: str | None = None) -> None:
        self._owner, self._buffers, self.stale = owner, buffers, stale
        self._versions = self._count_writes()
        self._unread: dict[str, Tensor] = {}
        """Whether each has changed, as only the device knows."""
        self._waited_for: set[object] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnBuffers, (self._owner, self._buffers, self.stale)

    def note_call(self, before: Mapping[str, Tensor], after: Mapping[str, Tensor], kind: object) -> None:
        """Only the first call of each kind waits for the device."""
        self._follow_module()
        if self.stale is not None or in_fake_mode():  # Fake tensors train nothing.
            return
        for name, buffer in after.items():
            if name not in before:
                self.stale = name
            elif buffer.layout == torch.strided and not buffer.is_meta:
                has_changed = differs(to_device(before[name], buffer.device), buffer)
                self._unread[name] = has_changed | self._unread.get(name, False)
        self._read(may_wait=kind not in self._waited_for or is_transformed())
        self._waited_for.add(kind)

    def require_current(self, *, may_wait: bool = True) -> None:
        self._follow_module()
        self._read(may_wait=may_wait or LOSS_SCOPE.get() is None)
        if self.stale is not None:
            refuse(_STALE.format(self.stale))

    def compare_among_ranks(self) -> None:
        if self._buffers and (scope := LOSS_SCOPE.get()) is not None:
            scope.own_buffers[id(self), self._count_writes()] = self._checksums

    def _read(self, *, may_wait: bool) -> None:
        for name, has_changed in list(self._unread.items()):
            if has_changed.is_cpu or may_wait:
                self._unread.pop(name, None)
                with suppress(RuntimeError):  # Under vmap, there is no one answer.
                    self.stale = self.stale or (name if has_changed else None)

    def _follow_module(self) -> None:
        """Whoever writes to the module's buffers, as `load_state_dict` does, means them to be used."""
        if (versions := self._count_writes()) != self._versions:
            self._versions, self.stale, self._unread = versions, None, {}

    def _count_writes(self) -> int:
        return sum(map(write_count, self._buffers.values()))

    def _checksums(self) -> list[tuple[str, int]]:
        return [
            (f"{self._owner}'s buffer {name!r}", zlib.crc32(as_bytes(x.cpu().contiguous()).numpy().data))
            for name, x in self._buffers.items()
            if x.layout == torch.strided and not x.is_meta
        ]
