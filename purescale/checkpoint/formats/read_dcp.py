"""Reading torch.distributed.checkpoint into any layout: a restore, under the names that we use."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from purescale.checkpoint.data_files import StepReader
from purescale.checkpoint.formats.dcp_files import DcpReader, require_read
from purescale.checkpoint.formats.dcp_optimizers import UPDATES, refuse_from_torch, state_dict_in, swapped
from purescale.checkpoint.formats.dcp_slots import by_slot, own_counts
from purescale.checkpoint.matching import Match
from purescale.checkpoint.names import NamedTree, is_within, nodes_in
from purescale.checkpoint.restore import Restore
from purescale.checkpoint.steps import checked_backend, on_any_rank, read_step
from purescale.checkpoint.storage import Damaged, Location
from purescale.comm import Backend
from purescale.comm.agreement import on_first_rank, raising_together
from purescale.optim import Optimizer, unflatten_state
from purescale.optim.rates import require
from purescale.trees.dry import refuse_in_dry_run
from purescale.trees.lags import Lags
from purescale.trees.outline import PyTree, ancestors, join, without_wrappers


def read_dcp(
    directory: Location,
    like: PyTree,
    backend: Backend | None = None,
    *,
    strict: bool = True,
    updates: int | None = None,
    optimizers: Mapping[str, tuple[Optimizer, PyTree]] | None = None,
    new_options: bool = False,
) -> PyTree:
    """Read what torch.distributed.checkpoint saved into a new tree that is laid out as `like`.

    Every rank calls this, and reads only the chunks that it needs. No code that the files name is run.

    Args:
        directory: The folder or URL that holds `.metadata`, or one with such folders named `step-<n>`.
        like: As for `restore`. Parameters stand for a module's state dict, and a built-in optimizer's state
            for the dict of `get_optimizer_state_dict`. As in `restore`, rates and options are not compared.
        backend: The ranks that read together; None for one process.
        strict: With False, `like` may leave out parts of an entry, such as a model's buffers.
        updates: The number of updates so far, if a rate reads it and torch kept none (SGD, Muon).
        optimizers: As for `write_dcp`. `from_torch` needs it, as does your own optimizer for torch's dict.
            These go through `unflatten_state`, which checks `param_groups`. Rank 0 reads a tensor at a time.
        new_options: As for `unflatten_state`.

    Raises:
        ValueError: On every rank, if `like` does not fit, a file is damaged, or the metadata or a value that
            is asked for is a pickle of a class that is no part of the format.

    Example:
        >>> ps.checkpoint.write_dcp("from-fsdp", {"model": {"w": torch.ones(2)}}, None)
        >>> ps.checkpoint.read_dcp("from-fsdp", {"model": {"w": torch.zeros(2)}})
        {'model': {'w': tensor([1., 1.])}}
    """
    refuse_in_dry_run("reading a checkpoint")
    backend, optimizers = checked_backend(backend), optimizers or {}
    if updates is not None:
        require("updates", updates)
    for key in optimizers:
        like = swapped(like, key, {})[0]

    def match(reader: StepReader, counts: Mapping[str, Any]) -> Match:
        if not isinstance(reader, DcpReader):
            raise ValueError(f"{reader.folder} was written by ps.save: read it with ps.restore")
        refuse_from_torch(like)
        named, stored = NamedTree(like), reader.manifest.by_name
        others = {name: x for name, x in stored.items() if not any(is_within(name, k) for k in optimizers)}
        entries, fills = by_slot(named, others, counts, updates)
        asked = {without_wrappers(name) for path, _ in nodes_in(like) for name in (path, *ancestors(path))}
        for name, entry in entries.items():
            if without_wrappers(name) in asked:
                require_read(name, entry.copies[0])
        return Match(named, reader, backend, strict, entries=entries, fills=fills)

    def read(reader: StepReader) -> PyTree:
        stored, counts = reader.manifest.by_name, {}
        if on_any_rank(backend, lambda: any(isinstance(node, Lags) for _, node in nodes_in(like))):
            counts = on_first_rank(backend, partial(own_counts, reader), kinds=[Damaged])
        tree = Restore(raising_together(backend, partial(match, reader, counts)), donate=False).read()
        for key, (opt, params) in sorted(optimizers.items()):
            load = partial(state_dict_in, reader.folder, key) if backend.rank == 0 else lambda: None
            saved, count = raising_together(backend, load), stored.get(join(key, UPDATES))
            step = count.copy_of(0) if count and updates is None else updates
            try:
                state = unflatten_state(opt, params, saved, backend, step=step, new_options=new_options)
            except ValueError as error:  # That option has another name here.
                error.args = (str(error).replace("Pass step=", "Pass updates="),)
                raise
            tree = swapped(tree, key, state)[0]
        return tree

    return read_step(directory, backend, None, read, DcpReader)[0]
