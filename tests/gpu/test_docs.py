"""What users run first, on GPUs: the docs' examples, the example scripts and `purescale train`."""

import pytest

import purescale as ps
from tests import test_examples
from tests.helpers import swept
from tests.test_docs import WITH_EXAMPLES, run_examples
from tests.test_examples import run  # noqa: F401

pytestmark = pytest.mark.gpu


@pytest.fixture
def launches_on_gpus(how, monkeypatch):
    def launch(fn, *args, ranks, engine="auto", **options):
        needs_simulation = "record" in getattr(getattr(fn, "__code__", None), "co_names", ())
        if how == "simulated" or needs_simulation:
            options |= {"engine": "simulated", "device": "cuda"}
        return real(fn, *args, ranks=ranks, **options)

    real = ps.launch
    monkeypatch.setattr(ps, "launch", launch)


@pytest.mark.each_once
@pytest.mark.parametrize("how", ["processes", "simulated"])
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_docs_examples(page, launches_on_gpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.parametrize("how", ["simulated"])
@pytest.mark.parametrize(
    "name",
    [
        "per_example_clipping",
        swept("meta_learning"),
        swept("ema_on_real_processes"),
        "own_optimizer",
    ],
)
def test_the_example_scripts(name, launches_on_gpus, run):  # noqa: F811
    getattr(test_examples, f"test_{name}")(run)


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["simulated"])
def test_the_summarising_example(launches_on_gpus, run, tmp_path):  # noqa: F811
    test_examples.test_summarise(run, tmp_path)
