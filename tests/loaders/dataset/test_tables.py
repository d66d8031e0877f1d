import math
import pickle

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.overrides import TorchFunctionMode
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset, TensorDataset, default_collate

import batchmove as bm
from batchmove import _torch_compat
from batchmove._loaders.dataset import hf_tables, tables
from tests.helpers import notes

SIZE = 9


@pytest.fixture(autouse=True)
def _take_small_batches_whole_too(monkeypatch):
    monkeypatch.setattr(tables, "_FEWEST_ROWS", 1)


def assert_identical(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True, check_stride=min(ours.shape) > 1)
        assert ours.untyped_storage().resizable() and ours.requires_grad == theirs.requires_grad
    elif isinstance(ours, dict):
        assert list(ours) == list(theirs)
        assert_identical(list(ours.values()), list(theirs.values()))
    elif isinstance(ours, list) and not isinstance(ours[0], str):
        for pair in zip(ours, theirs, strict=True):
            assert_identical(*pair)
    else:
        assert ours == theirs


def assert_loads_as_torch_does(dataset, batch_size=4, **options):
    loader = bm.DatasetLoader(dataset, batch_size, shuffle=True, seed=0, **options)
    ours = list(loader)
    assert_identical(ours, list(DataLoader(dataset, batch_sampler=loader.rows())))


@st.composite
def columns(draw):
    shape = (SIZE, *draw(st.lists(st.integers(1, 3), max_size=3)))
    dtype = draw(
        st.sampled_from(["bool", "uint8", "int8", "int32", "int64", "float16", "float32", "float64", "complex64"])
    )
    array = (np.arange(math.prod(shape)) % 7).astype(dtype).reshape(shape)
    if draw(st.booleans()):
        order = draw(st.permutations(range(len(shape))))
        array = np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))
    return draw(st.sampled_from([np.asarray, torch.from_numpy]))(array)


def subsets(inner):
    indices = st.lists(st.integers(-SIZE, SIZE - 1), min_size=SIZE, max_size=SIZE) | st.permutations(range(SIZE))
    kinds = st.sampled_from([list, tuple, np.array, torch.tensor, lambda _: range(SIZE)[::-1]])
    return st.builds(lambda dataset, kind, rows: Subset(dataset, kind(rows)), inner, kinds, indices)


def stacks(inner):
    return st.builds(StackDataset, inner, inner) | st.builds(StackDataset, y=inner, x=inner)


TENSOR_DATASETS = st.lists(columns().map(torch.as_tensor), min_size=1, max_size=2).map(
    lambda each: TensorDataset(*each)
)


@given(
    st.recursive(columns() | TENSOR_DATASETS, lambda inner: subsets(inner) | stacks(inner), max_leaves=3),
    st.integers(1, SIZE),
)
def test_a_tables_batches_are_those_that_collating_its_rows_gives(table, batch_size):
    assert_loads_as_torch_does(table, batch_size)


class Calls(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


LARGE = {
    "tensor": lambda: torch.rand(2000, 3),
    "array": lambda: np.ones((2000, 3), order="F"),
    "TensorDataset": lambda: TensorDataset(torch.rand(2000, 3), torch.rand(2000)),
    "random_split": lambda: torch.utils.data.random_split(LARGE["TensorDataset"](), [0.5, 0.5])[0],
    "StackDataset": lambda: StackDataset(x=LARGE["array"](), y=LARGE["tensor"]()),
    "Hugging Face": lambda: datasets.Dataset.from_dict({"x": [[1.0, 2.0]] * 2000}).shuffle().with_format("torch"),
}


@pytest.mark.parametrize("collate_fn", [None, default_collate, bm.PackedCollate()])
@pytest.mark.parametrize("kind", LARGE)
def test_a_batch_takes_few_calls(kind, collate_fn):
    loader = bm.DatasetLoader(LARGE[kind](), 1000, shuffle=True, collate_fn=collate_fn)
    with Calls() as calls:
        next(iter(loader))
    assert calls.count < 100


@pytest.mark.parametrize(
    "table", [torch.rand(100, 999), torch.rand(999, 100).T, np.random.default_rng(0).random((100, 999))], ids=type
)
def test_a_large_batch_is_copied_in_parts(table):
    assert tables.whole_batch(table, list(range(70))) is not None
    assert_loads_as_torch_does(table, 70)


@pytest.mark.parametrize("options", [{}, {"pack": False}, {"on_error": "skip", "seed_batches": True}])
def test_workers_fetch_the_same_batches(options):
    dataset = StackDataset(TensorDataset(torch.rand(SIZE, 2)), hugging_face("torch", "float32", "text"))
    loader = pickle.loads(pickle.dumps(bm.DatasetLoader(dataset, 3, num_workers=1, **options)))
    for ours, theirs in zip(loader, DataLoader(dataset, 3), strict=True):
        assert ours[1].pop("text") == theirs[1].pop("text")
        torch.testing.assert_close(ours, theirs)


def test_a_memory_mapped_array_is_a_table(tmp_path):
    np.save(tmp_path / "table.npy", np.arange(18.0).reshape(SIZE, 2))
    table = np.load(tmp_path / "table.npy", mmap_mode="r")
    assert tables.is_table(table)
    assert torch.equal(next(iter(bm.DatasetLoader(table, 2))), torch.arange(4.0).double().view(2, 2))


class Doubled(TensorDataset):
    def __getitem__(self, row):
        return 2 * super().__getitem__(row)[0]


class DoubledTogether(TensorDataset):
    def __getitems__(self, rows):
        return [2 * self[row][0] for row in rows]


class DoubledArray(np.ndarray):
    def __getitem__(self, row):
        return 2 * np.asarray(self)[row]


class DoubledHuggingFace(datasets.Dataset):
    def __getitem__(self, rows):
        return {"x": [2 * x for x in super().__getitem__(rows)["x"]]}


@pytest.mark.parametrize(
    "dataset",
    [
        Doubled(torch.arange(SIZE)),
        DoubledTogether(torch.arange(SIZE)),
        np.arange(SIZE).view(DoubledArray),
        DoubledHuggingFace(pa.table({"x": range(SIZE)})),
        datasets.Dataset.from_dict({"x": range(SIZE)}).with_transform(lambda batch: {"x": [-x for x in batch["x"]]}),
        np.array(list("abcdefghi")),
        torch.rand(SIZE, 5000),
    ],
    ids=type,
)
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: Subset(dataset, [5, 1, 3]), StackDataset])
def test_the_users_own_indexing_is_never_bypassed(dataset, wrap):
    assert not tables.is_table(wrap(dataset))
    assert_loads_as_torch_does(wrap(dataset))


