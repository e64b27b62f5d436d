import torch

from purescale.spmd.private import is_view, is_write_to_view


def test_views_and_writes_to_them():
    x = torch.ones(2, requires_grad=True) * 1
    assert is_view(x[0]) and not (is_view(x) or is_view(x.detach()) or is_write_to_view(x.grad_fn))
    x[0].mul_(2)
    assert is_write_to_view(x.grad_fn)
