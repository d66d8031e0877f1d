"""Keep a race in torch from failing a test whose work is done.

A gloo thread takes the GIL to free its last collective. If Python is shutting down by then, the process aborts with
"terminate called without an active exception". `destroy_process_group` does not help while anything holds the group,
and a Trainer or a DDP model usually does.
"""

import contextlib
import time
from pathlib import Path


def states():
    """Linux's letter for the state of each gloo thread that runs collectives: "S" is asleep."""
    found = []
    for thread in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # it has just ended
            name, _, rest = thread.read_text().rpartition(") ")
            if name.endswith("pt_gloo_runloop"):
                found.append(rest[0])
    return found


def wait_until_idle(seconds=10):
    """Give up the GIL until all those threads sleep. One that waited for the GIL is awake once it is free."""
    deadline = time.monotonic() + seconds
    while states() and time.monotonic() < deadline:
        time.sleep(0.05)
        if set(states()) <= {"S"}:
            return
