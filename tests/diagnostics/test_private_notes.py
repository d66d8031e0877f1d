"""What batchmove adds to a traceback or a log holds types, shapes, paths and rows, and no sample's content."""

import collections
import dataclasses
import datetime
import pathlib
import types

import numpy as np
import pytest
import torch

import batchmove as bm
from tests.helpers import Frozen, Plain, notes, t

SECRETS = ("Roe", "roe", "4711", "1961")


@dataclasses.dataclass(frozen=True)
class Patient:
    name: str


class Failing(Plain):
    fields = ("x", "diagnosis")

    @property
    def diagnosis(self):
        raise KeyError("Jane Roe")


SHARED = {"x": t(1)}
PARTS = {
    "a text": "Jane Roe, test positive",
    "texts": ["Jane Roe", "Roe"],
    "tokens": [["Jane", "Roe"], ("Roe",)],
    "bytes": b"Jane Roe",
    "numbers": [4711, 0.4711],
    "a number": 4711,
    "a NumPy scalar": np.int64(4711),
    "an array of texts": np.array(["Jane Roe"]),
    "a tensor": torch.tensor([4711]),
    "a date": datetime.date(1961, 2, 3),
    "a file": pathlib.Path("scans/roe.png"),
    "a set": {"Roe", 4711},
    "a record": Frozen(t(1), "Jane Roe"),
    "a namespace": types.SimpleNamespace(name="Roe"),
    "a property that raises": Failing(x=t(1)),
    "names as keys": {"Jane Roe": t(1), "roe@example.org": t(1)},
    "files as keys": {"Roe.nii": t(1), "scans/Roe.png": t(1)},
    "ids as keys": {4711: t(1), "patient_4711": t(1), b"Roe": t(1), 0.4711: t(1)},
    "objects as keys": {Patient("Roe"): t(1), datetime.date(1961, 2, 3): t(1), ("Roe", 1): t(1)},
    "words as keys": {"Roe": 2, "positive": 1},
    "a counter": collections.Counter(Roe=t(1)),
    "a large table": {f"Roe{n}": t(1) for n in range(50)},
    "keys that differ by sample": [{"Roe": t(1)}, {"Doe": t(1)}],
    "one object under two keys": {"Jane Roe": SHARED, "again": SHARED},
}


def assert_private(text):
    assert [secret for secret in SECRETS if secret in text] == [], text


@pytest.mark.parametrize("part", PARTS)
def test_the_note_of_explain_has_paths_and_shapes_but_no_content(part):
    batch = {"x": t(2, 3), "meta": {"lengths": t(2)}, "part": PARTS[part]}
    with pytest.raises(RuntimeError) as caught, bm.explain(batch):
        raise RuntimeError("a bug")
    assert_private(notes(caught.value))
    assert all(word in notes(caught.value) for word in ("[2, 3] float32", "meta.lengths", type(PARTS[part]).__name__))


@pytest.mark.parametrize("message", ["Expected all tensors to be on the same device", "'lengths' argument should be"])
def test_a_diagnosis_names_no_key_that_is_data(message):
    batch = {"x": t(2), "by_name": {"Jane Roe": {"lengths": torch.ones(2, dtype=torch.long, device="meta"), "y": t(2)}}}
    with pytest.raises(RuntimeError) as caught, bm.explain(batch):
        raise RuntimeError(message)
    assert_private(notes(caught.value))
    assert "'by_name.*." in notes(caught.value)


def test_describe_shows_the_content_since_it_was_asked_to():
    for part in ("a text", "texts", "numbers", "names as keys", "words as keys", "a property that raises"):
        assert any(secret in bm.describe({"part": PARTS[part]}) for secret in SECRETS), part


def test_the_note_on_an_error_in_a_handler_names_no_key_that_is_data(registry):
    registry.register(Frozen, lambda obj, device: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        bm.move({"scans": {"Jane Roe": Frozen(t(1))}}, "meta", registry=registry)
    assert notes(caught.value) == "batchmove: raised while trying to move 'scans.*'."


def test_the_nearest_paths_to_a_misspelt_pattern_name_no_key_that_is_data():
    with pytest.warns(bm.BatchMoveWarning, match=r'nearest paths are "\*.lengths"\.'):
        bm.move({"Jane Roe": {"lengths": t(1)}, "John Roe": {"lengths": t(1)}}, "meta", keep=["private.lengths"])
    with pytest.warns(bm.BatchMoveWarning, match='nearest paths are "sepal length"'):
        bm.move({"sepal length": t(1)}, "meta", keep=["sepal lenght"])


@pytest.mark.parametrize("batch", [{"name": "Roe"}, ["Jane Roe"], torch.tensor([4711.5])])
@pytest.mark.parametrize(
    "misuse",
    [
        lambda batch: bm.move("cpu", batch),
        lambda batch: bm.split(t(2), batch),
        lambda batch: bm.Prefetcher([], "cpu", depth=batch),
        lambda batch: bm.profile([], batch),
    ],
)
def test_a_batch_in_the_place_of_another_argument_is_not_quoted(batch, misuse):
    with pytest.raises(bm.BatchMoveError) as caught:
        misuse(batch)
    assert_private(str(caught.value))
