import collections
import dataclasses
import datetime
import enum
import pathlib
import tracemalloc
import types
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from torch_geometric.data import Batch

import batchmove as bm
from batchmove._core.paths import MAX_DEPTH
from batchmove._diagnostics.saved import save_batch
from tests.helpers import ROOT, Frozen, Pair, Plain, assert_same, graph, hetero_graph, t, text_batch
from tests.strategies import batches


class Split(enum.Enum):
    TRAIN = 1


def of_every_kind():
    return {
        "text": text_batch(3),
        "graphs": Batch.from_data_list([graph(2), graph(3)]),
        "hetero": Batch.from_data_list([hetero_graph(2)] * 2),
        "records": [Frozen(t(2), np.arange(2)), Pair(b"bytes", np.float32(1)), collections.defaultdict(list, a=1)],
        "values": (Split.TRAIN, pathlib.Path("a/b"), torch.float16, t(2, 2).to_sparse()),
    }


def saved(batch, directory):
    save_batch(batch, directory / "batch.pt", {})
    return directory / "batch.pt"


@given(batches)
def test_law_a_saved_batch_loads_as_it_was(tmp_path, batch):
    assert_same(bm.load_batch(saved(batch, tmp_path)), batch)


@pytest.mark.parametrize("fixture", [False, True], ids=["fresh", "version 1"])
def test_every_kind_is_ready_for_replay(tmp_path, fixture):
    loaded = bm.load_batch(ROOT / "tests/fixtures/batch-v1.pt" if fixture else saved(of_every_kind(), tmp_path))
    assert_same(loaded, of_every_kind())
    assert_same(loaded["graphs"][1].x, graph(3).x)
    assert bm.batch_size(loaded["text"]) == 3


def test_no_code_runs_unless_the_caller_allows_it(tmp_path):
    class Trap(datetime.date):
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    path = saved({"x": t(2), "trap": Trap(2020, 1, 1)}, tmp_path)
    with pytest.warns(bm.BatchMoveWarning, match="'trap'.*trust=True"):
        assert bm.load_batch(path)["trap"] is None
    assert not (tmp_path / "ran").exists()
    bm.load_batch(path, trust=True)
    assert (tmp_path / "ran").exists()

    torch.save({"format": "batchmove.batch", "version": 1, "nodes": Trap(2020, 1, 1)}, path)
    (tmp_path / "ran").unlink()
    with pytest.raises(bm.BatchMoveError, match="not a saved batch"):
        bm.load_batch(path)
    assert not (tmp_path / "ran").exists()


def test_a_class_that_is_not_imported_becomes_a_namespace(tmp_path):
    gone = dataclasses.make_dataclass("Gone", ["x"])
    with pytest.warns(bm.BatchMoveWarning, match="Gone.* is a SimpleNamespace"):
        assert_same(bm.load_batch(saved(gone(t(2)), tmp_path)), types.SimpleNamespace(x=t(2)))


def test_a_view_does_not_bring_its_storage(tmp_path):
    assert saved(t(1_000_000)[:2], tmp_path).stat().st_size < 10_000


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path):
    path = saved(t(2), tmp_path)
    with pytest.raises(Exception, match="pickle"):
        save_batch(Plain(x=t(3)), path, {"bad": (n for n in ())})
    assert list(tmp_path.iterdir()) == [path] and len(bm.load_batch(path)) == 2


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: torch.save(t(1), path), "not a saved batch"),
        (lambda path: torch.save(torch.load(path) | {"version": 2}, path), "Upgrade"),
        (lambda path: torch.save(torch.load(path) | {"nodes": []}, path), "damaged"),
    ],
)
def test_a_bad_file_is_named(tmp_path, write, cause):
    write(path := saved(t(2), tmp_path))
    with pytest.raises(bm.BatchMoveError, match=cause) as caught:
        bm.load_batch(path)
    assert "batch.pt" in str(caught.value)


def test_an_enormous_integer_does_not_spoil_the_file(tmp_path):
    assert bm.load_batch(saved([2**5000], tmp_path), trust=True) == [2**5000]


def small_batch():
    return {"x": t(40), "ids": ["a", "b"], "raw": b"bytes"}


