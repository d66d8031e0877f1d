import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, Subset, TensorDataset, random_split

import batchmove as bm
from tests.helpers import ROOT, bucket, text_dataset
from tests.loaders.resumable import LOADERS, Seekable, check_resume, identify


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("ranks", [{}, {"rank": 1, "world_size": 2}], ids=["alone", "rank 1 of 2"])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_resume_is_exact(kind, ranks, sets_epoch, tmp_path):
    check_resume(lambda: LOADERS[kind](**ranks), tmp_path, sets_epoch)


@pytest.mark.parametrize("kind", LOADERS)
def test_resume_after_a_whole_epoch_and_before_any(kind):
    stopped, resumed = LOADERS[kind](), LOADERS[kind]()
    for _ in range(3):
        resumed.load_state_dict(stopped.state_dict())
        assert resumed.state_dict() == stopped.state_dict()
        assert list(map(identify, resumed)) == list(map(identify, stopped))


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("sizes", [(2, 1), (1, 3), (2, 3, 1)])
@pytest.mark.filterwarnings("ignore:.*are dropped")
def test_on_another_world_size_nothing_is_lost_or_repeated(kind, sizes):
    options = {"uneven": "allow"} if isinstance(LOADERS[kind](), bm.IterableLoader) else {}
    state, seen = None, []
    for stretch, size in enumerate(sizes, 1):
        ranks = [LOADERS[kind](rank=rank, world_size=size, **options) for rank in range(size)]
        for loader in ranks:
            if state:
                loader.load_state_dict(state)
            batches = iter(loader)
            seen += [
                row for batch in (batches if stretch == len(sizes) else [next(batches)]) for row in identify(batch)
            ]
        state = ranks[0].state_dict()
    assert sorted(seen) == sorted(row for batch in LOADERS[kind]() for row in identify(batch))


def started_state():
    loader = LOADERS["bucket"]()
    next(iter(loader))
    return loader.state_dict()


def changed_text():
    dataset = text_dataset()
    dataset.examples[3].text.reverse()
    dataset.examples[3].text.append("w1")
    return bm.TorchtextLoader(bucket(dataset))


@pytest.mark.parametrize(
    ("make", "change", "cause"),
    [
        (changed_text, {}, "the data of 'text'"),
        (lambda: bm.TorchtextLoader(bucket(text_dataset(24))), {}, r"number of examples \(23 there, 24 here\)"),
        (lambda: bm.TorchtextLoader(bucket(text_dataset(eos_token="."))), {}, "the vocabulary of 'text'"),
        (lambda: bm.TorchtextLoader(bucket(text_dataset(), 5)), {}, "batch_size"),
        (LOADERS["stream"], {}, "from a 'TorchtextLoader'"),
        (LOADERS["bucket"], {"version": 3}, "Upgrade"),
        (LOADERS["bucket"], {"position": {"epoch": 1}}, "damaged"),
        (LOADERS["bucket"], {"format": None}, "not saved by batchmove"),
    ],
)
def test_a_state_from_elsewhere_is_refused_by_name(make, change, cause):
    loader = make()
    before = loader.state_dict()
    with pytest.raises(bm.BatchMoveError, match=cause):
        loader.load_state_dict(started_state() | change)
    assert loader.state_dict() == before


def test_the_saved_seed_is_the_one_that_goes_on():
    loader = bm.TorchtextLoader(bucket(text_dataset()), seed=9)
    loader.load_state_dict(started_state())
    assert list(map(identify, loader)) == list(map(identify, LOADERS["bucket"]()))[1:]


@pytest.mark.parametrize("kind", LOADERS)
def test_version_1_states_still_resume(kind):
    name = "dataset-loader-states-v1.json" if kind.startswith("dataset") else "loader-states-v1.json"
    saved = json.loads((ROOT / "tests/fixtures" / name).read_text())[kind]
    loader = LOADERS[kind]()
    loader.load_state_dict(saved["state"])
    assert list(map(identify, loader)) == saved["rest"]


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize(
    "change",
    [
        {"earlier": [[0, 1]]},
        {"earlier": [[2, -1]]},
        {"earlier": [[2]]},
        {"lag": float("inf")},
        {"label": "1"},
        {"step": -1},
        {"epoch": 0.5},
        {"world_size": 0},
        {"finished": "no"},
    ],
    ids=str,
)
def test_an_impossible_position_is_refused_when_it_is_loaded(kind, change):
    state = LOADERS[kind]().state_dict()
    state["position"] |= change
    with pytest.raises(bm.BatchMoveError, match="damaged"):
        LOADERS[kind]().load_state_dict(state)


@pytest.mark.parametrize("kind", [kind for kind in LOADERS if kind != "stream"])
@pytest.mark.parametrize("change", [{"step": 99}, {"earlier": [[2, 99]]}], ids=str)
def test_a_position_past_the_end_of_the_epoch_is_refused(kind, change):
    state = LOADERS[kind]().state_dict()
    state["position"] |= change
    with pytest.raises(bm.BatchMoveError, match="damaged"):
        LOADERS[kind]().load_state_dict(state)


@pytest.mark.parametrize("kind", LOADERS)
def test_a_state_from_an_absurd_number_of_ranks_is_refused(kind):
    state = LOADERS[kind]().state_dict()
    state["position"] |= {"step": 1, "world_size": 2**31 + 1}
    with pytest.raises(bm.BatchMoveError, match="damaged"):
        LOADERS[kind]().load_state_dict(state)


