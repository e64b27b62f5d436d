import pytest

import purescale as ps
from purescale.trees.private import OperatorMode
from tests.helpers import simulate
from tests.spmd.models import batch_for, build


class Products(OperatorMode):
    """Notes each matrix product in a rank's record."""

    def __init__(self, record):
        super().__init__()
        self.record, self.places = record, []

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        self.places += [len(self.record)] * operator.__name__.startswith("mm")
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(("name", "expected"), [("llama", [1, 2, 3, 2, 3]), ("gpt2", [1] * 5)])
def test_weights_gradients_are_computed_while_the_inputs_are_reduced(name, expected):
    (apply, params), batch = ps.functional(build(name)), batch_for(name, length=8)

    def run(backend):
        mesh = backend.mesh(tensor=2)
        own, grad_fn = ps.shard(params, mesh), ps.value_and_grad(lambda p, x: apply(p, **x).loss, mesh)
        with Products(record := backend.record) as products:
            grad_fn(own, batch)
        phases = [(at, x.phase) for at, x in enumerate(record) if x.kind == "reduce_scatter"]
        spans = zip(phases[::2], phases[1::2], strict=True)
        return [sum(start < at <= stop for at in products.places) for (start, _), (stop, _) in spans]

    assert simulate(run, 2)[0][-5:] == expected
