import os

import pytest
from hypothesis import HealthCheck, settings

import batchmove as bm

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=120, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _environment():
    """Lightning leaves its seed and its ranks in the environment."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def registry():
    return bm.Registry()
