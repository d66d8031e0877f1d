"""The device that these tests run on, and what a block of code costs there."""

import contextlib
import importlib

import pytest
import torch

from tests import drycuda, simdev

ON_DRYCUDA = drycuda.is_loaded()
SIMULATED = not ON_DRYCUDA and not torch.accelerator.is_available()
if ON_DRYCUDA:
    importlib.import_module("tests.drycuda.compute")
if SIMULATED:
    simdev.install()
    simdev.patch_data_parallel()

DEVICE = torch.device(torch.accelerator.current_accelerator().type, 0)
DEVICES = [torch.device(DEVICE.type, index) for index in range(torch.accelerator.device_count())]
several_devices = pytest.mark.skipif(len(DEVICES) < 2, reason="needs two devices")


def only_simulated(test):
    """Mark a test that conftest.py deselects on other devices."""
    return pytest.mark.only_simulated(test)


def _drycuda_stats():
    """Under the simulator's names. Memory is read from torch's allocators, whose caches hide it from the runtime."""
    torch.cuda.init()  # before that, the allocators report nothing
    pinned = torch.cuda.host_memory_stats()
    return drycuda.stats() | {
        "live_bytes": sum(map(torch.cuda.memory_allocated, DEVICES)),
        "pinned_blocks": pinned.get("active_requests.allocated", pinned.get("allocation.allocated")),  # torch 2.8's
    }


@contextlib.contextmanager
def costs(**wanted):
    """Check what the block adds to the counters of the simulator or of drycuda. A real card has none."""
    if not (SIMULATED or ON_DRYCUDA):
        yield
        return
    stats = simdev.stats if SIMULATED else _drycuda_stats
    before = stats()
    yield
    added = {name: stats()[name] - before[name] for name in wanted}
    assert added == wanted, f"the block cost {added}, not {wanted}"
