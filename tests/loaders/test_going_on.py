"""A loop that catches an error and asks for more gets the rest of the epoch, as from a DataLoader."""

import functools
import multiprocessing

import pytest
from torch.utils.data import DataLoader

import batchmove as bm


class BadRows:
    def __init__(self, error=OSError, rows=(0, 3, 4, 7), once=False):
        self.error, self.rows, self.once = error, set(rows), once

    def __len__(self):
        return 8

    def __getitem__(self, row):
        if row in self.rows:
            if self.once:
                self.rows.remove(row)
            raise self.error
        return row


def skipping_errors(batches, caught=(OSError, KeyboardInterrupt), count=99):
    rows = []
    while len(rows) < count:
        try:
            rows += next(batches).tolist()
        except StopIteration:
            break
        except caught:
            pass
    return rows


LOADERS = {
    "DatasetLoader": lambda dataset, **options: bm.DatasetLoader(dataset, 1, **options),
    "IterableLoader": lambda dataset, **options: bm.IterableLoader(DataLoader(dataset, **options)),
    "Prefetcher": lambda dataset, **options: bm.Prefetcher(bm.DatasetLoader(dataset, 1, **options), "cpu"),
}


def count(starts, worker):
    with starts.get_lock():
        starts.value += 1


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
@pytest.mark.parametrize("persistent", [False, True])
def test_the_rest_comes_from_the_same_workers(make, persistent):
    starts = multiprocessing.Value("i", 0)
    options = {"num_workers": 1, "persistent_workers": persistent, "worker_init_fn": functools.partial(count, starts)}
    assert skipping_errors(iter(make(BadRows(), **options))) == [1, 2, 5, 6] and starts.value == 1


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_state_counts_the_batches_that_were_skipped(make):
    stopped = make(BadRows())
    assert skipping_errors(iter(stopped), count=3) == [1, 2, 5]
    (resumed := make(BadRows())).load_state_dict(stopped.state_dict())
    assert skipping_errors(iter(resumed)) == [6]


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_ctrl_c_loses_no_batch(make):
    assert skipping_errors(iter(make(BadRows(KeyboardInterrupt, once=True)))) == list(range(8))


class Late(BadRows):
    def __init__(self):
        self.may_go_on = multiprocessing.Event()

    def __getitem__(self, row):
        assert row != 2 or self.may_go_on.wait(60)
        return row


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_batch_that_was_only_late_still_comes(make):
    batches = iter(make(dataset := Late(), num_workers=1, timeout=0.5))
    first = skipping_errors(batches, RuntimeError, count=2)  # on a busy machine, these may time out too
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    dataset.may_go_on.set()
    assert first + skipping_errors(batches, RuntimeError) == list(range(8))


def test_of_a_dealt_source_only_the_rank_whose_batch_is_bad_sees_the_error():
    ranks = [bm.IterableLoader(DataLoader(BadRows(rows=[2])), shard=True, rank=r, world_size=2) for r in (0, 1)]
    assert skipping_errors(iter(ranks[0])) == [0, 4, 6] and skipping_errors(iter(ranks[1]), ()) == [1, 3, 5, 7]


def test_a_generator_that_has_raised_is_never_taken_for_a_finished_epoch():
    batches = iter(bm.IterableLoader(lambda: (BadRows(rows=[1])[row] for row in range(8))))
    assert next(batches) == 0
    with pytest.raises(OSError):
        next(batches)
    for _ in range(2):
        with pytest.raises(bm.BatchMoveError, match="catch the error inside the source"):
            next(batches)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("row", [0, 3])
def test_a_prefetchers_state_is_from_before_a_move_that_was_stopped(error, row):
    class Batch(list):
        def to(self, device):
            return [bad[row] for row in self]

    bad = BadRows(error, [row], once=True)
    stopped, resumed = (bm.Prefetcher(bm.DatasetLoader(range(8), 1, collate_fn=Batch), "cpu") for _ in range(2))
    seen = []
    with pytest.raises(error):
        seen.extend(stopped)
    resumed.load_state_dict(stopped.state_dict())
    assert seen + list(resumed) == [[row] for row in range(8)]
