import torch

from purescale.gradients import private
from purescale.trees.private import OperatorMode, function_of, nodes_made


def test_a_node_shows_what_it_saved_its_shape_and_its_function():
    class Copying(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

    x, before = torch.ones(3, 2, requires_grad=True), nodes_made()
    kept = Copying.apply(x)  # In torch 2.11, a bare node dies with its tensor.
    copy = kept.grad_fn
    loss = torch.nn.functional.nll_loss(x, torch.tensor([0, -100, 1])).grad_fn
    assert nodes_made() == before + 2
    assert (private.saved(loss, "total_weight"), private.saved(loss, "reduction")) == (2, 1)
    assert private.saved(loss, "nothing") is None
    assert [y.tolist() for y in private.saved_tensors(x[torch.tensor([2])].grad_fn)] == [[2]]
    assert (private.output_shape(copy), private.output_shape(loss)) == ((3, 2), ())
    assert (function_of(copy), function_of(loss)) == (Copying, None)


def test_an_operator_mode_sees_a_backward_pass():
    class Listing(OperatorMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **(kwargs or {}))

    seen, y = [], torch.ones((), requires_grad=True).sin()
    with Listing():
        y.backward()
    assert torch.ops.aten.cos.default in seen
