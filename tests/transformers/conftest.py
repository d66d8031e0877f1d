import gc

import pytest
from accelerate.state import AcceleratorState, GradientState


@pytest.fixture(autouse=True)
def _forget_accelerates_state():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def _collect_only_new_garbage():
    """Each `train` runs the collector, which would take most of the time if it went through all that is imported."""
    gc.freeze()
    yield
    gc.unfreeze()
