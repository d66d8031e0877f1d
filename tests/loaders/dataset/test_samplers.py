import collections
import copy
import itertools
import json
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader.sampler import RandomSampler as StatefulRandomSampler
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import batchmove as bm
from tests.helpers import ROOT, graph
from tests.loaders.dataset.test_loader import Logged, flat, rows, skewed
from tests.loaders.resumable import check_resume

SIZE = 150
DATA, LENGTHS = range(SIZE), np.minimum(skewed(SIZE), 200)


class Shuffler:
    """A user's sampler, of no class of torch's, which shuffles with any kind of generator."""

    def __init__(self, generator=None):
        self.generator = generator

    def __len__(self):
        return SIZE

    def __iter__(self):
        order = list(DATA)
        (self.generator or random).shuffle(order)
        return iter(order)


class ByEpoch:
    def __init__(self):
        self.epoch, self.draws = 0, []

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return SIZE

    def __iter__(self):
        self.draws.append(self.epoch)
        return iter(np.random.default_rng(self.epoch).integers(SIZE, size=SIZE))


class CountsPasses:
    passes = 0

    def __len__(self):
        return SIZE

    def __iter__(self):
        self.passes += 1
        return iter(np.random.default_rng(self.passes).permutation(SIZE))


class UnevenBatches:
    """It has no length, and each draw has another number of batches."""

    def __iter__(self):
        cuts = np.flatnonzero(np.random.rand(SIZE) < 0.2)
        return iter(np.split(np.random.permutation(SIZE), cuts))


class OneAfterAnother:
    def __init__(self, *samplers):
        self.samplers = samplers

    def __iter__(self):
        return itertools.chain(*self.samplers)


def weighted(count=SIZE, **options):
    return WeightedRandomSampler(1.0 + np.arange(SIZE) % 7, count, **options)


SAMPLERS = {
    "weighted": weighted,
    "weighted, with a generator": lambda: weighted(generator=torch.Generator().manual_seed(3)),
    "few rows": lambda: weighted(20, replacement=False),
    "random": lambda: RandomSampler(DATA, replacement=True, num_samples=200),
    "subset": lambda: SubsetRandomSampler(torch.arange(0, SIZE, 2)),
    "list": lambda: [5, 5, 9, 100, 7],
    "torchdata's": lambda: StatefulRandomSampler(DATA),
    "Python's generator": Shuffler,
    "NumPy's generator": lambda: Shuffler(np.random.default_rng()),
    "a Random": lambda: Shuffler(random.Random()),
    "by epoch": ByEpoch,
    "several": lambda: OneAfterAnother(Shuffler(random.Random()), ByEpoch()),
}
BATCHING = {
    "size": {"batch_size": 8},
    "buckets": {"batch_size": 8, "lengths": LENGTHS},
    "budget": {"max_tokens": 400, "lengths": LENGTHS},
}


def on_ranks(world_size, make, **options):
    return [
        bm.DatasetLoader(DATA, seed=1, rank=rank, world_size=world_size, **make(), **options)
        for rank in range(world_size)
    ]


def counted(*batches):
    return collections.Counter(flat(itertools.chain(*batches)))


@settings(max_examples=40)
@given(st.sampled_from(list(SAMPLERS)), st.sampled_from(list(BATCHING)), st.sampled_from([1, 2, 3, 7]), st.data())
def test_law_a_draw_is_loaded_once_in_equal_steps_also_through_a_resume_on_other_ranks(kind, batching, ranks, data):
    def make():
        return {"sampler": SAMPLERS[kind](), **BATCHING[batching]}

    draw = counted(rows(bm.DatasetLoader(DATA, 1, sampler=SAMPLERS[kind](), seed=1)))
    loaders = on_ranks(ranks, make)
    (steps,) = {len(loader) for loader in loaders}
    assert {len(loader.rows()) for loader in loaders} == {steps}
    stop = data.draw(st.integers(0, steps - 1))
    before = [batch.tolist() for loader in loaders for batch in itertools.islice(loader, stop)]
    resumed = on_ranks(data.draw(st.sampled_from([1, 2, 5])), make)
    for loader in resumed:
        loader.load_state_dict(loaders[-1].state_dict())
    after = list(map(rows, resumed))
    assert len(set(map(len, after))) == 1
    loaded = counted(before, *after)
    has_fillers = all(len(batch) == 1 for batch in flat(after))
    assert loaded == draw or (has_fillers and loaded >= draw and loaded.keys() == draw.keys())
    assert batching != "budget" or all(len(batch) * LENGTHS[batch].max() <= 400 for batch in before + flat(after))


