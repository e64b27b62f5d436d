import gc
import os
from collections import defaultdict
from contextlib import closing
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from purescale.collector import collector_paused
from tests import emulated_gpu, warm

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
# pytest --hypothesis-profile=thorough searches afresh, and for longer.
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=500, derandomize=False)
settings.load_profile("quick")
# Hypothesis would parse every loaded source for constants to try. That takes seconds, and makes a test's
# examples depend on which other files were collected.
providers.is_local_module_file = lambda path: False

torch.set_num_threads(1)


def pytest_configure(config):
    # `-m gpu` runs the tests for GPUs. The others, and the processes that they start, see none on any host.
    if not config.option.markexpr.startswith("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if item.get_closest_marker("emulated") and not emulated_gpu.is_in_use():
        pytest.skip("only for the emulated GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    finally:
        if emulated_gpu.is_in_use():
            gc.collect()  # What it frees may be in use.
            gc.freeze()
            if faults := emulated_gpu.take_faults():
                pytest.fail(faults[:4000], pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # Otherwise each full collection walks the millions of objects that torch and transformers import.
    with collector_paused():
        found = yield
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)
    return found


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test marked `each_once`, CI runs the fewest cases that hold each value of each parameter."""
    tests = defaultdict(list)
    for item in items:
        if item.get_closest_marker("each_once"):
            tests[item.function].append(item)
    for cases in tests.values():
        columns = [places_along(mark.args[0], cases) for mark in cases[0].iter_markers("parametrize")]
        sizes = [max(column) + 1 for column in columns]
        quick = [[n % size for size in sizes] for n in range(max(sizes))]
        for case, *places in zip(cases, *columns, strict=True):
            if places not in quick:
                case.add_marker("exhaustive")


def places_along(names, cases):
    """Which of one `parametrize`'s values each case has."""
    names, seen = names.split(",") if isinstance(names, str) else names, {}
    values = (tuple(id(case.callspec.params[name.strip()]) for name in names) for case in cases)
    return [seen.setdefault(value, len(seen)) for value in values]


@pytest.fixture(scope="module", autouse=True)
def freeze_late_imports():
    """Tests import much more: model families, and torch's compiler with the graphs that it keeps."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def warm_launches(tmp_path_factory):
    if emulated_gpu.is_in_use():  # Each of pytest's workers hears only of its own tests' faults.
        os.environ[emulated_gpu.FAULTS] = str(tmp_path_factory.mktemp("gpu") / "faults")
    with closing(warm.Server()) as server, patch("purescale.comm.launch.processes.Popen", server.popen):
        yield
