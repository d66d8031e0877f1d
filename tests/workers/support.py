"""Numbered batches from a real worker, and what the system says of the blocks that carry them."""

import gc
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import batchmove as bm

needs_blocks = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has memfd")

LARGE = 150_000
"""Floats in a tensor that the loop reads where it lies."""
NBYTES = 4 * LARGE


def stacked(rows):
    return default_collate([torch.full((LARGE,), float(row)) for row in rows])


def copied(rows):
    return torch.full((1, LARGE), float(rows[0]))


def numbered(count, collate=stacked, **options):
    """Batch `n` is full of the number `n`."""
    options = {"num_workers": 1, "timeout": 60, "multiprocessing_context": "fork"} | options
    return DataLoader(range(count), collate_fn=bm.PackedCollate(collate), **options)


def number_in(values):
    """`None` if they are not all the same."""
    values = np.asarray(values)  # torch's threads would hang in a forked child
    low, high = float(values.min()), float(values.max())
    return low if low == high else None


def block_of(tensor):
    """The inode of the block that it lies in, or `None`."""
    return next((inode for start, end, inode in _mappings() if start <= tensor.data_ptr() < end), None)


def _mappings():
    found = re.findall(r"^(\w+)-(\w+) \S+ \S+ \S+ (\d+) +/memfd:batchmove", Path("/proc/self/maps").read_text(), re.M)
    return [(int(start, 16), int(end, 16), int(inode)) for start, end, inode in found]


def blocks():
    """For each block that this process has mapped, its inode and the bytes of memory that it takes."""
    sizes = {}
    for name in os.listdir("/proc/self/fd"):
        try:
            if "memfd:batchmove" in os.readlink(path := f"/proc/self/fd/{name}"):
                sizes[os.stat(path).st_ino] = os.stat(path).st_blocks * 512
        except FileNotFoundError:  # the listing's own
            pass
    return sizes


@pytest.fixture
def new_blocks():
    """As `blocks`, without those of earlier tests. The collector is off, since torch never runs it."""
    earlier = set(blocks())
    gc.disable()
    yield lambda: {inode: size for inode, size in blocks().items() if inode not in earlier}
    gc.enable()


class Child:
    """A forked process that waits until it is asked, and then says whether `read()` is true."""

    def __init__(self, read):
        waits, self._asks = os.pipe()
        self._pid = os.fork()
        if not self._pid:
            try:
                os.close(self._asks)
                os.read(waits, 1)
                os._exit(0 if read() else 1)
            finally:
                os._exit(2)
        os.close(waits)

    def is_content(self):
        os.write(self._asks, b"?")
        os.close(self._asks)
        return os.waitpid(self._pid, 0)[1] == 0
