"""Batches that were read ahead when the loop stopped: a stream's come next, and a loader that starts anew drops its."""

import gc
import itertools
import weakref

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import batchmove as bm
from tests.accelerator.device import costs


def batch(number):
    return torch.tensor([number])


def generator():
    return (batch(number) for number in itertools.count())


class Counter:
    def __init__(self):
        self.position = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.position += 1
        return batch(self.position - 1)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Holder(IterableDataset):
    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return iter(self.stream)


STREAMS = {
    "generator": generator,
    "object": Counter,
    "held": lambda: Holder(generator()),
    "DataLoader": lambda: DataLoader(Holder(generator()), 1),
    "DataLoader's iterator": lambda: iter(DataLoader(range(20), 1)),
    "cycle": lambda: itertools.cycle(DataLoader(range(20), 1)),
    "map": lambda: map(batch, range(20)),
    "held map": lambda: Holder(map(batch, range(20))),
}


def first(batches, count=3):
    return [each.clone().item() for each in itertools.islice(batches, count)]


@pytest.mark.parametrize("make", STREAMS.values(), ids=STREAMS)
def test_epochs_of_a_few_steps_lose_nothing(make):
    batches = bm.Prefetcher(make())
    assert first(batches) + first(batches, 1) + first(batches) == list(range(7))


@pytest.mark.parametrize("make", STREAMS.values(), ids=STREAMS)
def test_nor_with_a_new_prefetcher_for_each(make):
    stream = make()
    assert [n for _ in range(3) for n in first(bm.Prefetcher(stream, mover=bm.Mover(pack=False)))] == list(range(9))


def test_the_end_and_an_error_keep_their_turns():
    ending, failing = bm.Prefetcher(batch(n) for n in range(4)), bm.Prefetcher(batch(4 // n) for n in (4, 2, 1, 0))
    assert [first(ending) for _ in range(3)] == [[0, 1, 2], [3], []]
    assert first(failing, 2) + first(failing, 1) == [
        1,
        2,
        4,
    ]
    with pytest.raises(ZeroDivisionError):
        first(failing)


def test_two_live_iterations_take_turns():
    batches = bm.Prefetcher(generator())
    assert first(itertools.chain.from_iterable(zip(batches, batches, strict=True)), 6) == list(range(6))


def test_a_stream_that_is_rewound_starts_anew():
    class Rewinding(Holder):
        def __iter__(self):
            self.stream.position = 0
            return self

        def __next__(self):
            return next(self.stream)

    counting, rewinding = bm.Prefetcher(Counter()), bm.Prefetcher(Rewinding(Counter()))
    assert first(rewinding) == first(rewinding) == first(counting) == [0, 1, 2]
    counting.loader.position = 0
    assert first(counting) == [0, 1, 2] and counting.state_dict() == {"position": 3}
    counting.load_state_dict({"position": 5})  # where reading ahead has left it
    assert first(counting) == [5, 6, 7]


def test_other_settings_are_refused_and_lose_nothing():
    first(bm.Prefetcher(stream := generator()))
    with pytest.raises(bm.BatchMoveError, match="has read 2 batches ahead in this generator"):
        first(bm.Prefetcher(stream, mover=bm.Mover(dtype=torch.half)))
    assert first(bm.Prefetcher(stream)) == [3, 4, 5]


@pytest.mark.parametrize("length", [3, 9], ids=["an error is waiting", "batches are waiting"])
def test_the_backlog_ends_with_its_stream(length):
    gc.collect()
    with costs(live_bytes=0):
        stream = (batch(number // (length - number)) for number in range(9))
        first(bm.Prefetcher(stream), 1 + (length == 3))
        alive = weakref.ref(stream)
        del stream
    assert alive() is None


def test_the_backlog_of_a_built_in_stream_ends_with_the_last_prefetcher_that_could_reach_it():
    gc.collect()
    bm.Prefetcher(iter([]))
    with costs(live_bytes=0):
        first(bm.Prefetcher(map(batch, range(9))))
        stream = map(batch, range(9))
        first(bm.Prefetcher(stream))
        del stream
        list(bm.Prefetcher(generator() for _ in ()))


def test_a_built_in_stream_that_points_at_the_owner_of_its_prefetcher_is_collected():
    class Trial:
        def __init__(self):
            self.batches = bm.Prefetcher(map(self.prepare, range(9)))

        def prepare(self, number):
            return batch(number)

    first((trial := Trial()).batches)
    alive = weakref.ref(trial)
    del trial
    gc.collect()
    assert alive() is None


def test_a_built_in_stream_goes_on_in_whichever_prefetcher_reads_it():
    stream = map(batch, range(20))
    one, other = bm.Prefetcher(stream), bm.Prefetcher(stream)
    assert first(one) + first(other) + first(one) == list(range(9))
