"""The private torch names that this package needs, each with its reason."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from torch._functorch import eager_transforms
from torch.autograd import forward_ad
from torch.distributed import distributed_c10d


def count_groups() -> int:
    """How many process groups this process is in, which torch hashes into the name of a new subgroup."""
    return len(distributed_c10d._world.pg_names)


@contextmanager
def naming_by_group_count() -> Iterator[None]:
    """Make torch name one new subgroup by `count_groups`, and leave the names of later groups alone.

    Newer torches hash a counter instead, and advance it. It also names groups of all ranks, so it must stay
    equal on ranks outside the subgroup. A negative value meets none of torch's own names.
    """
    world = distributed_c10d._world
    before, world.group_count = world.group_count, -count_groups()
    try:
        yield
    finally:
        world.group_count = before


@contextmanager
def shared_forward_ad_level() -> Iterator[None]:
    """Let several threads be inside `torch.func.jvp` at once.

    The outermost jvp opens a forward-mode level for the whole process, and closing it erases every thread's
    tangents. So open it here, and make each jvp believe that it is an inner one.
    """
    with forward_ad.dual_level() if eager_transforms.JVP_NESTING == 0 else nullcontext():
        eager_transforms.JVP_NESTING += 1
        try:
            yield
        finally:
            eager_transforms.JVP_NESTING -= 1
