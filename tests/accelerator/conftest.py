"""These tests run on a real accelerator if there is one, and on the simulated one otherwise.

Only the simulator can count copies and choose a schedule. On real hardware those checks are left out, and
the values are still checked.
"""

import pytest

from tests import simdev
from tests.accelerator.device import SIMULATED


@pytest.fixture(autouse=True, params=["lazy", "eager"] if SIMULATED else ["real"])
def schedule(request):
    """Lazy side streams expose a missing wait, and eager ones memory that is reused too early."""
    if SIMULATED:
        simdev.reset(eager_side_streams=request.param == "eager")
