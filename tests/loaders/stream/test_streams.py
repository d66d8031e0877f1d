"""One contract for sources: real stream libraries, and streams that count epochs or keep a state themselves."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import batchmove as bm
from batchmove._loaders.base import tracker_of

ROWS = 14
pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


def batched(rows):
    return (torch.tensor(batch) for batch in iter(lambda: list(itertools.islice(rows, 2)), []))


class CountsAtTheStart:
    epoch = -1

    def __iter__(self):
        self.epoch += 1
        return batched(iter(random.Random(self.epoch).sample(range(ROWS), ROWS)))


class CountsAtTheEnd:
    """It goes on where it was left, as mosaic's loader does."""

    epoch = given = 0

    def __iter__(self):
        for batch in list(batched(iter(random.Random(self.epoch).sample(range(ROWS), ROWS))))[self.given :]:
            self.given += 1
            yield batch
        self.epoch, self.given = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "given": self.given}

    def load_state_dict(self, state):
        vars(self).update(state)


class Sized(CountsAtTheEnd):
    def __len__(self):
        return ROWS // 2


class ShufflesInPlace:
    def __init__(self):
        self.rows = list(range(ROWS))

    def __iter__(self):
        random.shuffle(self.rows)
        return batched(iter(self.rows))


class ToldTheEpoch(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(ROWS), ROWS))


def shuffle_buffer():
    """It draws from the global generators all through the epoch."""

    def rows():
        held = []
        for row in range(ROWS):
            held.append(row)
            if len(held) == 4:
                yield held.pop((random.randrange(4) + np.random.randint(4) + int(torch.randint(4, ()))) % 4)
        yield from held

    return batched(rows())


def hugging_face(shuffled):
    import datasets

    stream = datasets.Dataset.from_dict({"row": range(ROWS)}).to_iterable_dataset(2)
    return (stream.shuffle(seed=0, buffer_size=5) if shuffled else stream).map(dict)


def web(folder):
    import webdataset

    shards = webdataset.WebDataset(str(folder / "{0..1}.tar"), shardshuffle=False).decode()
    return (
        shards.compose(webdataset.detshuffle(5, 5, seed=1)).map(lambda sample: sample["cls"]).batched(2, torch.tensor)
    )


def lit(folder, **options):
    import litdata

    return litdata.StreamingDataLoader(
        litdata.StreamingDataset(str(folder / "lit"), shuffle=True), batch_size=2, **options
    )


SOURCES = {
    "counts at the start": lambda folder: CountsAtTheStart(),
    "counts at the end": lambda folder: CountsAtTheEnd(),
    "and has a length": lambda folder: Sized(),
    "shuffles in place": lambda folder: ShufflesInPlace(),
    "shuffle buffer": lambda folder: shuffle_buffer,
    "persistent workers": lambda folder: DataLoader(ToldTheEpoch(), 2, num_workers=1, persistent_workers=True),
    "hugging face": lambda folder: hugging_face(False).batch(2),
    "hugging face, shuffled": lambda folder: hugging_face(True).batch(2),
    "hugging face in a StatefulDataLoader": lambda folder: StatefulDataLoader(hugging_face(True), 2),
    "webdataset": web,
    "litdata": lit,
}
STATELESS_COUNTERS = ("counts at the start", "shuffles in place", "webdataset")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import litdata.streaming
    import webdataset

    folder = tmp_path_factory.mktemp("streams")
    for shard in (0, 1):
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for row in range(shard, ROWS, 2):
                writer.write({"__key__": str(row), "cls": row})
    cache = litdata.streaming.Cache(str(folder / "lit"), chunk_size=4)
    for row in range(ROWS):
        cache[row] = row
    cache.done()
    cache.merge()
    return folder


def rows_of(batch):
    return np.asarray(batch["row"] if isinstance(batch, dict) else batch).tolist()


def epochs(loader, count):
    return [list(map(rows_of, loader)) for _ in range(count)]


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("ranks", [{}, {"shard": True, "rank": 1, "world_size": 2}], ids=["alone", "rank 1 of 2"])
def test_a_resume_from_any_place_gives_what_an_unbroken_run_does(kind, ranks, folder, tmp_path):
    def make():
        return bm.IterableLoader(SOURCES[kind](folder), seed=1, **ranks)

    whole, stopped, states = [], make(), []
    for _ in range(4):
        for batch in stopped:
            whole.append(rows_of(batch))
            states.append((len(whole), stopped.state_dict()))
        states.append((len(whole), stopped.state_dict()))
    steps = len(whole) // 4
    assert ranks or sorted(itertools.chain(*whole[:steps])) == list(range(ROWS))
    assert kind == "hugging face" or whole[:steps] != whole[steps : 2 * steps]
    for done, state in states[: 3 * (steps + 1)]:
        if done % steps in (0, 1, steps - 1) or done > 2 * steps:
            torch.save(state, tmp_path / "state.pt")
            (resumed := make()).load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
            batches = itertools.chain.from_iterable(itertools.repeat(resumed))
            wanted = whole[done : done + steps + 2]
            assert list(map(rows_of, itertools.islice(batches, len(wanted)))) == wanted, done


@pytest.mark.parametrize("kind", SOURCES)
def test_dealt_out_with_fillers_every_epoch_is_whole(kind, folder):
    ranks = [bm.IterableLoader(SOURCES[kind](folder), shard=True, rank=rank, world_size=3) for rank in range(3)]
    for shares in zip(*(epochs(loader, 3) for loader in ranks), strict=True):
        assert sorted(itertools.chain(*shares[0], *shares[1][:2], *shares[2][:2])) == list(range(ROWS))


