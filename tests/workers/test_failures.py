"""Whatever fails in a worker, the loop gets the batch or the error. With no `timeout`, each of these could hang."""

import functools
import os
import resource
import threading
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import batchmove as bm
from tests.workers.support import copied, number_in, stacked

FORKED = {"num_workers": 1, "timeout": 20, "multiprocessing_context": "fork"}
ROUTES = {
    "PackedCollate": lambda dataset, collate_fn, **options: DataLoader(
        dataset, collate_fn=bm.PackedCollate(collate_fn), **options
    ),
    "DatasetLoader": lambda dataset, **options: bm.DatasetLoader(dataset, 1, **options),
    "pack=False": lambda dataset, **options: bm.DatasetLoader(dataset, 1, pack=False, **options),
}


@pytest.fixture(params=ROUTES)
def batches(request):
    started = []

    def make(dataset, collate_fn=list, **options):
        loader = ROUTES[request.param](dataset, collate_fn=collate_fn, **FORKED, **options)
        started.append(iter(loader))
        return started[-1]

    make.is_packed = request.param != "pack=False"
    yield make
    for running in started:  # torch takes five seconds to stop the workers of an iterator that died in a cycle
        assert list(running) == []


class Truncated:
    def __getstate__(self):
        raise OSError("truncated image")


class NotLoadable:
    def __reduce__(self):
        return int, ("no number",)


@pytest.mark.parametrize(
    ("sample", "error", "text"),
    [
        (Truncated(), bm.BatchMoveError, "'0' is a Truncated .truncated image"),
        (NotLoadable(), ValueError, "no number"),
        (torch.ones(2, requires_grad=True) + 1, bm.BatchMoveError, "non-leaf tensor"),
    ],
    ids=["pickling", "unpickling", "in a graph"],
)
def test_a_batch_that_cannot_travel_raises_and_the_next_arrives(batches, sample, error, text):
    running = batches([sample, 7])
    with pytest.raises(error, match=text):
        next(running)
    assert next(running) == [7]


class Raises:
    def __init__(self, make_class):
        self.make_class = make_class

    def __len__(self):
        return 1

    def __getitem__(self, row):
        raise self.make_class()("bad header")


def test_an_error_of_a_local_class_arrives_as_that_class(batches):
    class DecoderError(Exception):
        pass

    with pytest.raises(DecoderError, match="bad header"):
        next(batches(Raises(lambda: DecoderError)))


def test_an_error_whose_class_cannot_be_pickled_at_all_arrives_as_its_base(batches):
    with pytest.raises(LookupError, match="Made: bad header"):
        next(batches(Raises(lambda: type("Made", (LookupError,), {"guard": threading.Lock()}))))


def test_with_no_shared_memory_a_batch_arrives_or_raises(batches, tmp_path):
    """A limit on the size of files stands in for a full /dev/shm, and refuses our blocks too."""

    def limit(_):
        (tmp_path / "pid").write_text(str(os.getpid()))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 18, 1 << 18))

    running = batches(range(3 if batches.is_packed else 1), copied, worker_init_fn=limit)
    try:
        if batches.is_packed:
            assert [number_in(batch) for batch in running] == [0, 1, 2]
        else:
            with pytest.raises(bm.BatchMoveError, match="shared memory"):
                next(running)
    finally:
        for empty in Path("/dev/shm").glob(f"torch_{(tmp_path / 'pid').read_text()}_*"):  # torch leaves one
            empty.unlink()


def test_a_batch_arrives_when_the_worker_can_make_no_more_descriptors():
    def use_them_up(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))

    collate = bm.PackedCollate(stacked)
    loader = DataLoader(range(3), collate_fn=collate, **FORKED, worker_init_fn=use_them_up)
    assert [number_in(batch) for batch in loader] == [0, 1, 2]


@pytest.mark.parametrize("look", [lambda batch: batch.shape, lambda batch: batch[0], tuple])
def test_a_look_into_a_packed_batch_in_the_worker_names_the_cure(look):
    loader = DataLoader(range(2), collate_fn=lambda rows: look(bm.PackedCollate()(rows)), **FORKED)
    with pytest.raises((AttributeError, bm.BatchMoveError), match="make PackedCollate the outermost"):
        list(loader)


def test_the_search_for_what_cannot_be_pickled_does_not_follow_a_long_chain():
    def chain(rows):
        return functools.reduce(lambda earlier, _: {"earlier": earlier}, range(20_000), threading.Lock())

    with pytest.raises(bm.BatchMoveError, match="cannot pickle the batch") as error:
        list(bm.DatasetLoader(range(2), 2, collate_fn=chain, **FORKED | {"timeout": 120}))
    ours = str(error.value).rpartition("cannot pickle the batch")[2]  # Python 3.14's own error names every link
    assert ours.count("earlier") == 16