@pytest.mark.parametrize("batching", BATCHING)
def test_64_ranks_share_one_draw(batching):
    loaders = on_ranks(64, lambda: {"sampler": weighted(1000)}, **BATCHING[batching])
    shares = [loader.rows() for loader in loaders]
    assert counted(*shares) == counted(bm.DatasetLoader(DATA, 1, sampler=weighted(1000), seed=1).rows())
    assert {len(share) for share in shares} == {len(loaders[0])}


@pytest.mark.parametrize("kind", SAMPLERS)
def test_the_draw_follows_the_seed_and_the_epoch_and_no_generator_is_used_up(kind):
    def epochs(seed):
        loader = bm.DatasetLoader(DATA, 8, sampler=SAMPLERS[kind](), seed=seed)
        before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        drawn = [loader.set_epoch(epoch) or loader.rows() for epoch in (0, 1)]
        assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
        return drawn

    first = epochs(1)
    assert first == epochs(1) and (first[0] != first[1]) == (kind != "list")
    assert (first != epochs(2)) == (kind not in ("list", "by epoch"))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("sampler", [SequentialSampler(DATA), [3, 3, 9] * 7, np.arange(20)[::-1], torch.arange(20), []])
def test_on_one_rank_a_fixed_order_gives_a_dataloaders_batches(sampler, drop_last):
    ours = bm.DatasetLoader(DATA, 8, None, sampler, drop_last=drop_last)
    theirs = DataLoader(DATA, 8, None, sampler, drop_last=drop_last)
    assert len(ours) == len(theirs) and rows(ours) == rows(theirs)


def test_weights_are_followed_and_a_rank_loads_only_its_share():
    dataset = Logged(2)
    sampler = WeightedRandomSampler([1, 9], 4000)
    loaded = flat(rows(bm.DatasetLoader(dataset, 50, sampler=sampler, rank=1, world_size=4)))
    assert dataset.loaded == loaded and len(loaded) == 1000 and 0.86 < np.mean(loaded) < 0.94


def test_each_epoch_is_drawn_once_and_as_late_as_it_can_be():
    loader = bm.DatasetLoader(DATA, 8, sampler=(sampler := ByEpoch()))
    assert len(loader) == 19 and sampler.draws == []
    for _ in range(3):
        assert rows(loader) == loader.rows() and loader.state_dict()
    assert sampler.draws == [0, 1, 2]


def test_a_changed_sampler_shows_in_the_next_pass_even_of_the_same_epoch():
    loader = bm.DatasetLoader(DATA, 8, sampler=(chosen := [1, 2]))
    assert rows(loader) == [[1, 2]]
    chosen.append(3)
    loader.set_epoch(0)
    assert loader.rows() == rows(loader) == [[1, 2, 3]]
    loader = bm.DatasetLoader(DATA, 8, sampler=weighted())
    loader.sampler.weights = torch.eye(SIZE, dtype=torch.float64)[4]
    assert set(flat(rows(loader))) == {4}


def test_the_length_follows_a_sampler_that_is_changed_between_epochs():
    loader = bm.DatasetLoader(DATA, batch_sampler=(batches := BatchSampler(range(8), 4, False)))
    for _ in loader:
        batches.batch_size = 2
        assert len(loader) == 2
    assert len(loader) == 4 and len(loader.rows()) == 2 and len(rows(loader)) == 4


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("kind", ["weighted", "by epoch"])
def test_under_a_budget_every_draw_takes_the_steps_that_were_promised(kind, world_size):
    loader = on_ranks(world_size, lambda: {"sampler": SAMPLERS[kind]()}, **BATCHING["budget"])[0]
    promised = len(loader)
    for epoch in range(60):
        loader.set_epoch(epoch)
        assert len(loader) == len(loader.rows()) == promised


