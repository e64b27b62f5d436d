"""Reading torch.distributed.checkpoint into any layout: a restore, and `unflatten_state` for optimizers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from purescale.checkpoint.data_files import StepReader
from purescale.checkpoint.formats.dcp_files import DcpReader, require_read
from purescale.checkpoint.formats.dcp_optimizers import UPDATES, refuse_states, state_dict_in, swapped
from purescale.checkpoint.matching import Match
from purescale.checkpoint.names import is_within, nodes_in
from purescale.checkpoint.restore import Restore
from purescale.checkpoint.steps import checked_backend, read_step
from purescale.checkpoint.storage import Location
from purescale.comm import Backend
from purescale.comm.agreement import raising_together
from purescale.optim import Optimizer, unflatten_state
from purescale.trees.dry import refuse_in_dry_run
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
        like: As for `restore`. Parameters stand for a module's state dict.
        backend: The ranks that read together; None for one process.
        strict: With False, `like` may leave out parts of an entry, such as a model's buffers.
        updates: The number of updates so far, if a rate reads it and torch kept none (SGD, Muon).
        optimizers: As for `write_dcp`. These states go through `unflatten_state`, which checks their rates
            and other options. Rank 0 reads them, a tensor at a time.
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
    for key in optimizers:
        like = swapped(like, key, {})[0]

    def match(reader: StepReader) -> Match:
        if not isinstance(reader, DcpReader):
            raise ValueError(f"{reader.folder} was written by ps.save: read it with ps.restore")
        refuse_states(like)
        others = (x for x in reader.manifest.entries if not any(is_within(x.names[0], k) for k in optimizers))
        reader.manifest = replace(reader.manifest, entries=tuple(others))
        asked = {without_wrappers(name) for path, _ in nodes_in(like) for name in (path, *ancestors(path))}
        for (name,), (value,) in reader.manifest.entries:
            if without_wrappers(name) in asked:
                require_read(name, value)
        return Match(like, reader, backend, strict, keeps=False)

    def read(reader: StepReader) -> PyTree:
        stored = reader.manifest.by_name
        tree = Restore(raising_together(backend, partial(match, reader)), donate=False).read()
        for key, (opt, params) in optimizers.items():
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
