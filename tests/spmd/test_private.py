import torch
from torch.utils._python_dispatch import TorchDispatchMode

from purescale.spmd.private import is_redispatched, is_view, is_write_to_view


def test_views_and_writes_to_them():
    x = torch.ones(2, requires_grad=True) * 1
    assert is_view(x[0]) and not (is_view(x) or is_view(x.detach()) or is_write_to_view(x.grad_fn))
    x[0].mul_(2)
    assert is_write_to_view(x.grad_fn)


def test_an_operator_is_redispatched_only_inside_a_dispatch():
    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append((is_redispatched(operator), is_redispatched(torch.neg)))
            return operator(*args, **kwargs or {})

    seen = []
    with Mode():
        assert not is_redispatched(torch.ops.aten.neg.default)
        torch.ones(2)
    assert seen == [(True, False)]
