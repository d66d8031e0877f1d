"""Tools for when training fails or is slow, and the traceback does not say which tensor, sample or setting is at fault.

- `describe` prints a batch as a tree, with what a move would do to each part.
- `explain` adds a note to a device error, which names the tensor and the cure.
- `saved` writes a failing batch to a file, and loads it again.
- `audit` finds the bad samples of a dataset before training does.
- `profile` says whether the time goes to loading, moving or the step, and which setting would help.
- `doctor` checks that torch, the driver and the optional libraries fit together.

The doctor has to run where torch cannot be imported, so this file imports nothing but the standard library.
"""

import sys
import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def with_progress(items: Iterable[T], label: str, unit: str) -> Iterator[T]:
    """The items, with a bar on standard error. In a log it is redrawn only every few seconds."""
    # Imported here, so that a checkout with nothing but torch can still use the other tools.
    from tqdm import tqdm  # type: ignore[import-untyped,unused-ignore]

    class Bar(tqdm):  # type: ignore[misc,type-arg,unused-ignore]
        monitor_interval = 0  # tqdm's watching thread would make it unsafe to fork a DataLoader's workers

    # tqdm's own lock is one of multiprocessing's. Making it fixes the start method, which the program may set later.
    Bar.set_lock(threading.RLock())
    yield from Bar(items, desc=label, unit=unit, miniters=1, mininterval=0.1 if sys.stderr.isatty() else 10)
