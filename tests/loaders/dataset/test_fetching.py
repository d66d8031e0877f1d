import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, default_collate, get_worker_info

import batchmove as bm
from batchmove._loaders.base import is_filler
from tests.helpers import notes
from tests.loaders.dataset.test_loader import flat, rows

pytestmark = pytest.mark.timeout(120)
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True, "pack": False}]


class Files:
    def __init__(self, size, bad):
        self.size, self.bad, self.tries = size, set(bad), 0

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        self.tries += 1
        if row in self.bad:
            raise OSError("truncated")
        return row


class Together(Files):
    def __getitems__(self, rows):
        return [self[row] for row in rows]


class WholeBatches(Files):
    def __getitems__(self, rows):
        return torch.tensor([self[row] for row in rows])


def in_a_subset(size, bad):
    return Subset(Files(size, bad), range(size))


def skipping(dataset, *arguments, **options):
    collate_fn = torch.as_tensor if isinstance(dataset, WholeBatches) else None
    return bm.DatasetLoader(dataset, *arguments, on_error="skip", **{"collate_fn": collate_fn} | options)


@pytest.mark.parametrize("options", WORKERS[:2])
@pytest.mark.parametrize("kind", [Files, Together, in_a_subset])
def test_an_error_names_the_row_that_raised(kind, options):
    with pytest.raises(OSError, match="truncated") as error:
        rows(bm.DatasetLoader(kind(64, [37]), 8, **options))
    assert "raised by the dataset's row 37." in str(error.value) + notes(error.value)


class FailsOnce(Files):
    def __getitem__(self, row):
        try:
            return super().__getitem__(row)
        finally:
            self.bad.discard(row)


def test_a_passing_error_inside_a_subset_names_its_row():
    with pytest.raises(OSError, match="truncated") as error:
        rows(bm.DatasetLoader(Subset(FailsOnce(16, [5]), range(2, 10)), 8))
    assert "raised by the dataset's row 3." in notes(error.value)


@pytest.mark.parametrize("options", [*WORKERS, {"num_workers": 1, "collate_fn": bm.PackedCollate(torch.as_tensor)}])
@pytest.mark.parametrize("kind", [Files, Together, WholeBatches])
def test_bad_samples_are_left_out_and_a_batch_of_them_takes_a_filler(kind, options):
    loader = skipping(kind(12, [1, 4, 5, 6, 7]), 4, **options)
    with pytest.warns(bm.BatchMoveWarning) as caught:
        first, filler, last = rows(loader)
        rows(loader)
    assert [first, last] == [[0, 2, 3], [8, 9, 10, 11]] and len(filler) == 1 and filler[0] in first + last
    assert [str(warning.message) for warning in caught if warning.category is bm.BatchMoveWarning] == [
        f"skipped the dataset's row {row}, which raised OSError: truncated" for row in (1, 4, 5, 6, 7)
    ]
    assert rows(loader) == loader.rows() and [is_filler(loader, step) for step in range(3)] == [False, True, False]


@pytest.mark.filterwarnings("ignore::batchmove.BatchMoveWarning")
def test_ranks_stay_in_step_and_fillers_come_from_the_samplers_rows():
    options = {"sampler": range(0, 40, 2), "world_size": 4}
    shares = [rows(skipping(Files(40, range(16)), 1, rank=rank, **options)) for rank in range(4)]
    assert set(map(len, shares)) == {5} and set(flat(flat(shares))) == set(range(16, 40, 2))


def test_a_few_rows_of_a_vast_dataset_take_little_memory():
    assert rows(skipping(range(10**13), 2, sampler=[10**12, 7])) == [[10**12, 7]]


@pytest.mark.parametrize("batch_size", [1, 2, 4])
@pytest.mark.parametrize("kind", [Files, Together])
def test_infer_dims_passes_over_bad_samples(kind, batch_size):
    def time_major(samples):
        return {"steps": torch.tensor(samples).repeat(5, 1)}

    assert bm.infer_dims(skipping(kind(24, [0, 4, 5, 6, 7]), batch_size, collate_fn=time_major)) == {"steps": 1}


