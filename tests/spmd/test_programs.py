from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import purescale as ps
from tests.helpers import simulate
from tests.spmd.law import check, plain, require_equal
from tests.spmd.programs import STEPS, Cube, program, programs

MESHES = [
    {"tensor": 2},
    {"tensor": 3},
    {"context": 2},
    {"context": 3},
    {"context": 2, "tensor": 2},
    {"tensor": 4},
]


@given(programs, st.sampled_from(MESHES), st.sampled_from([0, 3]), st.data())
def test_any_program_under_any_plan_equals_one_process(drawn, axes, zero, data):
    loss_fn, params, batch = program(*drawn)
    plan = data.draw(ps.testing.tensor_plans(params)) if "tensor" in axes else None
    check(loss_fn, params, batch, axes, tensor_plan=plan, zero=zero)


@pytest.mark.parametrize("step", STEPS)
def test_each_step_on_a_value_that_both_axes_split(step):
    loss_fn, params, batch = program([step], "mean", (2, 5, 3))
    plan = {name: ps.Split(0) for name, x in params.items() if x.dim()}
    check(loss_fn, params, batch, {"context": 2, "tensor": 2}, tensor_plan=plan)


@pytest.mark.parametrize("axes", [{"tensor": 2}, {"context": 2}])
def test_a_backward_that_is_not_linear_starts_from_the_true_count(axes):
    def loss_fn(params, x):
        y = F.linear(x, params["w"])
        y.register_hook(lambda grad: grad.clamp(-0.03, 0.03))
        return Cube.apply(Cube.apply(y, torch.ones(4)), torch.ones(4)).mean()

    torch.manual_seed(0)
    check(
        loss_fn, {"w": 0.3 * torch.randn(4, 2).double()}, torch.randn(3, 2, 2).double(), axes, microbatches=2
    )


def test_a_checkpoint_saves_the_same_when_its_input_is_already_gathered():
    plan = dict.fromkeys("01", ps.Split(0))
    check(
        *program(["checkpointed", "rotate", "shift", "top"], "sum", (1, 6, 4)),
        {"tensor": 2},
        tensor_plan=plan,
    )


@pytest.mark.parametrize("step", ["linear", "layer norm", "looks_up"])
def test_a_rank_with_no_rows_reads_weights_when_its_peers_do(step):
    def loss_of(rows, params, x):
        """Its backward pass communicates between any two reads."""
        names = iter(params)
        for _ in range(2):
            x = STEPS[step](x, lambda *_: params[next(names)])
            x = x + rows.all_reduce(x.sum((0, 1))).sin()
        return ps.Sum(x.sin().sum())

    def run(backend):
        mesh = backend.mesh(data=2, tensor=2)
        plan = {name: ps.Split(0) for name, x in params.items()}
        own = ps.shard(params, mesh, tensor_plan=plan, units=list(params), prefetch=0)
        grad_fn = ps.value_and_grad(partial(loss_of, mesh.rows), mesh, run_empty=True)
        loss, grads = grad_fn(own, batch[: 0 if mesh.rows.rank else None])
        return loss, dict(ps.unshard(grads, mesh))

    def weight(*shape):
        return params.setdefault(f"w{len(params)}", torch.randn(shape).double() / 2)

    torch.manual_seed(0)
    params, batch, alone = {}, torch.randn(2, 3, 4).double(), SimpleNamespace(all_reduce=lambda x: x)
    STEPS[step](STEPS[step](batch, weight), weight)
    require_equal(simulate(run, 4), plain(lambda *x: loss_of(alone, *x).total, params, batch))
