"""Hypothesis strategies for the ways to spread training over ranks."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from hypothesis import strategies as st


class Layout(NamedTuple):
    """One way to train: the arguments of `backend.mesh`, and options of `shard` and `value_and_grad`."""

    mesh: Mapping[str, int]
    zero: int = 3
    microbatches: int = 1
    offload: bool = False
    bucket_bytes: int | None = None

    @property
    def ranks(self) -> int:
        return math.prod(self.mesh.values())


@st.composite
def meshes(
    draw: st.DrawFn, *, max_ranks: int = 8, axes: tuple[str, ...] = ("replica", "data")
) -> dict[str, int]:
    """Arguments for `backend.mesh`: these axes in any order, on up to `max_ranks` ranks in all."""
    sizes: dict[str, int] = {}
    for axis in draw(st.permutations(axes)):
        sizes[axis] = draw(st.integers(1, max_ranks // math.prod(sizes.values())))
    return sizes


def layouts(*, max_ranks: int = 8, max_microbatches: int = 3) -> st.SearchStrategy[Layout]:
    """Any ZeRO level on a `replica` x `data` mesh, with or without microbatches, offload and tiny buckets."""
    return st.builds(
        Layout,
        mesh=meshes(max_ranks=max_ranks),
        zero=st.integers(0, 3),
        microbatches=st.integers(1, max_microbatches),
        offload=st.booleans(),
        bucket_bytes=st.sampled_from([None, 100, 8]),
    )
