"""Memory and descriptors are bounded, and go when the worker does."""

import os
import signal

import pytest
import torch

from tests.workers.support import (
    LARGE,
    NBYTES,
    Child,
    block_of,
    blocks,
    needs_blocks,
    new_blocks,  # noqa: F401 - a fixture
    number_in,
    numbered,
    stacked,
)

pytestmark = [needs_blocks, pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")]
HEADERS = 64 << 10


def descriptors(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


def test_nothing_grows_over_hundreds_of_epochs_that_are_cut_short(new_blocks):  # noqa: F811
    loader = numbered(6, lambda rows: (stacked(rows), os.getpid()), persistent_workers=True)
    counts = []
    for epoch in range(300):
        for number, (batch, worker) in enumerate(loader):
            assert number_in(batch) == number and block_of(batch) is not None
            if number == epoch % 7:
                counts.append(descriptors() + descriptors(worker))
                break
    assert len(new_blocks()) <= 8 and max(new_blocks().values()) <= NBYTES + HEADERS
    assert max(counts) <= max(counts[:20]) + 12
    del loader, batch
    assert new_blocks() == {}


def test_new_workers_leave_nothing_behind(new_blocks):  # noqa: F811
    loader, last = numbered(6), None
    for epoch in range(12):
        for number, last in enumerate(loader):  # noqa: B007 - the last batch lives through the next fork
            if number == epoch % 7:
                break
        assert list(new_blocks()) == [block_of(last)]
    del last
    assert new_blocks() == {}


def test_an_iterator_that_is_kept_after_its_end_holds_no_memory(new_blocks):  # noqa: F811
    batches = iter(numbered(10))
    assert sum(1 for _ in batches) == 10
    assert sum(new_blocks().values()) < HEADERS


def test_a_killed_worker_raises_and_its_blocks_are_freed(new_blocks):  # noqa: F811
    batches = iter(numbered(50, lambda rows: (stacked(rows), os.getpid())))
    for _ in range(6):
        kept, worker = next(batches)
    with pytest.raises((RuntimeError, OSError, EOFError)) as caught:
        os.kill(worker, signal.SIGKILL)
        list(batches)
    assert "timed out" not in str(caught.value)
    del batches, caught
    assert list(new_blocks()) == [block_of(kept)] and number_in(kept) == 5


def test_the_pages_of_one_huge_batch_are_given_back(new_blocks):  # noqa: F811
    loader = numbered(30, lambda rows: stacked(rows * (50 if rows == [2] else 1)))
    sizes = [max(new_blocks().values()) for batch in loader if number_in(batch) is not None]
    assert len(sizes) == 30 and sizes[2] > 50 * NBYTES and sizes[-1] <= NBYTES + HEADERS


def test_retired_blocks_are_replaced_and_freed(new_blocks):  # noqa: F811
    for batch in numbered(20):
        assert block_of(batch) is not None and len(new_blocks()) <= 8
        assert Child(lambda: True).is_content()


def test_another_loaders_workers_do_not_keep_free_blocks():
    loader = numbered(6, persistent_workers=True)
    used = {block_of(batch) for batch in loader}
    assert used <= set(blocks()) and Child(lambda: not used & set(blocks())).is_content()


def test_keeping_a_lesser_tensor_keeps_no_block(new_blocks):  # noqa: F811
    loader = numbered(12, lambda rows: (stacked(rows * 10), stacked(rows), torch.tensor(rows)))
    kept = [batch[1:] for batch in loader]
    assert [(number_in(mask), label.item()) for mask, label in kept] == [(n, n) for n in range(12)]
    assert new_blocks() == {}


def test_a_collate_function_that_raises_loses_no_block():
    def collate(rows):
        batch = stacked(rows)
        return batch if rows[0] >= 12 else torch.cat([batch, torch.ones(LARGE)])

    batches = iter(numbered(14, collate))
    for _ in range(12):
        with pytest.raises(RuntimeError, match="same number of dimensions"):
            next(batches)
    assert None not in [block_of(batch) for batch in batches]


def test_a_kept_batch_does_not_keep_the_collate_functions_temporaries(new_blocks):  # noqa: F811
    batches = list(numbered(6, lambda rows: stacked(rows * 8).mean(0)))
    assert [number_in(batch) for batch in batches] == list(range(6)) and not new_blocks()
