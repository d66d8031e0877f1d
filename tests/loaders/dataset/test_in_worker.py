"""What batchmove reads for itself must not open a file in the main process, from where workers would inherit it."""

import os
import threading

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, get_worker_info

import batchmove as bm
from tests.helpers import run

SAMPLES = [torch.arange(1, 2 + row * 7 % 5) + row for row in range(12)]


class OpenedAtFirstUse:
    opened_by = None

    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, row):
        self.opened_by = self.opened_by or os.getpid()
        assert self.opened_by == os.getpid(), "the handle was inherited"
        return SAMPLES[row]


def longest_first(samples):
    return pad_sequence(sorted(samples, key=len, reverse=True))


def collected(loader):
    return bm.collect([batch.sum(0) for batch in loader], loader).tolist()


@pytest.mark.parametrize("options", [{}, {"lengths": len}, {"lengths": [5] * 12, "max_tokens": 20}])
def test_lengths_and_collect_leave_the_file_to_the_workers(options):
    loader = bm.DatasetLoader(OpenedAtFirstUse(), 4, collate_fn=longest_first, num_workers=1, **options)
    for _ in range(2):
        assert collected(loader) == [int(sample.sum()) for sample in SAMPLES]
    assert loader.dataset.opened_by is None


@pytest.mark.parametrize("make", [DataLoader, bm.DatasetLoader])
@pytest.mark.parametrize("collate_fn", [pad_sequence, bm.PackedCollate(pad_sequence)])
def test_infer_dims_leaves_the_file_to_the_workers(make, collate_fn):
    loader, before = make(OpenedAtFirstUse(), 4, collate_fn=collate_fn, num_workers=1), torch.get_rng_state()
    assert bm.infer_dims(loader) == {"": 1}
    assert loader.dataset.opened_by is None and torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_nor_is_an_open_file_pickled_for_workers_that_are_not_forked(context):
    options = {"collate_fn": pad_sequence, "num_workers": 1, "multiprocessing_context": context}
    loader = bm.DatasetLoader(OpenedAtFirstUse(), 4, lengths=lambda sample: len(sample), **options)
    assert bm.infer_dims(loader) == {"": 1}
    assert loader.dataset.opened_by is None
    assert sum(int(batch.sum()) for batch in loader) == int(torch.cat(SAMPLES).sum())


def test_a_function_for_lengths_need_not_pickle():
    lock, options = threading.Lock(), {"num_workers": 1, "multiprocessing_context": "spawn"}
    loader = bm.DatasetLoader(["a", "bbb", "c"], max_tokens=3, lengths=lambda text: lock and len(text), **options)
    assert sorted(map(sorted, loader.rows())) == [[0, 2], [1]]


def test_a_script_may_measure_above_its_main_guard(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import multiprocessing, batchmove as bm
loader = bm.DatasetLoader(["a", "bb"], 2, lengths=len, num_workers=1, multiprocessing_context="spawn")
steps = len(loader)
if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    print(steps, sorted(*loader))
""")
    assert run(script).strip() == "1 ['a', 'bb']"


class OpenedByInit:
    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, row):
        return self.samples[row]


def open_dataset(worker_id):
    get_worker_info().dataset.samples = SAMPLES


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_sort_is_followed_in_a_dataset_that_only_workers_can_read(context):
    options = {"num_workers": 1, "worker_init_fn": open_dataset, "multiprocessing_context": context}
    loader = bm.DatasetLoader(OpenedByInit(), 4, collate_fn=lambda samples: longest_first(samples), **options)
    assert collected(loader) == [int(sample.sum()) for sample in SAMPLES]


def test_a_refusal_from_the_worker_reads_as_it_would_without_one():
    loader = bm.DatasetLoader([{"ids": [1, 2, 3]}] * 4, max_tokens=8, lengths=len, num_workers=1)
    with pytest.raises(bm.BatchMoveError, match=r"^every length is 1"):
        len(loader)


def test_samples_that_cannot_be_loaded_again_are_no_proof_that_the_order_is_kept():
    loader = bm.DatasetLoader(dataset := OpenedByInit(), 4, collate_fn=longest_first)
    dataset.samples = SAMPLES
    outputs = [batch.sum(0) for batch in loader]
    del dataset.samples
    with pytest.raises(AttributeError, match="while collect loaded samples again"):
        bm.collect(outputs, loader)


def test_measuring_leaves_the_start_method_to_the_script():
    script = """
import multiprocessing, batchmove as bm
len(bm.DatasetLoader(["a", "bb"], 2, lengths=len, num_workers=1))
print(multiprocessing.get_start_method(allow_none=True))
"""
    assert run("-c", script).strip() == "None"


def test_a_dataset_with_only_getitems_is_measured():
    class Together(Dataset):
        def __len__(self):
            return len(SAMPLES)

        def __getitems__(self, rows):
            return [SAMPLES[row] for row in rows]

    measured, listed = (
        bm.DatasetLoader(Together(), max_tokens=8, lengths=each) for each in (len, [*map(len, SAMPLES)])
    )
    assert measured.rows() == listed.rows()
