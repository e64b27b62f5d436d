from functools import partial

import pytest
import torch
from torch.testing import assert_close

import purescale as ps
from tests.real_models import zoo
from tests.real_models.generation import assert_generates, generate
from tests.real_models.training import prepare, rows, simulate, with_values

LAYOUTS = [{"zero": 1}, {"zero": 3}, {"offload": True}]


@pytest.mark.each_once
@pytest.mark.parametrize("name", zoo.SMALL)
@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_evaluation_equals_one_process(name, options):
    case = zoo.SMALL[name]
    module, values = prepare(case)
    apply = ps.functional(module)[0].with_training(False)

    def evaluate(backend):
        eval_fn = ps.evaluate(
            lambda params, batch: ps.Mean(*case.loss(partial(apply, params), batch)), backend
        )
        return eval_fn(ps.shard(values, backend, **options), rows(case.batch(), backend.rank, backend.size))

    expected = torch.div(*case.loss(with_values(module, values).eval(), case.batch())).detach()
    assert_close(simulate(evaluate, ranks=3), [expected] * 3)


@pytest.mark.each_once
@pytest.mark.parametrize("name", ["gpt2", "t5", "llama"])
@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_ranks_generate_to_different_lengths(name, options):
    beams = 1 if "offload" in options else 3
    module, values = prepare(zoo.SMALL[name], scale=0.3)
    assert_generates(simulate(generate, module, values, beams, ranks=3, **options), module, values, beams)


def test_other_methods_and_outputs_work_on_sharded_weights():
    module, values = prepare(zoo.SMALL["t5"])
    apply, ids = ps.functional(module)[0], zoo.padded_tokens()["ids"]

    def encode(backend):
        run = ps.with_weights(apply.method("encoder"), backend)
        return run(ps.shard(values, backend), ids, output_hidden_states=True).hidden_states

    expected = with_values(module, values).encoder(ids, output_hidden_states=True).hidden_states
    assert_close(simulate(encode), [expected] * 2)
    assert not any(part._forward_hooks for part in module.modules())
