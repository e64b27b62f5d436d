"""Making sure that the ranks of a pipeline were given the same batch, with no message of its own."""

from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor

from purescale.comm import Backend, Handle
from purescale.gradients.batches.cutting import CutBatch
from purescale.gradients.batches.same_rows import BatchComparison, differing_pair, verdict_on_pair
from purescale.gradients.calls import LossCall
from purescale.gradients.closing import Agreed

_verdict = partial(verdict_on_pair, "are in one pipeline, but were given different batches")


class SameBatchCheck:
    """The comparison rides on the call's vote, so all pipelines hear of one whose batches differ."""

    def __init__(self, call: LossCall, pipe: Backend) -> None:
        self._call, self._pipe, self._on_gpus = call, pipe, list[Tensor]()

    def note(self, batch: CutBatch) -> None:
        tensors, listed = (batch.tensors(), batch.list_checksums()) if self._pipe.size > 1 else ([], [])
        self._comparison = BatchComparison(self._pipe, [x for _, x in tensors], listed)

    def vote(self, *flags: int) -> Handle[tuple[Agreed, str | None]]:
        """Start the call's vote. It also says which of the noted batches differ, as far as the hosts know."""
        comparison, backend = self._comparison, self._call.backend

        def read(agreed: Agreed) -> tuple[Agreed, str | None]:
            pair, left = comparison.read(agreed.flags[:3], backend)
            self._on_gpus += [] if left is None else [left]
            return agreed, _verdict(pair)

        return self._call.vote.start(backend, [*comparison.ballot, *flags]).then(read)

    def on_device(self, losses: Any, factor: Tensor | None = None) -> tuple[Any, Tensor | None]:
        """Compare the batches that were on GPUs. If they differ, these are NaN until the hosts raise."""
        if not self._on_gpus:
            return losses, factor
        pair = differing_pair(torch.stack(self._on_gpus), self._pipe, self._call.backend)
        self._call.check("batch", pair, _verdict)

        def marked(x: Any) -> Any:
            is_result = isinstance(x, Tensor) and x.is_cuda and x.is_floating_point()
            return x.masked_fill(pair != 0, torch.nan) if is_result else x

        factor = torch.ones((), device=pair.device) if factor is None else factor
        return optree.tree_map(marked, losses), marked(factor)
