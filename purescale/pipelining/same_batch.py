"""Making sure that the ranks of a pipeline were given the same batch, wherever its tensors lie."""

from typing import Any

import optree
import torch
from torch import Tensor

from purescale.comm import Backend, Handle
from purescale.gradients.batches.cutting import CutBatch
from purescale.gradients.batches.same_rows import checksum_of
from purescale.gradients.calls import LossCall
from purescale.gradients.closing import Agreed
from purescale.trees.devices import to_device
from purescale.trees.generators import fold_key


class SameBatchCheck:
    """Hashes of shapes and values ride on the call's vote, where those of a pipeline cancel if equal."""

    def __init__(self, call: LossCall, pipe: Backend) -> None:
        self._call, self._pipe, self._on_gpus = call, pipe, list[Tensor]()

    def note(self, batch: CutBatch) -> None:
        tensors = [x for _, x in batch.tensors()] if self._pipe.size > 1 else []
        self._shapes, self._checksum = [[*x.shape] for x in tensors], checksum_of(tensors, self._pipe.device)

    def vote(self, *flags: int) -> Handle[tuple[Agreed, str | None]]:
        """Start the call's vote. It also says which of the noted batches differ, as far as the hosts know."""
        pipe, checksum = self._pipe, self._checksum
        facts = repr(self._shapes), int(checksum) if checksum.is_cpu else 0
        hashes = [fold_key(pipe.group.ranks[0], fact) % 2**31 for fact in facts]

        def read(agreed: Agreed) -> tuple[Agreed, str | None]:
            shapes, values, is_on_gpu = agreed.flags[:3]
            self._on_gpus += [to_device(checksum, pipe.device)] if is_on_gpu else []
            if not shapes and (is_on_gpu or not values):
                return agreed, None
            known = torch.tensor(hashes[: 1 if is_on_gpu else 2], device="cpu")
            return agreed, _verdict(int(self._differing_pair(known)))

        own = [(1 if pipe.rank else 1 - pipe.size) * x for x in hashes]
        return self._call.vote.start(self._call.backend, [*own, not checksum.is_cpu, *flags]).then(read)

    def on_device(self, losses: Any, factor: Tensor | None = None) -> tuple[Any, Tensor | None]:
        """Compare the batches that were on GPUs. If they differ, these are NaN until the hosts raise."""
        if not self._on_gpus:
            return losses, factor
        self._call.check("batch", pair := self._differing_pair(torch.stack(self._on_gpus)), _verdict)

        def marked(x: Any) -> Any:
            is_result = isinstance(x, Tensor) and x.is_cuda and x.is_floating_point()
            return x.masked_fill(pair != 0, torch.nan) if is_result else x

        factor = torch.ones((), device=pair.device) if factor is None else factor
        return optree.tree_map(marked, losses), marked(factor)

    def _differing_pair(self, values: Tensor) -> Tensor:
        """0, or two ranks of one pipeline whose values differ, as one number."""
        first, group = values.clone(), self._pipe.group
        group.broadcast(first, 0, label="batch").wait()
        pair = (first != values).any() * (group.ranks[0] << 32 | group.ranks[group.rank])
        self._call.backend.group.all_reduce(pair, "max", label="batch").wait()
        return pair


def _verdict(pair: int) -> str | None:
    if not pair:
        return None
    return (
        f"rank {pair >> 32} and rank {pair % 2**32} are in one pipeline, but were given different "
        "batches. Choose the rows by mesh.rows.rank"
    )
