import math

import pytest
import torch

from purescale.trees.dtypes import cast_in_range


@pytest.mark.parametrize(
    ("values", "source", "target"),
    [
        ([1, 1e5], torch.float32, torch.float16),
        ([-65520], torch.float32, torch.float16),
        ([math.nan, math.inf, 1e5], torch.bfloat16, torch.float16),
        ([3.4e38], torch.float32, torch.bfloat16),
        ([1e39], torch.float64, torch.float32),
        ([500], torch.float16, torch.float8_e4m3fn),
        ([1024], torch.float8_e5m2, torch.float8_e4m3fn),
        ([1e39j], torch.complex128, torch.complex64),
        ([70000], torch.int64, torch.float16),
        ([2**31], torch.int64, torch.int32),
        ([2**31], torch.uint32, torch.int32),
        ([-1], torch.int8, torch.uint8),
        ([2], torch.uint8, torch.bool),
    ],
)
def test_a_value_out_of_range_is_refused(values, source, target):
    with pytest.raises(ValueError, match=f"'w' holds .*, which {target} cannot hold"):
        cast_in_range(torch.tensor(values, dtype=source), target, "'w'")


@pytest.mark.parametrize(
    ("values", "source", "target"),
    [
        ([65519, -65519, 1e-10, math.inf, -math.inf, math.nan], torch.float32, torch.float16),
        ([65504], torch.float16, torch.float64),
        ([], torch.float32, torch.float16),
        ([2**31 - 1, -(2**31)], torch.int64, torch.int32),
        ([0, 1], torch.uint8, torch.bool),
    ],
)
def test_other_values_are_rounded_as_torch_does(values, source, target):
    tensor = torch.tensor(values, dtype=source)
    got = cast_in_range(tensor, target, "'w'")
    torch.testing.assert_close(got, tensor.to(target), rtol=0, atol=0, equal_nan=True)
