import gc
from contextlib import closing
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import warm

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
# pytest --hypothesis-profile=thorough searches afresh, and for longer.
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=500, derandomize=False)
settings.load_profile("quick")

torch.set_num_threads(1)


def pytest_collection_finish():
    # Otherwise each full collection walks the millions of objects that torch and transformers import.
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def warm_launches():
    with closing(warm.Server()) as server, patch("purescale.comm.processes.Popen", server.popen):
        yield
