"""These tests run on the accelerator that torch finds, be it a card or drycuda, and on the simulated one otherwise.

Only the simulator can choose a schedule, and only it and drycuda can count copies. On real hardware those checks
are left out, and the values are still checked.
"""

import pytest

from tests import simdev
from tests.accelerator.device import ON_DRYCUDA, SIMULATED

SCHEDULES = ["lazy", "eager"] if SIMULATED else ["drycuda" if ON_DRYCUDA else "real"]


def pytest_configure(config):
    config.addinivalue_line("markers", "only_simulated: needs the simulator, and is deselected on other devices")


def pytest_collection_modifyitems(config, items):
    """Deselect rather than skip, so that a skip always means missing hardware."""
    if not SIMULATED:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("only_simulated")])
        items[:] = [item for item in items if not item.get_closest_marker("only_simulated")]


@pytest.fixture(autouse=True, params=SCHEDULES)
def schedule(request):
    """Lazy side streams expose a missing wait, and eager ones memory that is reused too early."""
    if SIMULATED:
        simdev.reset(eager_side_streams=request.param == "eager")