def test_the_promise_costs_few_steps_and_none_for_a_permutation():
    lengths = np.minimum(skewed(20_000), 400)
    options = {"dataset": range(20_000), "max_tokens": 4000, "lengths": lengths}
    steps = len(bm.DatasetLoader(**options, shuffle=True))
    assert len(bm.DatasetLoader(**options, sampler=RandomSampler(lengths))) == steps
    assert len(bm.DatasetLoader(**options, sampler=RandomSampler(lengths, replacement=True))) < 1.07 * steps


def test_a_draw_past_the_promise_takes_more_steps_and_keeps_the_budget():
    loader = bm.DatasetLoader(DATA, sampler=(sampler := weighted()), **BATCHING["budget"])
    promised, sampler.weights = len(loader), torch.tensor(LENGTHS, dtype=torch.float64) ** 4
    batches = rows(loader)
    assert len(flat(batches)) == SIZE and len(loader) == len(batches) > promised
    assert all(len(batch) * LENGTHS[batch].max() <= 400 for batch in batches)


@pytest.mark.parametrize("world_size", [1, 4, 64])
def test_a_batch_samplers_batches_are_split_only_to_even_the_steps(world_size):
    whole = rows(bm.DatasetLoader(DATA, batch_sampler=UnevenBatches(), seed=1))
    loaders = on_ranks(world_size, lambda: {"batch_sampler": UnevenBatches()})
    lengths, shares = set(map(len, loaders)), list(map(rows, loaders))
    assert lengths == set(map(len, shares)) == {-(-len(whole) // world_size)}
    assert counted(*shares) == collections.Counter(DATA)
    assert sum(batch not in flat(shares) for batch in whole) <= -len(whole) % world_size


def test_pygs_samplers():
    from torch_geometric.loader import DynamicBatchSampler, ImbalancedSampler

    graphs = [graph(2 + n % 5).update({"y": torch.tensor([n < 5]).long()}) for n in range(50)]
    labels = torch.cat(
        [batch.y for batch in bm.DatasetLoader(graphs, 8, sampler=ImbalancedSampler(graphs, num_samples=400))]
    )
    assert 0.35 < labels.float().mean() < 0.65
    loader = bm.DatasetLoader(graphs, batch_sampler=DynamicBatchSampler(graphs, max_num=20, shuffle=True))
    assert all(batch.num_nodes <= 20 for batch in loader) and counted(loader.rows()) == collections.Counter(range(50))


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("kind", [DistributedSampler, StatefulDistributedSampler])
def test_a_distributed_sampler_is_not_sharded_twice(kind, is_batched):
    def share(rank):
        sampler = kind(DATA, num_replicas=4, rank=rank, seed=5)
        options = (
            {"batch_sampler": BatchSampler(sampler, 8, False)} if is_batched else {"batch_size": 8, "sampler": sampler}
        )
        loader = bm.DatasetLoader(DATA, **options)
        sampler.set_epoch(3)
        batches = rows(loader)
        assert (sampler.rank, sampler.num_replicas, len(sampler), sampler.epoch) == (rank, 4, 38, 3)
        assert loader.state_dict()["position"]["epoch"] == 3 and len(batches) == len(loader) == 5
        return batches

    assert counted(*map(share, range(4))) == collections.Counter(DATA)


@pytest.mark.parametrize("asks_length", [False, True])
@pytest.mark.parametrize("stop", range(1, 7))
@pytest.mark.parametrize("options", [{"batch_size": 2}, {"max_tokens": 2.0, "lengths": [1.0] * 8}])
def test_a_loop_that_sets_the_epoch_on_its_own_sampler_resumes_from_any_step(options, stop, asks_length):
    def steps(first_epoch=0, state=None):
        sampler = DistributedSampler(range(8), num_replicas=2, rank=0)
        loader = bm.DatasetLoader(range(8), sampler=sampler, seed=0, **options)
        if state is not None:
            loader.load_state_dict(state)
        assert not asks_length or len(loader) == 2
        for epoch in range(first_epoch, 3):
            sampler.set_epoch(epoch)
            for batch in loader:
                yield (epoch, batch.tolist()), loader.state_dict()

    whole, states = zip(*steps(), strict=True)
    saved_epoch, _ = whole[stop - 1]
    assert tuple(step for step, _ in steps(saved_epoch, states[stop - 1])) == whole[stop:]


@pytest.mark.parametrize("look", [lambda loader: next(iter(loader)), list], ids=["one batch", "a whole pass"])
@pytest.mark.parametrize("stop", [1, 3, 5])
def test_such_a_loop_resumes_after_a_look_at_the_loader(look, stop):
    def steps(first_epoch=0, state=None):
        sampler = DistributedSampler(range(8), num_replicas=2, rank=0)
        look(loader := bm.DatasetLoader(range(8), 2, sampler=sampler, seed=0))
        if state is not None:
            loader.load_state_dict(state)
        for epoch in range(first_epoch, 3):
            sampler.set_epoch(epoch)
            for batch in loader:
                yield (epoch, batch.tolist()), loader.state_dict()

    whole, states = zip(*steps(), strict=True)
    assert look is list or [state["position"]["epoch"] for state in states] == [0, 0, 1, 1, 2, 2]
    assert tuple(step for step, _ in steps(whole[stop - 1][0], states[stop - 1])) == whole[stop:]


class ForOneRank(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank, SIZE, self.num_replicas))


class Endless:
    def __iter__(self):
        return itertools.cycle(DATA)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sampler": ForOneRank(DATA, 2, 0)}, "num_replicas=1"),
        ({"sampler": DistributedSampler(DATA, 2, 0), "rank": 1, "world_size": 2}, "is for rank 0 of 2"),
        ({"sampler": [0], "shuffle": True}, "shuffle and sampler"),
        ({"batch_sampler": [[0]]}, "no batch_size"),
        ({"sampler": iter([0])}, "only once"),
        ({"sampler": 3}, "iterable of rows"),
        ({"sampler": [SIZE]}, "gave row 150"),
        ({"sampler": [-1]}, "gave row -1"),
        ({"sampler": ["a"]}, "gave a str"),
        ({"sampler": [0.5]}, "gave a float"),
        ({"sampler": [[0, 1]]}, "pass it as batch_sampler"),
        ({"batch_sampler": [0, 1], "batch_size": None}, "Pass it as sampler"),
        ({"sampler": Endless()}, "Give it an end"),
        ({"batch_sampler": BatchSampler(Endless(), 512, False), "batch_size": None}, "Give it an end"),
    ],
)
def test_what_cannot_be_planned_is_refused_with_the_cure(options, cause):
    with pytest.raises(bm.BatchMoveError, match=cause):
        next(iter(bm.DatasetLoader(DATA, **{"batch_size": 8} | options)))


