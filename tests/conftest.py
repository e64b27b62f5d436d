import gc

import torch
from hypothesis import HealthCheck, settings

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
