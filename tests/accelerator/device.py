import contextlib

import pytest
import torch

from tests import simdev

SIMULATED = not torch.accelerator.is_available()
if SIMULATED:
    simdev.install()
    simdev.patch_data_parallel()

DEVICE = torch.device(torch.accelerator.current_accelerator().type, 0)
DEVICES = [torch.device(DEVICE.type, index) for index in range(torch.accelerator.device_count())]
only_simulated = pytest.mark.skipif(not SIMULATED, reason="needs the simulator")
several_devices = pytest.mark.skipif(len(DEVICES) < 2, reason="needs two devices")


@contextlib.contextmanager
def costs(**wanted):
    """Check what the block adds to the simulator's counters."""
    before = simdev.stats() if SIMULATED else {}
    yield
    if SIMULATED:
        assert {name: simdev.stats()[name] - before[name] for name in wanted} == wanted
