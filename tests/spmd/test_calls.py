"""Single calls and short programs on a split value, beside plain torch."""

from contextlib import nullcontext
from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import purescale as ps
from purescale.spmd.resharding import SplitMesh
from tests.helpers import simulate
from tests.spmd.calls import outcome, split
from tests.spmd.law import check, check_module, plain, require_equal
from tests.spmd.programs import DoubleInPlace, Reverse

X = torch.randn(3, 4, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()


class Exp(torch.autograd.Function):
    """It may read an address, as a kernel does."""

    @staticmethod
    def forward(ctx, x, reads=False):
        if reads:
            x.data_ptr()
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


class Detached(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (2 * x).detach())
    backward = staticmethod(lambda ctx, grad: 5 * grad)


def hook_between_functions(x):
    (y := Exp.apply(x / 4)).register_hook(lambda grad: grad.flip(1))
    return Exp.apply(y) + y


def gradients_between_functions(x):
    (y := Exp.apply(x / 4)).retain_grad()
    total = (Exp.apply(y) + y).sum()
    with torch.no_grad():
        total.backward(retain_graph=True)
    return y.grad.clone(), torch.autograd.grad(total, y, create_graph=True)


def inner_descent(x):
    delta = x.detach().clone().requires_grad_()
    for _ in range(2):
        delta.sin().sum().backward()
        with torch.no_grad():
            delta += delta.grad
        delta.grad.zero_()
    return delta.detach() * x


def write_to_data(x):
    (y := Exp.apply(x)).data.mul_(1)
    return y


def new_data(x):
    old, x.data = x.data, x.detach().sin()
    return x, old


def view_without_gradient(x):
    with torch.no_grad():
        view = x[:, 1:]
    return x.mul_(2), view.detach()


def after_inference_mode(x):
    with torch.inference_mode():
        x.cummax(0)
    with torch.no_grad():
        y = x.diagonal()
    return y.detach() * torch.ones((), requires_grad=True)


def write_to_array(x):
    array, before = (y := x.detach() * 1).numpy(), y + x
    array[0] = 1
    return before, y + x


def zero_a_column(x):
    """TorchScript runs its operators past `__torch_function__`."""
    return torch.jit.CompilationUnit("def f(x):\n    x[:, 0] = 0\n    return x\n").f(x) * 1


def kernel(x, mask, y):
    return x * y if mask is None else x * y * mask[:, None]


KERNEL = ps.spmd.rule(kernel, "ab*,b,ab*->ab*")
CALLS = {
    "the same type": lambda x: (x.double().add_(1), x),
    "writes to a detached value": lambda x: (x * 1).detach().add_(x).add_(x.sin()),
    "a write to a Function's view": lambda x: Detached.apply(x).add_(1),
    "the address of a saved value": lambda x: Exp.apply(Exp.apply(x / 4), True),
    "strides": lambda x: (y := x.transpose(0, 1)).as_strided((2, 2, 3), y.stride()),
    "an offset": lambda x: (y := x[:, 1:]).as_strided((2, 2, 3), y.stride(), y.storage_offset() + 1),
    "a new shape": lambda x: (x.transpose_(0, 1).unsqueeze_(0).shape, x[0, 1]),
    "detached in place": lambda x: ((y := (x * 1).detach_()).requires_grad, Exp.apply(y) * x),
    "NumPy's keywords": lambda x: (x.chunk(2, axis=1), x.unbind(axis=2)),
    "weighted l1": lambda x: F.l1_loss(x, x.detach().sin(), weight=x.detach().abs()),
    "an empty tensor's type": lambda x: torch.cat([x.float(), torch.empty(0, dtype=torch.float64)], 1),
    "a reentrant checkpoint": lambda x: checkpoint(torch.sin, x, use_reentrant=True),
    "steps": lambda x: (x[:, 1::2], x[::2, :, ::4], x[:, 3:1]),
    "a look at its node": lambda x: x.sin() if x.grad_fn and x.grad_fn.next_functions else x,
    "a Function's write beside a detached alias": lambda x: (x.detach(), DoubleInPlace.apply(x)),
    "a rule with no rows": lambda x: KERNEL(x[:0], None, x[:0]),
    "a rule with no mask": lambda x: KERNEL(x, None, x),
    "a rule with keywords": lambda x: KERNEL(x, y=x, mask=x[0, :, 0]),
} | {
    fn.__name__: fn
    for fn in (
        *(hook_between_functions, gradients_between_functions, inner_descent, write_to_data, new_data),
        *(view_without_gradient, after_inference_mode, write_to_array),
    )
}


def on_two_ranks(fn, how):
    def run(backend):
        mesh = SplitMesh(backend.mesh(tensor=2), 1)
        return outcome(fn, [X], lambda x: split(x, mesh, how))

    return simulate(run, 2)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_equals_plain_torch(name):
    for how in 1, "partial":
        assert_close(on_two_ranks(CALLS[name], how), [outcome(CALLS[name], [X])] * 2)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("write", [DoubleInPlace.apply, zero_a_column])
def test_a_write_around_the_rules_is_refused(write):
    with pytest.raises(ps.CollectiveError, match="wrote to another view"):
        on_two_ranks(lambda x: (write(x[:, 1:]), x), 1)


class AddInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.mark_dirty(x)
        return x.add_(y)

    @staticmethod
    def backward(ctx, grad):
        return grad, grad


def test_a_functions_write_through_a_view_that_had_no_gradient_is_refused():
    def fn(x):
        AddInPlace.apply((base := x.detach() * 1)[:, 1:], x[:, 1:])
        return base

    assert outcome(fn, [X])[1][0].any()
    with pytest.raises(ps.CollectiveError, match="wrote to another view"):
        on_two_ranks(fn, 1)


@pytest.mark.parametrize("axis", ["tensor", "context"])
def test_strides_from_an_offset_in_a_weight(axis):
    def loss_fn(params, x):
        weight = params["w"]
        return (
            F.linear(x, weight.as_strided((2, x.size(-1)), (1, 1), weight[1:].storage_offset())).sin().mean()
        )

    check(loss_fn, {"w": X[0].detach().clone()}, X.detach(), {axis: 2})


@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
def test_a_hook_on_a_node_is_refused_rather_than_shown_a_part(register):
    def loss_fn(params, x):
        getattr((y := F.linear(x, params["w"])).grad_fn, register)(lambda *_: None)
        return y.sin().mean()

    with pytest.raises(ps.CollectiveError, match="hook on the grad_fn of a split value"):
        check(loss_fn, {"w": X[0].detach()}, X.detach(), {"context": 2}, microbatches=2)


def test_what_needs_only_other_dims_gathers_nothing():
    def loss_fn(params, x):
        x = F.linear(x, params["w"])
        results = [
            *(F.normalize(x, dim=-1), torch.norm(x, dim=-1), torch.max(x, 2 * x), x[..., ::2], x.flip(-1)),
            *(x.repeat(1, 1, 2), F.pad(x, (0, 1)), x.roll(1, -1), x.sort().values, *torch.var_mean(x, -1)),
            torch.view_as_real(torch.view_as_complex(x.view(3, 4, 3, 2)) * 1j),
            torch.cat([x, x], axis=-1).sum(axis=-1, keepdims=True),
        ]
        return sum(y.sin().sum() for y in results) * bool(f"{x}")

    assert not check(loss_fn, {"w": X[0].T.detach() @ X[1].detach()}, X.detach(), {"context": 2}).fallbacks


def test_a_compiled_block_may_store_its_input():
    class Block(torch.nn.Linear):
        def forward(self, x, store):
            store.input = x
            return super().forward(x)

    class Store:
        pass

    class Model(torch.nn.Sequential):
        def forward(self, x):
            y = self[1](self[0](x), store := Store())
            return y.sin() + store.input.cos()

    torch.manual_seed(0)
    model = Model(torch.nn.Linear(6, 6), Block(6, 6)).double()
    transforms = {"compile": "1", "compile_options": {"backend": "eager"}}
    check_module(model, lambda f, x: f(x).mean(), X.detach(), {"context": 2}, transforms=transforms, calls=2)


@pytest.mark.parametrize("axes", [{"tensor": 2}, {"context": 2}])
def test_a_module_reads_and_copies_its_weights(axes):
    class Layer(torch.nn.Linear):
        def forward(self, x):
            twin, array = deepcopy(self.weight), self.bias.detach().numpy()
            assert type(twin) is torch.nn.Parameter and self.weight.data_ptr()
            return super().forward(x) @ twin.detach() * self.bias.tolist()[0] * float(array[1])

    plan = {"weight": ps.Split(0)} if "tensor" in axes else None
    check_module(Layer(6, 6).double(), lambda f, x: f(x).sin().mean(), X.detach(), axes, tensor_plan=plan)


@pytest.mark.parametrize("axis", ["tensor", "context"])
def test_a_flop_counter_on_one_rank_adds_no_transfer(axis):
    def loss_fn(params, x):
        y = Exp.apply(F.linear(x, params["w"]) / 4)
        return (Exp.apply(Reverse.apply(y)) + Exp.apply(y)).mean()

    def run(backend, counts):
        mesh = backend.mesh(**{axis: 2})
        params = ps.shard(weights, mesh, tensor_plan={"w": ps.Split(0)} if axis == "tensor" else None)
        with FlopCounterMode(display=False) if counts and not backend.rank else nullcontext():
            loss, grads = ps.value_and_grad(loss_fn, mesh)(params, X.detach())
        return loss, dict(ps.unshard(grads, mesh)), backend.record

    weights = {"w": X.detach()[0] / 4}
    counted, alone = (simulate(partial(run, counts=counts), 2) for counts in (True, False))
    assert require_equal(counted, plain(loss_fn, weights, X.detach())) == alone[0][-1]