def hugging_face_split(seed):
    import datasets

    table = datasets.Dataset.from_dict({"text": [f"row {row}" for row in range(50)]})
    return table.train_test_split(10, seed=seed)["train"].map(dict)


SPLITS = {
    "random_split": lambda seed: random_split(Opaque(), [40, 10], torch.Generator().manual_seed(seed))[0],
    "one of two": lambda seed: ConcatDataset([range(3), Subset(Opaque(), np.random.default_rng(seed).permutation(50))]),
    "a list": lambda seed: [{"file": f"{row}.jpg"} for row in random.Random(seed).sample(range(50), 40)],
    "tensors": lambda seed: TensorDataset(torch.randn(40), torch.randperm(40, generator=torch.manual_seed(seed))),
    "inside a wrapper": lambda seed: Holding(SPLITS["random_split"](seed)),
    "files as they were listed": lambda seed: Holding([Path(row["file"]) for row in SPLITS["a list"](seed)]),
    "hugging face": hugging_face_split,
}


class Holding:
    def __init__(self, rows):
        self.rows, self.cache = rows, [None] * len(rows)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        self.cache[row] = str(self.rows[row])
        return self.cache[row]


class Opaque:
    def __len__(self):
        return 50

    def __getitem__(self, row):
        return row


@pytest.mark.parametrize("make", SPLITS.values(), ids=SPLITS)
@pytest.mark.parametrize("steps", [3, 99])
def test_a_state_from_another_random_split_is_refused(make, steps):
    list(itertools.islice(stopped := bm.DatasetLoader(make(0), 4), steps))
    bm.DatasetLoader(make(0), 4).load_state_dict(stopped.state_dict())
    with pytest.raises(bm.BatchMoveError, match="random split"):
        bm.DatasetLoader(make(1), 4).load_state_dict(stopped.state_dict())


def test_the_same_files_in_another_folder_are_the_same_data():
    stopped, resumed = (bm.DatasetLoader([f"/{job}/{row}.jpg" for row in range(4)], 2) for job in ("one", "two"))
    next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    assert list(resumed) == [["/two/2.jpg", "/two/3.jpg"]]


def test_a_dataset_may_grow_between_epochs_but_a_resume_within_one_needs_it_as_it_was():
    batches = iter(stopped := bm.DatasetLoader(rows := list(range(6)), 2, shuffle=True))
    next(batches)
    rows += [6, 7]
    assert len(stopped) == 4
    with pytest.raises(bm.BatchMoveError, match=r"6 there, 8 here"):
        bm.DatasetLoader(rows, 2, shuffle=True).load_state_dict(stopped.state_dict())
    (resumed := bm.DatasetLoader(rows[:6], 2, shuffle=True)).load_state_dict(stopped.state_dict())
    assert list(map(identify, resumed)) == list(map(identify, batches))
    (grown := bm.DatasetLoader(rows, 2, shuffle=True)).load_state_dict(resumed.state_dict())
    assert list(map(identify, grown)) == list(map(identify, stopped))


@pytest.mark.parametrize("sizes", [(2, 1), (1, 3), (2, 3, 1), (3, 2, 2)], ids=str)
def test_a_distributed_samplers_epoch_goes_on_with_another_world_size(sizes):
    state, seen = None, []
    for stretch, size in enumerate(sizes, 1):
        for rank in range(size):
            source = DataLoader(range(29), 2, sampler=DistributedSampler(range(29), size, rank))
            loader = bm.IterableLoader(source, rank=rank, world_size=size)
            if state:
                loader.load_state_dict(state)
            seen += map(identify, loader if stretch == len(sizes) else itertools.islice(loader, 2))
        state = loader.state_dict()
    assert sorted(itertools.chain(*seen)) == list(range(29))


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2), (2, 3)])
def test_any_other_source_that_shards_itself_is_refused_there_until_the_epoch_is_left(before, after):
    def make(size):
        return bm.IterableLoader(lambda: iter(range(0, 12, size)), shard=False, rank=0, world_size=size)

    next(iter(stopped := make(before)))
    (resumed := make(after)).load_state_dict(stopped.state_dict())
    with pytest.raises(bm.BatchMoveError, match="call set_epoch with the next epoch"):
        list(resumed)
    resumed.set_epoch(1)
    assert list(resumed) == list(range(0, 12, after))


def test_a_state_from_a_numpy_with_other_random_numbers_is_refused_in_mid_epoch():
    next(iter(stopped := LOADERS["dataset"]()))
    with pytest.raises(bm.BatchMoveError, match="NumPy draws other random numbers"):
        LOADERS["dataset"]().load_state_dict(stopped.state_dict() | {"generator": [0] * 8})


VERSION_2 = LOADERS | {"with a state of its own": lambda **ranks: bm.IterableLoader(Seekable(), shard=True, **ranks)}


@pytest.mark.parametrize("kind", VERSION_2)
def test_version_2_states_resume(kind):
    """Each was saved by rank 0 of 2, with seed 5, after one batch of the second epoch."""
    saved = json.loads((ROOT / "tests/fixtures/loader-states-v2.json").read_text())[kind]
    loader = VERSION_2[kind](rank=0, world_size=2)
    loader.load_state_dict(saved["state"])
    assert [list(map(identify, loader)) for _ in range(2)] == saved["epochs"]
