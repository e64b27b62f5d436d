"""Parameters split on any dim, in parts and along several axes. `tensor_split` is the oracle."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from purescale.layout.planning import plan_layout
from purescale.layout.split import Split
from purescale.trees.outline import outline_of
from tests.layout.splits import FUSED, SHAPES, check_reads_whole, tensors_of

MESHES = [{"expert": 3}, {"data": 2, "expert": 2}, {"expert": 2, "replica": 2}]
WIDE = [*MESHES, {"replica": 3, "data": 3, "expert": 2}, {"data": 7, "expert": 1}]


@st.composite
def splits_of(draw, shape, axes):
    splits = {}
    for axis, dim in zip(draw(st.permutations(axes)), draw(st.permutations(range(len(shape)))), strict=False):
        size = shape[dim]
        cut = draw(st.integers(0, size))
        parts = draw(st.sampled_from([(cut, size - cut), *(n for n in (3, 2, 1) if size % n == 0), None]))
        if parts is not None:
            splits[axis] = Split(dim - len(shape) * draw(st.booleans()), parts)
    return splits


@st.composite
def cases(draw, meshes):
    """Shapes, a mesh, and the options of a layout."""
    sizes = draw(st.sampled_from(meshes))
    shape = st.lists(st.sampled_from([6, 5, 4, 1]), min_size=1, max_size=3).map(tuple)
    shapes = dict(zip("abc", draw(st.lists(shape, min_size=2, max_size=3)), strict=False))
    splits = {path: draw(splits_of(shape, list(sizes))) for path, shape in shapes.items()}
    options = {"zero": draw(st.sampled_from([3, 1, 0])), "bucket_bytes": draw(st.sampled_from([2**20, 200]))}
    return shapes, sizes, options | {"splits": splits}


def share_by_torch(x, splits, sizes, rank):
    coordinates = dict(zip(sizes, torch.unravel_index(torch.tensor(rank), [*sizes.values()]), strict=True))
    for axis, (dim, parts) in splits.items():
        parts = x.tensor_split(parts, dim) if isinstance(parts, int) else x.split(parts, dim)
        x = torch.cat([part.tensor_split(sizes[axis], dim)[coordinates[axis]] for part in parts], dim)
    return x


@settings(max_examples=40)
@given(cases(WIDE))
def test_pieces_are_slices_of_torchs_shares_and_cover_each_tensor(case):
    shapes, sizes, options = case
    tensors = tensors_of(shapes, 0)
    outline, _ = outline_of(tensors)
    first = plan_layout(outline, sizes, 0, **options)
    rebuilt = {path: torch.zeros_like(x) for path, x in tensors.items()}
    for rank in range(first.ranks):
        layout = plan_layout(outline, sizes, rank, **options)
        shares = {
            path: share_by_torch(x, options["splits"][path], sizes, rank) for path, x in tensors.items()
        }
        for bucket, seen_by_first in zip(layout.buckets, first.buckets, strict=True):
            assert layout.pieces(bucket) == first.pieces(seen_by_first, rank)
            assert all(entry.share.shape == shares[entry.path].shape for entry in bucket.entries)
            span = layout.span(bucket)
            leaf = torch.cat([shares[entry.path].flatten() for entry in bucket.entries])[
                span.start : span.stop
            ]
            for piece in layout.pieces(bucket):
                whole, values = tensors[piece.path], leaf[piece.in_leaf]
                assert torch.equal(piece.take(whole), values)
                piece.put(rebuilt[piece.path], values)
    assert_close(rebuilt, tensors, rtol=0, atol=0)


@settings(max_examples=3)
@given(cases(MESHES))
@example((SHAPES, {"data": 2, "expert": 3}, {"zero": 3, "splits": FUSED}))
def test_split_parameters_read_as_whole_ones_everywhere(case):
    check_reads_whole(*case, engine="simulated")


def test_on_real_processes():
    check_reads_whole(SHAPES, {"data": 1, "expert": 2}, {"zero": 3, "splits": FUSED})


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"expert": Split(2)}, r"'w' has the shape \(4, 6\), so it cannot be split along dim 2"),
        ({"expert": Split(1, 4)}, "dim 1 of 'w' has size 6, which parts=4 does not fit"),
        ({"expert": Split(1, (2, 3))}, r"parts=\(2, 3\) does not fit"),
        ({"expert": Split(1, (7, -1))}, "does not fit"),
        ({"expert": Split(1), "data": Split(-1)}, "two axes split dim 1 of 'w'"),
        ({"replica": Split(0)}, "'w' cannot be split along 'replica'"),
    ],
)
def test_a_split_that_does_not_fit_is_refused(splits, message):
    outline, _ = outline_of({"w": torch.empty(4, 6, device="meta")})
    with pytest.raises(ValueError, match=message):
        plan_layout(outline, {"data": 2, "expert": 2}, 0, zero=3, splits={"w": splits})
