import optree
import torch

import purescale as ps
from purescale.trees.private import as_plain_tensors, count_tensors_on, is_transformed, untransformed


def test_nodes_work_with_bare_optree_and_torch_func():
    params = ps.Params({"b": torch.tensor(2.0), "a": torch.tensor(3.0)})
    assert dict(optree.tree_map(torch.neg, params)) == {"b": -2, "a": -3}
    grads = torch.func.grad(lambda p: p["a"] * p["b"])(params)
    assert isinstance(grads, ps.Params)
    assert list(grads.items()) == [("b", 3), ("a", 2)]


def test_every_user_of_a_storage_is_counted():
    tensor = torch.zeros(4)
    storage = tensor.untyped_storage()
    assert count_tensors_on(storage) == 1
    for alias in (lambda: tensor[:2], tensor.detach, tensor.numpy):
        kept = alias()
        assert count_tensors_on(storage) == 2
        del kept
    tensor = alias = None
    assert count_tensors_on(storage) == 0


def test_a_subclass_can_run_an_operation_as_a_plain_tensor():
    class Own(torch.Tensor):
        pass

    with as_plain_tensors():
        assert type(torch.zeros(1).as_subclass(Own) + 1) is torch.Tensor


def test_transforms_are_noticed():
    seen = []
    torch.func.vmap(lambda x: seen.append(is_transformed()) or x)(torch.zeros(1))
    assert seen == [True]
    assert not is_transformed()


def test_untransformed_steps_outside_and_back():
    captured, seen = torch.zeros(1), []

    def loss(x):
        with untransformed():
            captured.add_(torch.ones(1).numpy().item())
            torch.set_rng_state(torch.get_rng_state())
        seen.append(is_transformed())
        return 3 * x

    assert torch.func.grad(loss)(torch.ones(())) == 3
    assert (captured.item(), seen) == (1, [True])