def test_a_collate_function_of_the_users_gets_rows(monkeypatch):
    table = torch.arange(4)
    assert list(bm.DatasetLoader(table, 4, collate_fn=type)) == [list]
    monkeypatch.setitem(_torch_compat.COLLATE_FUNCTIONS, torch.Tensor, lambda samples, **_: sum(samples))
    assert list(bm.DatasetLoader(table, 4)) == [6]


def test_a_batch_is_a_copy_and_changes_between_epochs_show():
    subset = Subset(TensorDataset(torch.arange(4)), [0, 1])
    loader = bm.DatasetLoader(subset, 2)
    next(iter(loader))[0].fill_(9)
    subset.indices[1] = 3
    subset.dataset.tensors = (subset.dataset.tensors[0] + 10,)
    assert next(iter(loader))[0].tolist() == [10, 13]


@pytest.mark.parametrize("table", [torch.arange(4), datasets.Dataset.from_dict({"x": range(4)})], ids=type)
def test_a_row_that_a_table_lacks_is_named_or_skipped(table):
    with pytest.raises(IndexError) as caught:
        list(bm.DatasetLoader(Subset(table, [0, 7, 2]), 3))
    assert "row 1" in notes(caught.value)
    with pytest.warns(bm.BatchMoveWarning, match="row 1"):
        list(loader := bm.DatasetLoader(Subset(table, [0, 7, 2]), 3, on_error="skip"))
    assert loader.rows() == [[0, 2]]


@pytest.mark.parametrize("collate_fn", [None, lambda batch: batch])
def test_a_tensordict_gives_tensordicts(collate_fn):
    table = TensorDict({"x": torch.arange(SIZE), "inner": {"y": torch.rand(SIZE, 2)}}, [SIZE])
    loader = bm.DatasetLoader(table, 4, shuffle=True, collate_fn=collate_fn)
    assert all((batch == table[rows]).all() for batch, rows in zip(list(loader), loader.rows(), strict=True))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda frame: frame,
        lambda frame: Subset(frame, [0, 1]),
        lambda frame: ConcatDataset([frame]),
        lambda frame: StackDataset(x=frame),
    ],
)
@pytest.mark.parametrize(
    "frame", [pd.DataFrame(np.eye(2)), pa.table({"a": [1, 2]}), pa.record_batch({"a": [1, 2]})], ids=type
)
def test_a_frame_is_refused_by_name(frame, wrap):
    with pytest.raises(bm.BatchMoveError, match=rf"{type(frame).__name__} that is a column.*datasets\.Dataset"):
        bm.DatasetLoader(wrap(frame), 2)


# Hugging Face datasets.

VALUE, NUMBERS = datasets.Value, list(range(SIZE))
COLUMNS = {name: (VALUE(name), NUMBERS) for name in ("int8", "uint32", "int64", "float32", "float64")} | {
    "bool": (VALUE("bool"), [number % 2 == 0 for number in NUMBERS]),
    "text": (VALUE("string"), ["NA", "", "007", *"abcdef"]),
    "label": (datasets.ClassLabel(num_classes=SIZE), NUMBERS),
    "list": (datasets.List(VALUE("int32")), [[number, 1] for number in NUMBERS]),
    "fixed list": (datasets.List(VALUE("float64"), length=2), [[number / 3, 1] for number in NUMBERS]),
    "lists": (datasets.List(datasets.List(VALUE("uint8"))), [[[number], [1]] for number in NUMBERS]),
    "matrix": (datasets.Array2D((1, 2), "float32"), [[[number, 1]] for number in NUMBERS]),
    "missing float": (VALUE("float64"), [0.5, None, *NUMBERS[2:]]),
}
ODD_COLUMNS = {
    "missing integer": (VALUE("int64"), [0, None, *NUMBERS[2:]]),
    "missing first": (VALUE("int64"), [None, *NUMBERS[1:]]),
    "struct": ({"a": VALUE("int64")}, [{"a": number} for number in NUMBERS]),
    "words": (datasets.List(VALUE("string")), [["a", "b"]] * SIZE),
}


