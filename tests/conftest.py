import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile("quick", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_collectstart():
    torch.manual_seed(0)  # Some parameter lists generate random weights at import time.


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full garbage collection traverses all of torch's objects.


@pytest.fixture(autouse=True)
def seed_random_generator():
    torch.manual_seed(0)