STORED = {
    "sampler": lambda: {"sampler": Shuffler(np.random.default_rng()), "batch_size": 32},
    "sampler with a budget": lambda: {"sampler": ByEpoch(), "max_tokens": 2000, "lengths": LENGTHS},
    "batch sampler": lambda: {"batch_sampler": UnevenBatches()},
}


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_it_resumes_after_any_batch(tmp_path, sets_epoch):
    check_resume(lambda: bm.DatasetLoader(DATA, 8, sampler=weighted(23), seed=0), tmp_path, sets_epoch)


@pytest.mark.parametrize("kind", STORED)
def test_stored_states_resume(kind):
    """Each was saved by rank 0 of 2, with seed 5, after one batch of the second epoch."""
    saved = json.loads((ROOT / "tests/fixtures/sampler-states-v2.json").read_text())[kind]
    loader = bm.DatasetLoader(DATA, rank=0, world_size=2, **STORED[kind]())
    loader.load_state_dict(saved["state"])
    assert [rows(loader), rows(loader)] == saved["epochs"]


@pytest.mark.parametrize("damage", [{"digest": None}, {"promise": [150, 10**12]}, {"promise": "many"}])
def test_a_damaged_draw_is_refused(damage):
    loader = bm.DatasetLoader(DATA, sampler=weighted(), **BATCHING["budget"])
    next(iter(loader))
    state = loader.state_dict()
    with pytest.raises(bm.BatchMoveError, match="damaged"):
        loader.load_state_dict(state | {"draw": state["draw"] | damage})


