import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

import purescale as ps
from purescale.modules.state import SMALL
from tests.modules.helpers import perturbed


class Writer(nn.Module):
    def __init__(self, write, size):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size), persistent=False)
        self.write = write

    def forward(self, x, write=True):
        if write:
            self.write(self, x)
        return self.mean * self.weight


WRITES = {
    "in place": lambda m, x: m.mean.add_(1),
    "through data": lambda m, x: m.mean.data.add_(1),
    "by assignment": lambda m, x: setattr(m, "mean", m.mean + 1),
    "by kernel": lambda m, x: F.batch_norm(x, m.mean, m.variance, training=True),
}


@pytest.mark.parametrize("how", WRITES)
@pytest.mark.parametrize("size", [3, SMALL + 1])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_raises_and_reaches_nobody(how, size, mode):
    module, x = Writer(WRITES[how], size), torch.randn(2, size)
    apply, params = ps.functional(module)
    with mode():
        for _ in range(2):
            with pytest.raises(ValueError, match=r"buffer 'mean'.*with_buffers"):
                apply(params, x)
        assert not apply(params, x, write=False).any()
        _, buffers = apply.with_buffers(params, apply.buffers, x)
    assert not module.mean.any() and not apply.buffers["mean"].any()
    module(x)
    assert_close(buffers, dict(module.named_buffers()))


@pytest.mark.parametrize("size", [3, SMALL + 1])
def test_a_later_write_raises_too(size):
    apply, params = ps.functional(Writer(WRITES["in place"], size))
    apply(params, None, write=False)
    with pytest.raises(ValueError, match="buffer 'mean'"):
        apply(params, None)


@pytest.mark.parametrize("size", [3, SMALL + 1])
def test_buffers_follow_the_module_as_parameters_do(size):
    module = Writer(None, size)
    apply, params = ps.functional(module)
    apply(params, None, write=False)
    module.load_state_dict({"weight": torch.tensor([2.0]), "mean": torch.full([size], torch.nan)})
    assert apply(params, None, write=False).isnan().all()


def test_batch_norm_threads_its_statistics():
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    apply, params = ps.functional(module)
    params, buffers, oracle = perturbed(params), apply.buffers, copy.deepcopy(module)
    oracle.load_state_dict(apply.state_dict(params))
    for x in torch.randn(3, 5, 3):
        earlier, kept = buffers, copy.deepcopy(buffers)
        output, buffers = apply.with_buffers(params, buffers, x)
        assert_close(output, oracle(x))
        assert_close(earlier, kept)
    assert_close(apply.state_dict(params, buffers), oracle.state_dict())
    assert_close(apply.with_training(False).with_buffers(params, buffers, x)[0], oracle.eval()(x))


def test_a_buffer_that_starts_as_none_is_threaded():
    module = Writer(lambda m, x: setattr(m, "total", x if m.total is None else m.total + x), 1)
    module.register_buffer("total", None)
    apply, params = ps.functional(module)
    buffers = apply.buffers
    for _ in range(3):
        _, buffers = apply.with_buffers(params, buffers, torch.ones(1))
    assert buffers["total"] == 3
    with pytest.raises(ValueError, match="buffer 'total'"):
        apply(params, torch.ones(1))


def test_a_frozen_weight_may_also_be_a_buffer():
    module, x = nn.Linear(2, 2).requires_grad_(False), torch.ones(2)
    module.register_buffer("start", module.weight)
    apply, params = ps.functional(module)
    assert_close(apply.with_buffers(params, apply.buffers, x), (module(x), {"start": module.start}))


def test_buffers_go_where_the_parameters_are():
    apply, params = ps.functional(Writer(None, SMALL + 1))
    assert apply({"weight": params["weight"].to("meta")}, None, write=False).is_meta
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert apply({"weight": torch.ones(1)}, None, write=False).shape == (SMALL + 1,)
    assert type(apply(params, None, write=False)) is torch.Tensor


def test_bad_buffers_are_named():
    with torch.device("meta"):
        module = Writer(None, 2)
    apply, _ = ps.functional(module)
    params, good = {"weight": torch.ones(1)}, {"mean": torch.ones(2), "variance": torch.ones(2)}
    with pytest.raises(ValueError, match=r"'mean' is on the meta device.*meta_parameters"):
        apply(params, None, write=False)
    assert_close(ps.functional(module, buffers=good)[0](params, None, write=False), torch.ones(2))
    with pytest.raises(ValueError, match="'variance' is missing"):
        apply.with_buffers(params, {"mean": good["mean"]}, None)
    with pytest.raises(ValueError, match="no buffer 'men'"):
        apply.with_buffers(params, good | {"men": good["mean"]}, None)
    with pytest.raises(ValueError, match=r"'mean' must be a tensor of shape \(2,\)"):
        ps.functional(module, buffers={"mean": torch.ones(3)})
