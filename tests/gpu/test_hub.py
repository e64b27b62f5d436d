"""A Hugging Face mixture from a folder to the expert axis of GPUs, and back."""

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import purescale as ps
from tests.gpu.helpers import launch
from tests.real_models.test_mixtures import case, plain
from tests.real_models.training import assert_same, rows
from tests.real_models.walk import EXPERTS

pytestmark = pytest.mark.gpu


def test_a_mixture_loads_trains_and_saves(tmp_path):
    model, batch = case("mixtral")
    model.save_pretrained(tmp_path / "in")

    def run(backend):
        mesh = backend.mesh(expert=2)
        apply, params = ps.from_pretrained(
            tmp_path / "in", mesh, experts=EXPERTS, experts_implementation="eager"
        )
        grad_fn = ps.value_and_grad(lambda params, batch: apply(params, **batch).loss, mesh)
        loss, grads = grad_fn(params, rows(batch, mesh.rank, 2))
        ps.save_pretrained(tmp_path / "out", apply, params, mesh)
        return {"loss": {"loss": loss.cpu()}, "grads": dict(ps.unshard(grads, mesh, device="cpu"))}

    assert_same(launch(run, how="simulated")[0], plain(model, model(**batch).loss), 1e-4)
    assert_close(
        *(load_file(tmp_path / each / "model.safetensors") for each in ("out", "in")), rtol=0, atol=0
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{}, {"offload": True}], ids=str)
def test_an_adapter_starts_trains_resumes_and_exports(options, tmp_path):
    from tests.real_models import test_adapters as adapters  # Importing peft takes seconds.

    base, edit = adapters.save_base(tmp_path / "base"), adapters.EDITS["trainable tokens"]

    def run(backend):
        apply, params = adapters.start(base, edit, backend, **options)
        first = ps.unshard(params, backend, device="cpu")
        ps.save(tmp_path / "run", adapters.trained(apply, params, backend), backend, step=2, frozen=False)
        params, _ = ps.restore(tmp_path / "run", params, backend, missing="keep", donate=True)
        ps.save_pretrained(tmp_path / "out", apply, params, backend)
        return first, ps.unshard(params, backend, device="cpu")

    first, last = launch(run, how="simulated")[0]
    (model := edit(adapters.load(base))).load_state_dict(dict(first), strict=False)
    assert_close(dict(last), dict(adapters.train_plainly(model).named_parameters()), rtol=0, atol=1e-4)