@pytest.mark.parametrize("kind", [kind for kind in SOURCES if kind not in STATELESS_COUNTERS])
def test_a_peek_in_mid_epoch_changes_nothing(kind, folder):
    loader, seen = bm.IterableLoader(SOURCES[kind](folder), seed=1), []
    for _ in range(3):
        seen.append([])
        for step, batch in enumerate(loader):
            seen[-1].append(rows_of(batch))
            if step in (2, 6):
                with tracker_of(loader).aside():
                    assert rows_of(next(iter(loader))) == seen[-1][0]
    assert seen == epochs(bm.IterableLoader(SOURCES[kind](folder), seed=1), 3)


def test_a_source_that_counts_at_its_end_is_read_to_there_though_a_trainer_stops_at_its_length():
    loader = bm.IterableLoader(Sized())
    cut = [[rows_of(batch) for batch in itertools.islice(loader, len(loader))] for _ in range(3)]
    assert cut == epochs(bm.IterableLoader(Sized()), 3)


def test_a_stream_that_keeps_a_loaded_state_can_go_back():
    loader = bm.IterableLoader(hugging_face(False).batch(2))
    at_start, whole = loader.state_dict(), epochs(loader, 1)
    loader.set_epoch(0)
    list(itertools.islice(loader, 3))
    loader.load_state_dict(loader.state_dict())
    assert epochs(loader, 1) == [whole[0][3:]]
    loader.set_epoch(0)
    assert epochs(loader, 1) == whole
    loader.load_state_dict(at_start)
    assert epochs(loader, 1) == whole


def resumed_rows(before, after, steps=5):
    list(itertools.islice(stopped := bm.IterableLoader(before), steps))
    (resumed := bm.IterableLoader(after)).load_state_dict(stopped.state_dict())
    return list(resumed)


def tables(order):
    import pandas as pd

    return lambda: (pd.DataFrame({"row": [row]}) for row in order)


def with_positions(order):
    return lambda: ({"x": torch.tensor([row, 0.5]), "positions": torch.arange(2)} for row in order)


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (lambda: iter(range(9)), lambda: iter(range(4)), "ends after 4 batches"),
        (lambda: iter(range(9)), lambda: iter(()), "ends after 0 batches"),
        (lambda: range(9), lambda: range(8), "had 9 batches"),
        (range(9), range(8), "length 9"),
        (range(9), [8, 7, 6, 5, 4, 3, 2, 1, 0], "other batches"),
        (range(9), [0, 1, 2, 3, 5, 4, 6, 7, 8], "other batches"),
        (range(9), [0, 1, 7, 3, 4, 5, 6, 2, 8], "other batches"),
        ([0.0, 1.0, 2.0, 3.0, 4.0, 5.0], [0.0, 1.0, 5.0, 3.0, 4.0, 2.0], "other batches"),
        (np.array([*"abcdef"])[:, None], np.array([*"fedcba"])[:, None], "other batches"),
        (tables(range(9)), tables([0, 8, 7, 6, 5, 4, 3, 2, 1]), "other batches"),
        (with_positions(range(1, 10)), with_positions(range(9, 0, -1)), "other batches"),
        (DataLoader(range(18), 2), DataLoader(range(17, -1, -1), 2), "other batches"),
    ],
)
def test_a_source_in_another_order_or_cut_short_is_refused(before, after, cause):
    with pytest.raises(bm.BatchMoveError, match=cause):
        resumed_rows(before, after)


class Augmented:
    """With randomness that no seed reaches."""

    def __init__(self, sample):
        self.sample = sample

    def __len__(self):
        return 18

    def __getitem__(self, row):
        return self.sample(row, np.random.default_rng())


@pytest.mark.parametrize(
    "sample",
    [
        lambda row, rng: (rng.random(3), row),
        lambda row, rng: (rng.integers(99, size=9), row),
        lambda row, rng: rng.random(3),
        lambda row, rng: rng.integers(99, size=9),
    ],
    ids=["pixels", "masked tokens", "no labels", "nothing but masked tokens"],
)
def test_augmentation_that_cannot_be_seeded_is_no_other_order(sample):
    assert len(resumed_rows(*(DataLoader(Augmented(sample), 2, shuffle=True) for _ in range(2)))) == 4


def test_the_programs_generators_are_left_as_they_were():
    loader = bm.IterableLoader(shuffle_buffer, seed=1)
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    list(loader)
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


def test_a_source_that_fails_on_its_own_state_is_read_and_skipped():
    class Fails(CountsAtTheEnd):
        def load_state_dict(self, state):
            self.given = None
            raise ValueError("it has loaded only half of it")

    assert len(resumed_rows(Fails(), Fails())) == 2


def test_the_state_of_each_worker_is_checked():
    """After two batches only the first worker has a shuffle buffer to lose, and the second gave the last batch."""

    def make():
        return bm.IterableLoader(StatefulDataLoader(hugging_face(True), 2, num_workers=2), seed=0)

    for steps in (2, 4):
        list(itertools.islice(batches := iter(stopped := make()), steps))
        (resumed := make()).load_state_dict(stopped.state_dict())
        assert list(map(rows_of, resumed)) == list(map(rows_of, batches))


def test_a_small_shuffle_buffer_does_not_pass_the_check_by_chance():
    import datasets

    table = datasets.Dataset.from_dict({"row": range(40)})
    stopped = bm.IterableLoader(table.to_iterable_dataset().shuffle(0, buffer_size=3))
    rows, states = zip(*[(batch["row"], stopped.state_dict()) for batch in stopped], strict=True)
    for done, state in enumerate(states[:-1], 1):
        (resumed := bm.IterableLoader(table.to_iterable_dataset().shuffle(0, buffer_size=3))).load_state_dict(state)
        assert tuple(batch["row"] for batch in resumed) == rows[done:], done