def test_a_resume_into_another_draw_is_refused_and_changes_nothing():
    loader = bm.DatasetLoader(DATA, 8, sampler=CountsPasses())
    rows(loader)
    between_epochs = loader.state_dict()
    next(iter(loader))
    resumed = bm.DatasetLoader(DATA, 8, sampler=CountsPasses())
    with pytest.raises(bm.BatchMoveError, match="another draw"):
        resumed.load_state_dict(loader.state_dict())
    assert len(rows(resumed)) == 19 and resumed.state_dict()["position"]["epoch"] == 0
    with pytest.raises(bm.BatchMoveError, match="by a sampler"):
        bm.DatasetLoader(DATA, 8, shuffle=True).load_state_dict(loader.state_dict())
    resumed.load_state_dict(between_epochs)


def test_a_copy_that_would_resume_into_another_draw_is_refused():
    loader, resumed = (bm.DatasetLoader(DATA, 8, sampler=CountsPasses()) for _ in range(2))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(bm.BatchMoveError, match="another draw"):
        rows(pickle.loads(pickle.dumps(resumed)))
    assert rows(resumed) == loader.rows()[1:]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_goes_on_in_the_same_draw(duplicate):
    loader = bm.DatasetLoader(DATA, sampler=weighted(), **BATCHING["budget"])
    next(iter(loader))
    twin = duplicate(loader)
    twin.load_state_dict(twin.state_dict())
    assert rows(twin) == loader.rows()[1:]


def test_an_epoch_that_a_trainer_ends_at_an_earlier_length_is_an_error():
    loader = bm.DatasetLoader(DATA, batch_sampler=UnevenBatches(), seed=0)
    length = len(loader)
    with pytest.raises(bm.BatchMoveError, match="BatchMoveMixin"):
        for epoch in range(20):
            loader.sampler.set_epoch(epoch)
            list(itertools.islice(loader, length))


def test_the_samplers_of_a_loader_read_as_a_dataloaders():
    loader = bm.DatasetLoader(DATA, 8, sampler=(given := weighted()), rank=0, world_size=2)
    loader.batch_sampler.sampler.set_epoch(2)
    assert list(loader.batch_sampler) == rows(loader) and len(loader.batch_sampler) == len(loader)
    assert list(loader.sampler) == flat(loader.rows()) and len(loader.sampler) == len(flat(loader.rows()))
    assert loader.sampler.weights is given.weights and loader.batch_sampler.batch_size == 8
    assert loader.state_dict()["position"]["epoch"] == 2
    with pytest.raises(bm.BatchMoveError, match="Make a new one"):
        loader.sampler = [0]


class OnAndOn:
    """Each epoch has the next ten rows of one long iterator."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return 10

    def __iter__(self):
        return itertools.islice(self.rows, 10)


@pytest.mark.parametrize("iterate", [iter, itertools.cycle, lambda rows: (row for row in rows)])
def test_trial_draws_take_no_rows_from_a_samplers_iterator(iterate):
    loader = bm.DatasetLoader(range(100), sampler=OnAndOn(iterate(range(100))), max_tokens=10, lengths=[1, 2] * 50)
    epochs = [sorted(torch.cat(list(loader)).tolist()) for _ in range(10)]
    assert epochs == torch.arange(100).view(10, 10).tolist()


def test_the_sampler_may_be_changed_after_its_length_was_asked_for():
    sampler = WeightedRandomSampler([1, 0, 0], 5)
    loader = bm.DatasetLoader(range(3), 3, sampler=sampler, rank=0, world_size=2)
    assert len(loader.sampler) == 3
    sampler.weights = torch.tensor([0, 0, 1.0])
    assert [batch.tolist() for batch in loader] == [[2, 2, 2]]
