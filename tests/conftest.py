import importlib.util
import multiprocessing
import os
import sys

import pytest
import torch

import batchmove as bm
from tests import deprecations

# The tests' tensors are tiny. On a busy machine, waking torch's other threads takes far longer than an operator does.
torch.set_num_threads(1)

if sys.version_info >= (3, 14):  # it starts workers by forkserver, and each would take seconds to import these
    multiprocessing.set_forkserver_preload(["__main__", "torch", "pytorch_lightning", "torchdata", "tests.helpers"])

if importlib.util.find_spec("hypothesis"):  # benchmarks/gpu.py runs some tests without it
    importlib.import_module("tests.strategies")  # seeds every law


@pytest.fixture(autouse=True)
def _environment():
    """Lightning leaves its seed and its ranks in the environment."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(autouse=True)
def _no_deprecations():
    with deprecations.watching() as found:
        yield
    assert not found, found[0]


@pytest.fixture
def registry():
    return bm.Registry()