@pytest.mark.filterwarnings("ignore::batchmove.BatchMoveWarning")
def test_a_filler_from_before_a_resume_is_not_collected_as_the_bad_row():
    loader, resumed = (skipping(Files(5, [1]), 1) for _ in range(2))
    before = list(itertools.islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    after = list(resumed)
    with pytest.raises(bm.BatchMoveError, match="pass only the new outputs"):
        bm.collect(before + after, resumed)
    assert bm.collect(before, loader, return_rows=True)[1] == [0, 2]
    assert bm.collect(after, resumed, return_rows=True)[1] == [3, 4]


def test_a_damaged_stretch_is_skipped_with_a_few_warnings():
    with pytest.warns(bm.BatchMoveWarning) as caught:
        loaded = flat(rows(skipping(Files(2000, range(1000)), 50)))
    assert set(loaded) == set(range(1000, 2000))
    assert len(caught) == 10 and "last such warning" in str(caught[-1].message)


@pytest.mark.filterwarnings("ignore::batchmove.BatchMoveWarning")
@pytest.mark.parametrize("batch_size", [1, 64])
def test_a_dataset_that_is_nearly_all_bad_raises_soon(batch_size):
    dataset = Files(100_000, [row for row in range(100_000) if row % 100])
    with pytest.raises(bm.BatchMoveError, match=r"for a few bad samples.*OSError: truncated"):
        rows(skipping(dataset, batch_size))
    assert dataset.tries < 300


def test_only_the_datasets_errors_are_skipped():
    with pytest.raises(ZeroDivisionError):
        rows(skipping(Files(8, []), 4, collate_fn=lambda samples: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        rows(skipping(Files(8, []), 4, lengths=lambda sample: 1 / sample))


@pytest.mark.parametrize("lengths", [lambda row: 1 + row % 3, lambda row: 2])
def test_a_function_for_lengths_passes_over_bad_samples(lengths):
    with pytest.warns(bm.BatchMoveWarning, match="row 0"):
        assert sorted(flat(rows(skipping(Files(9, [0]), max_tokens=9, lengths=lengths)))) == list(range(1, 9))


class Augmented:
    def set_epoch(self, epoch):
        self.partners = np.random.permutation(12)

    def __len__(self):
        return 12

    def __getitem__(self, row):
        return torch.tensor([self.partners[row], random.random(), np.random.rand(), torch.rand(()), np.random.randn()])


def masking(samples):
    return default_collate(samples) + torch.rand(5)


def augmented(**options):
    return bm.DatasetLoader(Augmented(), 3, shuffle=True, seed=1, seed_batches=True, collate_fn=masking, **options)


@pytest.mark.parametrize("options", WORKERS)
def test_seeded_batches_do_not_depend_on_workers_or_resumes(options):
    unbroken = augmented()
    expected = rows(unbroken) + rows(unbroken)
    stopped, resumed = augmented(**options), augmented(**options)
    before = [batch.tolist() for batch in itertools.islice(stopped, 3)]
    resumed.load_state_dict(stopped.state_dict())
    assert before + rows(resumed) + rows(resumed) == expected


def test_lengths_that_are_measured_on_augmented_samples_are_the_same_after_a_resume():
    def make():
        return bm.DatasetLoader(range(50), 4, lengths=lambda row: random.randint(1, 9), seed_batches=True)

    (resumed := make()).load_state_dict((loader := make()).state_dict())
    assert resumed.rows() == loader.rows()


def test_no_two_seeded_batches_or_generators_draw_alike():
    loaders = [bm.DatasetLoader(Augmented(), 3, seed_batches=True, seed=0, rank=r, world_size=2) for r in (0, 1)]
    values = torch.cat([batch[:, 1:] for loader in loaders * 2 for batch in loader]).flatten()
    assert len(values.unique()) == len(values) == 96


def test_seeding_batches_leaves_the_programs_generators_alone():
    def draws(loader):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return [(random.random(), np.random.rand(), np.random.randn(), torch.rand(()).item()) for _ in loader]

    assert draws(augmented()) == draws(range(4))


class OpenedInWorker(Files):
    opened_by = None

    def __getitem__(self, row):
        return self.opened_by, get_worker_info().dataset is self


def open_files(worker_id):
    get_worker_info().dataset.opened_by = worker_id


def test_a_worker_sees_the_users_dataset():
    loader = bm.DatasetLoader(OpenedInWorker(2, []), 1, num_workers=2, worker_init_fn=open_files, collate_fn=list)
    with warnings.catch_warnings(action="error", category=bm.BatchMoveWarning):
        assert list(loader) == [[(0, True)], [(1, True)]]
    assert (loader.worker_init_fn, loader.collate_fn) == (open_files, list)


class OneFieldBatches:
    """It has no `__getitem__`, and its list is no list of samples."""

    def __len__(self):
        return 8

    def __getitems__(self, rows):
        if 6 in rows:
            raise OSError("truncated")
        return [torch.tensor(rows)]


def test_what_getitems_gives_is_not_taken_apart():
    with pytest.warns(bm.BatchMoveWarning, match="row 6"):
        assert rows(skipping(OneFieldBatches(), 4, collate_fn=lambda fields: fields[0])) == [[0, 1, 2, 3], [4, 5, 7]]