def hugging_face(form, *names, **options):
    """It has several chunks, and a list of rows."""
    features, values = ({name: (COLUMNS | ODD_COLUMNS)[name][part] for name in names} for part in (0, 1))
    whole = datasets.Dataset.from_dict(values, datasets.Features(features))
    chunks = datasets.concatenate_datasets([whole.select(range(4)), whole.select(range(4, SIZE))])
    return chunks.select([0, 8, 7, 1, 2, 6, 5, 3, 4]).with_format(form, **options)


@pytest.mark.parametrize("largest_copy", [0, 2**20])
@pytest.mark.parametrize("form", ["torch", "numpy", None])
def test_hugging_face_columns_are_those_that_collating_gives(form, largest_copy, monkeypatch):
    monkeypatch.setattr(hf_tables, "_LARGEST_COPY", largest_copy)
    names = [name for name in COLUMNS if form or name not in ("list", "fixed list", "lists", "matrix", "missing float")]
    dataset = hugging_face(form, *names)
    assert tables.whole_batch(dataset, NUMBERS) is not None
    assert_loads_as_torch_does(dataset)


@pytest.mark.parametrize("form", ["torch", "numpy"])
@pytest.mark.parametrize("name", ["missing integer", "missing first", "struct"])
def test_an_odd_column_is_collated_as_ever(name, form):
    assert_loads_as_torch_does(hugging_face(form, name, "int8"))
    assert_loads_as_torch_does(Subset(hugging_face(form, name), NUMBERS[1:]))


def test_lists_in_pythons_format_stay_transposed():
    assert_loads_as_torch_does(hugging_face(None, "list", "int8"))


def test_a_hugging_face_format_holds_also_when_it_is_changed_in_place():
    dataset = hugging_face("torch", "float64", "int8", "text", columns=["float64"], dtype=torch.bfloat16)
    assert_loads_as_torch_does(dataset)
    dataset.set_format("torch", ["int8"], output_all_columns=True)
    assert tables.is_table(dataset)
    assert_loads_as_torch_does(dataset)


@pytest.mark.parametrize("column", [[[1, 2], [3], [4, 5, 6]], [[1], None, [2]]])
def test_lists_that_cannot_be_stacked_raise_as_ever(column):
    dataset = datasets.Dataset.from_dict({"x": column}).with_format("torch")
    with pytest.raises((RuntimeError, TypeError, ValueError)) as theirs:
        list(DataLoader(dataset, 3))
    with pytest.raises(theirs.type):
        list(bm.DatasetLoader(dataset, 3))


@pytest.mark.parametrize("form", ["torch", None])
def test_a_column_of_lengths_is_read_at_once(form, monkeypatch):
    dataset = hugging_face(form, "int8")
    lengths, column = list(map(int, dataset["int8"])), dataset["int8"]
    monkeypatch.delattr(datasets.Dataset, "__iter__")
    monkeypatch.delattr(datasets.Dataset, "_getitem")
    assert bm.DatasetLoader(NUMBERS, 2, lengths=column).rows() == bm.DatasetLoader(NUMBERS, 2, lengths=lengths).rows()


def test_lengths_may_be_a_field_of_a_column_or_come_from_a_transform():
    assert bm.DatasetLoader(NUMBERS, 1, lengths=hugging_face(None, "struct")["struct"]["a"]).rows()[0] == [1]
    reversed_ = hugging_face(None, "int8").with_transform(lambda batch: {"int8": [9 - n for n in batch["int8"]]})
    assert bm.DatasetLoader(NUMBERS, 1, lengths=reversed_["int8"]).rows()[0] == [0]


@pytest.mark.parametrize("wrap", [lambda table: table, lambda table: Subset(table, range(4))])
def test_a_method_that_is_set_on_an_instance_is_not_bypassed(wrap):
    table = wrap(TensorDataset(torch.arange(4)))
    table.__getitems__ = lambda rows: [-row for row in rows]
    assert [batch.tolist() for batch in bm.DatasetLoader(table, 4)] == [[0, -1, -2, -3]]


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_text_has_the_type_that_the_format_gives_it(form):
    table = datasets.Dataset.from_dict({"text": ["a", "b"]}).with_format(form)
    assert tables.is_table(table)
    assert type(next(iter(bm.DatasetLoader(table, 2)))["text"][1]) is type(table[1]["text"])
