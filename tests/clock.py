"""A clock for `profile` that stands still until a test says that work took time, so that every figure is exact."""

import contextlib
import sys

import pytest

from batchmove._diagnostics.profile.measure import Clock


class ManualClock(Clock):
    def __init__(self):
        self.seconds = self.busy_seconds = 0.0

    def now(self):
        return self.seconds

    def busy(self):
        return self.busy_seconds

    def wait(self, seconds):
        self.seconds += seconds

    def work(self, seconds):
        self.seconds += seconds
        self.busy_seconds += seconds

    @contextlib.contextmanager
    def counting_calls(self):
        """Each function call takes a microsecond, so a move takes as long as its real walk is."""
        before = sys.getprofile()
        sys.setprofile(lambda frame, event, argument: self.work(1e-6 if event in ("call", "c_call") else 0))
        try:
            yield
        finally:
            sys.setprofile(before)


@pytest.fixture(autouse=True, name="clock")
def manual_clock(monkeypatch):
    """Importing this into a test file gives the clock to each of its tests."""
    clock = ManualClock()
    monkeypatch.setattr("batchmove._diagnostics.profile.CLOCK", clock)
    return clock