def test_a_changed_byte_anywhere_is_refused_or_harmless(tmp_path):
    raw, refused = saved(small_batch(), tmp_path).read_bytes(), 0
    for position in range(len(raw)):
        (tmp_path / "bad.pt").write_bytes(raw[:position] + bytes([raw[position] ^ 0x11]) + raw[position + 1 :])
        try:
            assert_same(bm.load_batch(tmp_path / "bad.pt"), small_batch(), (position,))
        except bm.BatchMoveError as error:
            assert "damaged" in str(error) and "bad.pt" in str(error), position
            refused += 1
    assert refused > t(40).nbytes


def test_a_file_that_is_cut_short_anywhere_is_called_damaged(tmp_path):
    raw = saved(t(6000), tmp_path).read_bytes()
    for length in [*range(0, len(raw), 97), *range(len(raw) - 120, len(raw))]:
        (tmp_path / "cut.pt").write_bytes(raw[:length])
        with pytest.raises(bm.BatchMoveError, match="is damaged: its end is missing"):
            bm.load_batch(tmp_path / "cut.pt")


def test_a_file_with_a_run_of_zeros_is_called_damaged_or_is_unharmed(tmp_path):
    raw = saved(t(40), tmp_path).read_bytes()
    for start in range(0, len(raw), 3):
        (tmp_path / "holed.pt").write_bytes(raw[:start] + bytes(16) + raw[start + 16 :])
        try:
            assert torch.equal(bm.load_batch(tmp_path / "holed.pt"), t(40))
        except bm.BatchMoveError as error:
            assert "is damaged" in str(error)


@pytest.fixture
def no_checksums():
    torch.serialization.set_crc32_options(False)
    yield
    torch.serialization.set_crc32_options(True)


def test_a_program_that_turns_checksums_off_still_gets_them_here(tmp_path, no_checksums):
    path = saved(t(40), tmp_path)
    assert not torch.serialization.get_crc32_options()
    path.write_bytes(path.read_bytes().replace(bytes(t(40).numpy()), bytes((t(40) + 1).numpy())))
    with pytest.raises(bm.BatchMoveError, match="damaged"):
        bm.load_batch(path)


def test_a_file_that_release_0_1_wrote_without_checksums_loads(tmp_path, no_checksums):
    torch.save(torch.load(ROOT / "tests/fixtures/batch-v1.pt"), tmp_path / "batch.pt")
    assert_same(bm.load_batch(tmp_path / "batch.pt"), of_every_kind())


def test_cycles_and_the_deepest_nesting_are_saved(tmp_path):
    ring = ([t(1)],)
    ring[0].append(ring)
    loaded = bm.load_batch(saved(ring, tmp_path))
    assert loaded[0][1] is loaded
    deep = t(2)
    for _ in range(MAX_DEPTH):
        deep = [deep]
    assert "1 tensor" in bm.describe(bm.load_batch(saved(deep, tmp_path)))


def test_what_is_no_file_is_named(tmp_path):
    with pytest.raises(bm.BatchMoveError, match="Check the path"):
        bm.load_batch(tmp_path)
    with pytest.raises(bm.BatchMoveError, match="path of a file, not a int"):
        bm.load_batch(3)


@pytest.mark.parametrize("kind", ["arrays", "checkpoint"])
def test_another_kind_of_archive_is_refused_without_unpacking_it(tmp_path, kind):
    with open(path := tmp_path / "other", "wb") as file:
        if kind == "arrays":
            np.savez_compressed(file, np.zeros(8 << 20, np.uint8))
        else:
            torch.save({"notes": "x" * (8 << 20)}, file)
    tracemalloc.start()
    try:
        with pytest.raises(bm.BatchMoveError, match="not a saved batch"):
            bm.load_batch(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_saved_batch_that_was_compressed_afterwards_loads(tmp_path):
    source = zipfile.ZipFile(saved(small_batch(), tmp_path))
    with source, zipfile.ZipFile(tmp_path / "small.pt", "w", zipfile.ZIP_DEFLATED) as target:
        for name in sorted(source.namelist(), reverse=True):
            target.writestr(name, source.read(name))
    assert_same(bm.load_batch(tmp_path / "small.pt"), small_batch())


def test_a_masked_array_does_not_lose_its_mask_in_silence(tmp_path):
    path = saved({"x": np.ma.masked_equal([1, -9999, 3], -9999)}, tmp_path)
    assert bm.load_batch(path, trust=True)["x"].tolist() == [1, None, 3]
    with pytest.warns(bm.BatchMoveWarning, match="MaskedArray"):
        assert bm.load_batch(path) == {"x": None}
