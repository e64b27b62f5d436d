from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from purescale.layout.pinning import pack


def rounded(size):
    """As torch's pinned allocator does."""
    return 1 << (max(size, 256) - 1).bit_length()


@given(st.lists(st.integers(0, 2**33) | st.integers(0, 2000), max_size=40))
def test_each_size_gets_its_own_place_in_a_block_that_torch_does_not_round(sizes):
    blocks = pack(tuple(sizes))
    assert sorted(index for _, members in blocks for index, _ in members) == list(range(len(sizes)))
    for size, members in blocks:
        assert size == rounded(size)
        spans = [(offset, offset + sizes[index]) for index, offset in members]
        assert all(stop <= start for (_, stop), (start, _) in pairwise([*spans, (size, size)]))
        assert all(start % 256 == 0 for start, _ in spans)


def test_qwen2_7b_on_8_ranks_wastes_little():
    width, inner, keys, words = 3584, 18944, 512, 152064
    block = [width * inner] * 3 + [width * width] * 2 + [2 * width * keys + 3 * width + 2 * keys]
    sizes = tuple(4 * elements // 8 for elements in [*block * 28, words * width, words * width, width])
    assert sum(map(rounded, sizes)) > 1.85 * sum(sizes)
    assert sum(size for size, _ in pack(sizes)) < 1.03 * sum(sizes)
