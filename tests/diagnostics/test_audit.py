import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import batchmove as bm
from tests.helpers import Plain, graph, run, t, text_dataset


class Samples:
    def __init__(self, faults):
        self.faults, self.alive = faults, weakref.WeakSet()

    def __len__(self):
        return 9

    def __getitem__(self, index):
        assert not self.alive, "an earlier sample is still held"
        sample = {"x": t(3), "text": "words", "weight": 1.0, "tags": [{"id": t(1)}] * (1 + index % 2)}
        self.alive.add(sample["x"])
        return self.faults(sample) if index == 0 else sample


@pytest.mark.parametrize(
    ("fault", "reasons"),
    [
        (lambda s: s | {"x": t(0)}, ["'x' is empty", "'x' has length 0, below the least of 1"]),
        (lambda s: s | {"x": t(99)}, ["'x' has length 99, above the most of 5"]),
        (lambda s: s | {"text": " "}, ["'text' is empty"]),
        (lambda s: s | {"tags": []}, ["'tags' is empty"]),
        (lambda s: s | {"x": t(3) / 0}, ["'x' holds NaN"]),
        (lambda s: s | {"tags": [{"id": 1 / t(1)}]}, ["'tags.0.id' holds infinity"]),
        (lambda s: s | {"weight": float("nan")}, ["'weight' is NaN"]),
        (lambda s: s | {"x": t(3).long()}, ["'x' is a 1-d int64 tensor, but in most samples a 1-d float32 tensor"]),
        (lambda s: s | {"more": {"a": 1}}, ["'more' is there, unlike in most samples"]),
        (lambda s: {key: s[key] for key in ("x", "text", "weight")}, ["'tags' is missing"]),
        (lambda s: None, ["the sample is None, but in most samples a dict"]),
        (lambda s: s["\x1b"], [r"raises KeyError: '\x1b'"]),
    ],
)
def test_each_fault_is_reported_even_in_the_first_sample(fault, reasons):
    report = bm.audit(Samples(fault), lengths={"x": (1, 5)}, progress=False)
    assert report.bad == {0: reasons} and report.good == list(range(1, 9))


def test_a_torchtext_dataset(capsys):
    report = bm.audit(text_dataset(texts=["a b", "", "c", "d " * 90, "e f"]), lengths={"text": (None, 50)})
    assert list(report.bad) == [1, 3] and report.lengths["text"] == (0, 2, 90, 90)
    assert "5/5" in capsys.readouterr().err and "2 of 5 samples are bad" in str(report)


def test_the_bar_leaves_no_thread_and_the_start_method_still_to_be_set():
    script = """
import multiprocessing, threading, batchmove as bm
bm.audit([1, 2])
multiprocessing.set_start_method("spawn")
print("threads:", threading.active_count())
"""
    output = run("-c", script)
    assert "2/2" in output and "threads: 1" in output


def test_good_goes_into_subset():
    dataset = [(np.array([n, 1.0]), [n]) for n in (1.0, np.inf, 2.0)]
    (batch,) = DataLoader(Subset(dataset, bm.audit(dataset, progress=False).good), 9)
    assert torch.isfinite(batch[0]).all() and len(batch[0]) == 2


def test_graphs_of_different_sizes_are_fine():
    assert bm.audit([graph(n) for n in range(1, 6)], progress=False).bad == {}


def test_bad_arguments():
    with pytest.warns(bm.BatchMoveWarning, match='"txet" matches nothing in any sample.*"text"'):
        bm.audit(text_dataset(), lengths={"txet": (1, 2)}, progress=False)
    with pytest.raises(bm.BatchMoveError, match="least, most"):
        bm.audit([], lengths={"text": 5})
    with pytest.raises(bm.BatchMoveError, match=r"\.dataset"):
        bm.audit(DataLoader([1]))


@pytest.mark.parametrize(
    "dataset",
    [
        [(Plain(info={}, size=(4, 4)), 1), (Plain(info={"exif": 1}, size=(5, 4)), 0), (Plain(info={}, size=(4, 4)), 1)],
        [{"pair": [t(2), 1], "options": {}}] * 3,
        [[1, 2, 3], [4, 5], [6, 7, 8, 9]],
        [{"tokens": ("a",) * n} for n in (1, 3, 3)],
        [{"scores": scores} for scores in ([0, 1.5], [0.5], [2.5])],
    ],
)
def test_healthy_data_is_not_reported(dataset):
    assert bm.audit(dataset, progress=False).bad == {}


def scenes(count):
    """Each sample's records are keyed by id, and so are the relations of each record."""
    record = {"name": "cat", "box": [1, 2, 3, 4]}
    return [
        {"objects": {f"o{i}-{j}": record | {"near": {f"r{i}-{j}": 0.5}} for j in range(1 + i % 3)}, "width": 640}
        for i in range(count)
    ]


@pytest.mark.parametrize("count", [12, 300])
def test_records_that_are_keyed_by_id_are_compared_as_the_items_of_a_list(count):
    dataset = scenes(count)
    dataset[1]["objects"] = {"odd": {"name": "dog", "near": {"other": 0.5}}}
    dataset[-1]["objects"] = {}
    del dataset[-2]["width"]
    report = bm.audit(dataset, progress=False)
    assert report.bad == {1: ["'objects.*.box' is missing"], count - 2: ["'width' is missing"]}
    assert report.lengths == {"objects.*.name": (3, 3, 3, 3), "objects.*.box": (4, 4, 4, 4)}


def test_fields_beside_keys_that_are_data_are_still_checked():
    dataset = [{"label": 1, f"word{n}": 2} for n in range(200)]
    dataset[150]["label"] = "one"
    assert bm.audit(dataset, progress=False).bad == {150: ["'label' is a str, but in most samples a int"]}


def test_one_sample_with_many_strange_keys_does_not_make_them_usual():
    dataset = [{"x": 1}] * 9 + [{f"strange{n}": 1 for n in range(99)}]
    report = bm.audit(dataset, progress=False)
    assert list(report.bad) == [9] and str(report).endswith("and 95 more")


def test_the_memory_for_records_that_are_keyed_by_id_does_not_grow_with_them():
    def peak(dataset):
        tracemalloc.start()
        try:
            bm.audit(dataset, progress=False)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(scenes(1000)) < 2 * peak(scenes(100))


def test_a_report_on_a_wide_record_prints_its_first_paths():
    report = bm.audit([{f"column{n}": "text" for n in range(500)}] * 3, progress=False)
    assert len(report.lengths) == 500 and str(report).endswith("480 more in report.lengths")


def test_numpys_numbers_count_as_numbers():
    samples = [{"x": list(np.array(row, np.float32))} for row in ([1, np.nan], [1, 2], [1, 2, 3])]
    report = bm.audit(samples, lengths={"x": (1, np.int64(2))}, progress=False)
    assert report.good == [1] and report.bad[0] == ["'x' holds NaN"]


def test_the_name_of_a_file_is_not_audited_letter_by_letter():
    with pytest.raises(bm.BatchMoveError, match="name of a file"):
        bm.audit("train.csv")
