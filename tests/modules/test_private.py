import weakref

import torch
from torch import nn
from torch.func import grad, jvp

from purescale.modules import private
from purescale.trees.private import BUFFERS, CHILDREN, PARAMETERS, swap_contents


def test_a_modules_tables_are_in_its_dict():
    module = nn.Sequential(nn.BatchNorm1d(2))
    handle = module.register_forward_hook(print)
    assert vars(module)[CHILDREN] == {"0": module[0]}
    assert vars(module)[private.FORWARD_HOOKS] == {handle.id: print}
    assert list(vars(module[0])[PARAMETERS]) == ["weight", "bias"]
    assert vars(module[0])[BUFFERS]["running_mean"] is module[0].running_mean


def test_transforms_can_be_told_apart():
    seen = []

    def look(x):
        seen.append((private.in_forward_mode(), private.saved_tensor_hooks_allowed()))
        return x

    x = torch.tensor(1.0)
    look(x), grad(look)(x), jvp(look, (x,), (x,)), jvp(grad(look), (x,), (x,))
    assert seen == [(False, True), (False, False), (True, True), (True, False)]


def test_a_value_is_kept_until_backward_ends():
    x, kept = torch.ones(1, requires_grad=True), []

    def keep(_):
        private.keep_until_backward_ends(value := torch.ones(1))
        kept.append(weakref.ref(value))

    (y := x * 2).register_hook(keep)
    x.register_hook(lambda _: kept.append(kept[0]() is not None))
    y.backward()
    assert kept[1] and kept[0]() is None


def test_two_tensors_can_trade_places_though_one_is_saved():
    first, second = torch.ones(2, requires_grad=True), torch.zeros(3)
    square = first * first
    swap_contents(first, second)
    assert (first.shape, second.shape, square.grad_fn._saved_self.shape) == ((3,), (2,), (2,))


def test_views_hooks_and_functions_can_be_told():
    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    x = torch.ones(2, 2, requires_grad=True)
    x.register_hook(print)
    assert private.gradient_hooks(x) == ([print], [])
    assert private.is_view_of(x[0].t(), x[1]) and not private.is_view_of(x + 1, x)
    kept = Copy.apply(x)  # In torch 2.11, a bare node dies with its tensor.
    first, second = kept.grad_fn, x.sin().grad_fn
    assert private.is_users_function(first) and not private.is_users_function(second)
    assert private.node_number(second) == private.node_number(first) + 1
