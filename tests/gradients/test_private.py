import torch

from purescale.gradients import private
from purescale.gradients.placeholders import Placeholder
from purescale.gradients.private import run_when_ready, written_arguments
from purescale.trees.private import write_count


def test_a_node_can_be_made_to_run_as_soon_as_it_is_ready():
    order = []
    early = torch.ones(1, requires_grad=True) * 1
    early.grad_fn.register_hook(lambda *_: order.append("early"))
    run_when_ready(early.grad_fn)
    later = torch.ones(1, requires_grad=True) * 1
    later.grad_fn.register_hook(lambda *_: order.append("later"))
    (early * later).backward()
    assert order == ["early", "later"]


def test_written_arguments_come_from_the_schema():
    aten = torch.ops.aten
    assert list(written_arguments(aten.add_.Tensor, "ab", {})) == ["a"]
    assert list(written_arguments(aten.add.out, "ab", {"out": "c"})) == ["c"]
    assert list(written_arguments(aten.add.Tensor, "ab", {})) == []


def test_writes_through_views_are_counted():
    tensor = torch.zeros(2)
    before = write_count(tensor)
    tensor[0].add_(1)
    assert write_count(tensor) > before


def test_a_placeholder_fetches_only_to_compute():
    fetches = []
    view = torch.empty(8, device="meta")[2:].view(2, 3)
    weight = Placeholder.of("w", view, lambda: fetches.append(1) or torch.arange(8.0), torch.device("cpu"))
    column = weight.T[1]
    assert (column.shape, fetches) == ((2,), [])
    assert type(column + 1) is torch.Tensor
    assert column.tolist() == [3, 6]


def test_a_node_shows_what_it_saved_its_shape_and_its_function():
    class Copying(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

    x, before = torch.ones(3, 2, requires_grad=True), private.nodes_made()
    copy = Copying.apply(x).grad_fn
    loss = torch.nn.functional.nll_loss(x, torch.tensor([0, -100, 1])).grad_fn
    assert private.nodes_made() == before + 2
    assert (private.saved(loss, "total_weight"), private.saved(loss, "reduction")) == (2, 1)
    assert private.saved(loss, "nothing") is None
    assert (private.output_shape(copy), private.output_shape(loss)) == ((3, 2), ())
    assert (private.function_of(copy), private.function_of(loss)) == (Copying, None)


def test_an_operator_mode_sees_a_backward_pass():
    class Listing(private.OperatorMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **(kwargs or {}))

    seen, y = [], torch.ones((), requires_grad=True).sin()
    with Listing():
        y.backward()
    assert torch.ops.aten.cos.default in seen
