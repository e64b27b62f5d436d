"""Making sure that all ranks make the same update, or that all raise, with no wait for the GPU."""

from collections.abc import Sequence
from itertools import compress
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from purescale.comm import Backend
from purescale.comm.agreement import Difference, on_any_rank, require_same
from purescale.comm.group import Group
from purescale.layout.axes import STAGE_AXES
from purescale.layout.sharded import Sharded
from purescale.optim.transform import Context, Paths
from purescale.sharding.mesh import along, require_fit
from purescale.trees.devices import to_device
from purescale.trees.outline import PyTree
from purescale.trees.private import is_transformed, write_count

Steady = WeakKeyDictionary[Group, str]
"""For each group whose ranks all made their last step on gradients as given, their one kind of `when`."""
_KINDS = {"true", "false", "agreed on GPUs", "on a GPU"}
_CLAIMS = (*sorted(_KINDS), "check failed", "guessed", "not as given", "did not wait")
_AGREED = "_purescale_agreed"
_WHEN_DIFFERS = (
    "ps.step was given a when= that is true on some ranks, or None, and false on others, so it made no "
    "update. Write when=ps.all_finite(grads, backend), or when=backend.all_reduce(mine.float(), op='min') > 0"
)
_PARTED = (
    "ps.step was given another when=, or gradients that were added up by hand, on only some ranks, and the "
    "others have made their update. Make the same call on all, as with when=ps.all_finite(grads, backend), "
    "and resume from a checkpoint"
)


def agreed(condition: Tensor, backend: Backend) -> Tensor:
    """Note on a collective's result that it needs no check on the GPU."""
    setattr(condition, _AGREED, (backend.size, write_count(condition)))
    return condition


def ranks_of(params: PyTree, backend: Backend | None) -> int:
    return params.layout.ranks if isinstance(params, Sharded) else 1 if backend is None else backend.size


def agreed_context(
    context: Context,
    params: PyTree,
    guessed: Paths,
    when: Tensor | bool | None,
    *,
    is_plain: bool,
    steady: Steady,
) -> Context:
    """The context with `when` as a scalar, and with those of `guessed` that all ranks find unused.

    A `when` that differs on GPUs is false on all, until the hosts hear and raise. A rank does not wait for
    the vote if its step `is_plain`, on gradients as a call gave them, and has the `steady` kind of `when`.
    """
    layout, backend = params.layout if isinstance(params, Sharded) else None, context.backend
    ranks = ranks_of(params, backend)
    is_agreed = isinstance(when, Tensor) and getattr(when, _AGREED, None) == (ranks, write_count(when))
    if when is not None:
        when = torch.as_tensor(when)
        if when.dtype != torch.bool or when.numel() != 1:
            raise TypeError(f"when must be one boolean, not a {tuple(when.shape)} {when.dtype} tensor")
        when = (when.cpu() if layout and layout.offload else when).reshape(())
    needs_no_backend = backend is None and not guessed and (when is None or is_agreed)
    if ranks == 1 or is_transformed() or context.is_staged or needs_no_backend:
        return context._replace(when=when, unused=context.unused | guessed)
    backend = require_fit(layout, backend) if layout else backend
    assert backend is not None
    if when is None or when.is_cpu:
        kind = "true" if when is None or when else "false"
    else:  # The hosts vote even on what is agreed: `mine and finite` is `finite` only on some ranks.
        kind = "agreed on GPUs" if is_agreed else "on a GPU"
    goes_on = (is_plain := is_plain and not guessed) and steady.get(backend.group) == kind
    said = {kind: True, "guessed": guessed, "not as given": not is_plain, "did not wait": goes_on}
    said["check failed"] = backend.checks.has_failed()
    votes = torch.tensor([*map(bool, map(said.get, _CLAIMS))], dtype=torch.uint8, device="cpu")
    handle = backend.group.all_reduce(votes, "max", label="when")
    if goes_on:
        late = handle.then(lambda _: _late_verdict(steady, backend.group, votes))
        backend.checks.add(votes, lambda _: late.wait())  # That is when the hosts next meet.
        return context._replace(when=_true_on_all(when, backend) if kind == "on a GPU" else when)
    handle.wait()
    kinds = _KINDS & (heard := {*compress(_CLAIMS, votes.tolist())})
    if "did not wait" in heard and (problem := _late_verdict(steady, backend.group, votes)):
        backend.checks.add(votes, lambda _: problem)  # If it is caught, this rank must stop with the others.
        raise ValueError(problem)
    if "not as given" in heard or len(kinds) > 1:
        steady.pop(backend.group, None)
    elif kind != "false":  # Skipping is rare, and a rank that skips alone must be the one that waits.
        steady[backend.group] = kind
    if "check failed" in heard and "did not wait" not in heard:
        backend.checks.require()
    if "guessed" in heard and layout:
        held = {entry.path for bucket in layout.held for entry in bucket.entries}
        paths, reached = sorted(layout.outline.paths), held - context.unused - guessed
        found = on_any_rank(backend, [path in reached for path in paths], "unused")
        context = context._replace(unused=frozenset(held.difference(compress(paths, found))))
    if kinds == {"true", "false"}:
        raise ValueError(_WHEN_DIFFERS)
    return context._replace(
        when=_true_on_all(when, backend) if len(kinds) > 1 or kind == "on a GPU" else when
    )


