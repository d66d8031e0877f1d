import resource

import pytest
import torch

import batchmove as bm
from tests.helpers import Frozen, assert_same, notes, t
from tests.lightning.recorder import STAGES, recorder, run_stage, trainer
from tests.loaders.resumable import LOADERS


def failing(pl, after, **attributes):
    def look(module, batch):
        module.last = batch
        return len(module.seen) < after or torch.ones(2) @ torch.ones(3)

    return recorder(pl, look, **attributes)


@pytest.mark.parametrize("stage", STAGES)
def test_the_note_says_where_and_the_batch_is_saved(pl, stage, tmp_path):
    module = failing(pl, 8 if stage == "fit" else 2, failed_batch_dir=tmp_path / "failed")
    with pytest.raises(RuntimeError, match="inconsistent tensor size") as caught:
        run_stage(trainer(pl, max_epochs=2), stage, module, LOADERS["bucket"]())
    note, (path,) = notes(caught.value), (tmp_path / "failed").iterdir()
    assert f"rank 0, stage {stage.replace('fit', 'train')}, epoch {int(stage == 'fit')}, batch 2." in note
    assert f"dataset rows {', '.join(map(str, module.last.row.tolist()))}." in note
    assert "text.1" in note and f"load_batch({str(path)!r})" in note
    assert_same(bm.load_batch(path), module.last)


def test_a_stream_that_lightning_reads_ahead_is_counted_right(pl):
    with pytest.raises(RuntimeError) as caught:
        run_stage(trainer(pl), "fit", failing(pl, 3), LOADERS["stream"]())
    assert "batch 3 of the source" in notes(caught.value)


def test_an_error_in_backward_is_in_the_step_too(pl):
    with pytest.raises(ZeroDivisionError) as caught:
        run_stage(trainer(pl), "fit", recorder(pl, on_after_backward=lambda self: 1 / 0), LOADERS["bucket"]())
    assert "batch 0" in notes(caught.value)


def test_an_error_between_steps_blames_no_batch(pl):
    with pytest.raises(ZeroDivisionError) as caught:
        run_stage(trainer(pl), "fit", recorder(pl, on_train_epoch_end=lambda self: 1 / 0), LOADERS["bucket"]())
    assert notes(caught.value) == ""


def test_a_failure_in_diagnostics_does_not_hide_the_error(pl, tmp_path, registry):
    registry.register(Frozen, type("Broken", (bm.Fields,), {"flatten": lambda *args: 1 / 0})("x"))
    (tmp_path / "file").touch()
    module = failing(pl, 0, failed_batch_dir=tmp_path / "file", batch_mover=bm.Mover(registry=registry))
    type(module).transfer_batch_to_device = lambda self, batch, device, index: batch
    with pytest.raises(RuntimeError, match="inconsistent tensor size") as caught:
        run_stage(trainer(pl), "test", module, bm.IterableLoader([Frozen(t(1))]))
    assert "could not look into" in notes(caught.value) and "could not save" in notes(caught.value)


def test_when_the_device_cannot_be_read_the_host_batch_is_saved(pl, tmp_path):
    def to_meta(self, batch, device, index):
        return super(type(self), self).transfer_batch_to_device(batch, torch.device("meta"), index)

    for name in ("test-epoch0-batch0-rank0.pt", "test-epoch0-batch0-rank0-1.pt"):
        module = failing(pl, 0, failed_batch_dir=tmp_path, transfer_batch_to_device=to_meta)
        with pytest.raises(RuntimeError, match="before its transfer"):
            run_stage(trainer(pl), "test", module, bm.IterableLoader([Frozen(t(3))]))
        assert_same(bm.load_batch(tmp_path / name), Frozen(t(3)))
    assert len(list(tmp_path.iterdir())) == 2


def test_an_error_in_the_transfer_names_and_saves_the_host_batch(pl, tmp_path):
    module = recorder(pl, on_after_batch_transfer=lambda self, batch, index: 1 / 0, failed_batch_dir=tmp_path)
    with pytest.raises(ZeroDivisionError) as caught:
        run_stage(trainer(pl), "fit", module, bm.IterableLoader([Frozen(t(3))]))
    assert "epoch 0, before a batch's step began." in notes(caught.value)
    assert_same(bm.load_batch(tmp_path / "train-epoch0-transfer-rank0.pt"), Frozen(t(3)))


@pytest.mark.parametrize("hooks", [{}, {"on_train_batch_end": lambda *args: None}])
def test_an_error_in_the_loader_blames_no_batch(pl, hooks):
    with pytest.raises(ZeroDivisionError) as caught:
        run_stage(trainer(pl), "fit", recorder(pl, **hooks), bm.IterableLoader(lambda: (1 / n for n in (3, 2, 1, 0))))
    assert notes(caught.value) == ""


def test_an_error_in_validation_within_a_fit_gets_one_note(pl):
    with pytest.raises(RuntimeError) as caught:
        trainer(pl).fit(failing(pl, 1), bm.IterableLoader([t(1)]), bm.IterableLoader([t(1)]))
    assert notes(caught.value).count("raised on") == 1 and "stage validate" in notes(caught.value)


def test_an_error_in_our_own_move_gets_the_note_too(pl, registry):
    registry.register(Frozen, lambda obj, device: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        trainer(pl).fit(recorder(pl, batch_mover=bm.Mover(registry=registry)), bm.IterableLoader([Frozen(t(3))]))
    assert "before a batch's step began" in notes(caught.value)


def test_the_notes_hold_no_sample(pl, tmp_path):
    class Unsavable:
        __slots__ = ("name",)

        def __reduce__(self):
            raise ValueError("Jane Roe")

    (tmp_path / "file").touch()
    batch = {"x": t(2), "report": ["Jane Roe, test positive"], "by_name": {"Jane Roe": t(1)}, "other": Unsavable()}
    with pytest.raises(RuntimeError) as caught:
        trainer(pl).test(failing(pl, 0, failed_batch_dir=tmp_path / "file"), bm.IterableLoader([batch]))
    assert "Roe" not in notes(caught.value) and "report" in notes(caught.value) and "by_name.*" in notes(caught.value)


def test_a_full_disk_is_named_and_leaves_no_file(pl, tmp_path):
    module, limits = failing(pl, 0, failed_batch_dir=tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000_000, limits[1]))
    try:
        with pytest.raises(RuntimeError, match=r"could not save .*File too large"):
            trainer(pl).test(module, bm.IterableLoader([t(3_000_000)]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == []


def test_a_batch_that_cannot_be_read_is_named_and_the_steps_error_is_not_blamed(pl, tmp_path):
    module = recorder(pl, lambda module, batch: (tmp_path / "missing").read_text(), failed_batch_dir=tmp_path)
    module.transfer_batch_to_device = lambda batch, device, index: batch
    with pytest.raises(FileNotFoundError, match=r"could not save .*meta tensor"):
        trainer(pl).test(module, bm.IterableLoader([t(3).to("meta")]))


def test_a_setting_that_is_no_path_is_refused_before_the_first_step(pl):
    with pytest.raises(bm.BatchMoveError, match="failed_batch_dir must be the path"):
        trainer(pl).test(recorder(pl, failed_batch_dir=True), bm.IterableLoader([t(1)]))