def _true_on_all(when: Tensor | None, backend: Backend) -> Tensor:
    when = to_device(torch.tensor(True, device="cpu") if when is None else when, backend.device)
    votes = torch.stack([when, ~when]).to(torch.uint8)
    backend.group.all_reduce(votes, "max", label="when").wait()
    backend.checks.add(votes, lambda answers: _WHEN_DIFFERS if all(answers) else None)
    return votes[1] == 0


def _late_verdict(steady: Steady, group: Group, votes: Tensor) -> str | None:
    """What is wrong with a step that some ranks made without waiting for the vote."""
    heard = {*compress(_CLAIMS, votes.tolist())}
    if "not as given" in heard:
        steady.pop(group, None)
    return _PARTED if len(heard & _KINDS) > 1 or "guessed" in heard else None


def on_any_peer(answer: bool, params: PyTree, context: Context) -> bool:
    """Whether it holds on any of the ranks that take this step together."""
    if (peers := context.backend) is not None and context.is_staged and isinstance(params, Sharded):
        peers = along(peers, params.layout, STAGE_AXES)
    return answer if peers is None else on_any_rank(peers, [answer], "compiled")[0]


def raise_together(
    error: Exception | None, params: PyTree, context: Context, numbers: Sequence[str] = (), why: str = ""
) -> None:
    """Raise on all ranks if any has an error, or `why` if a pipeline device's ranks' `numbers` differ."""

    def explain(difference: Difference) -> str:
        return str(difference.first or difference.other) if difference.keys == ("error",) else why

    groups = [] if context.backend is None else [context.backend]
    if groups and isinstance(params, Sharded):
        axes = [STAGE_AXES] if context.is_staged else [STAGE_AXES, ["pipe"]]
        groups = [along(groups[0], params.layout, own) for own in axes]
    for peers, own in zip(groups, (numbers, ()), strict=False):
        try:
            require_same(peers, {"error": error and str(error), "numbers": own}, explain)
        except ValueError as theirs:
            error = error or theirs
    if error is not None:
        raise error


def common_key(
    params: PyTree, backend: Backend | None, generator: torch.Generator | None, *, across_devices: bool
) -> int:
    """A fresh key, the same on the ranks of this pipeline device, or on all that hold some of `params`."""
    generator = generator if generator is not None and generator.device.type == "cpu" else None
    key = torch.randint(2**62, (1,), generator=generator, device="cpu")
    if isinstance(params, Sharded):
        layout, backend = params.layout, require_fit(params.layout, backend)
        devices = sorted({device for bucket in layout.buckets for device in layout.devices(bucket)})
        if across_devices and (pipe := along(backend, layout, ["pipe"])).rank in devices:
            is_first = pipe.rank == devices[0]
            sends = [(device, key) for device in devices[1:] if is_first]
            pipe.group.exchange(sends, [] if is_first else [(devices[0], key)], label="key").wait()
        backend = along(backend, layout, STAGE_AXES)
    if backend is not None:
        backend.group.broadcast(key, 0, label="key").wait()
    return int(key)
