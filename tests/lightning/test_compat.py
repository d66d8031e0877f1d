"""Run the mixin on a Lightning in whose source one name has been changed."""

import ast
import importlib
import importlib.machinery
import re
import sys
import warnings
from pathlib import Path

import pytest
import torch

import batchmove as bm
from batchmove.lightning import _compat
from batchmove.lightning._run import Step
from tests.helpers import t
from tests.lightning.recorder import loader, one_of_two_ranks, recorder, trainer

PACKAGES = ("pytorch_lightning", "lightning_fabric")
PUBLIC = {
    "trainer",
    "drawing_fetcher",
    "combined",
    "fetcher",
    "fit_loop",
    "validate_loop",
    "test_loop",
    "predict_loop",
    "datamodule",
}
ELSEWHERE = (_compat.PREDICTION_INDICES, _compat.PREDICTIONS, _compat.LOGGED_VALUES, _compat.PREFETCHING)
ELSEWHERE += (_compat.EPOCH_LENGTHS,)
IN_A_FIT = [needs for needs in _compat.all_needs() if needs not in ELSEWHERE]
NAMES = sorted({step for needs in IN_A_FIT for name in needs.names for step in name.split(".")} - PUBLIC)


@pytest.fixture
def renamed(monkeypatch):
    """Imports `pytorch_lightning` afresh, with `name` changed wherever it occurs."""
    importlib.import_module("pytorch_lightning")
    get_code = importlib.machinery.SourceFileLoader.get_code

    def forget():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(PACKAGES)}

    def import_with(name, packages=PACKAGES[0]):
        def get_changed_code(self, module):
            source = self.get_source(module) if module.startswith(packages) else ""
            pattern = rf"\b{name}\b(?!=False)"  # not TypedDict's `total=False`
            source, found = re.subn(pattern, f"{name}_renamed", source) if name in source else (source, 0)
            changes.append(found)
            return compile(source, self.path, "exec") if found else get_code(self, module)

        changes = []
        with monkeypatch.context() as patch:
            patch.setattr(importlib.machinery.SourceFileLoader, "get_code", get_changed_code)
            pl = importlib.import_module("pytorch_lightning")
        assert any(changes), f"Lightning has no {name}"
        return pl

    real = forget()
    yield import_with
    forget()
    sys.modules.update(real)


def fit_and_check_the_values(pl):
    """A fit that uses a DataModule, one of our loaders, a cast with an exemption, and a logged mean."""

    def look(module, batch):
        module.log("mean", 8.0 * len(module.seen), on_epoch=True, on_step=False)
        return batch["time"].item(), batch["x"].dtype

    batches = [{"x": t(5, size), "time": torch.tensor(1001.0)} for size in (6, 2)]
    data = type("Data", (pl.LightningDataModule,), {"train_dataloader": lambda _: bm.IterableLoader(batches)})()
    module = recorder(pl, look, batch_mover=bm.Mover(dtype={"time": None}, dims={"x": 1}))
    (used := trainer(pl, precision="bf16-true")).fit(module, datamodule=data)
    assert module.seen == [(1001, torch.bfloat16)] * 2 and used.callback_metrics["mean"] == 2


@pytest.mark.parametrize("name", [name for name in NAMES if name not in _compat.HIDDEN_SAMPLER.names[0].split(".")])
def test_without_a_name_there_is_an_error_or_one_warning_and_no_wrong_value(renamed, name):
    pl = renamed(name)
    essential = any(name in path.split(".") for needs in _compat.all_needs() if needs.essential for path in needs.names)
    message = rf"Lightning {pl.__version__} has no \S*\b{name}\b.*cannot"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if essential:
            with pytest.raises(bm.BatchMoveError, match=message):
                fit_and_check_the_values(pl)
        else:
            fit_and_check_the_values(pl)
    ours = [str(warning.message) for warning in caught if warning.category is bm.BatchMoveWarning]
    assert len(ours) == 1 or (essential and not ours)
    assert all(re.search(message, text) for text in ours)


@pytest.mark.parametrize("name", ["_run", "_results", "_extract_batch_size", "_evaluation_loop", "batch_to_device"])
def test_names_that_a_fit_does_not_need_do_not_matter(renamed, name):
    fit_and_check_the_values(renamed(name))


def test_an_essential_name_is_needed_only_by_those_who_use_its_feature(renamed):
    pl = renamed("_data_fetcher")
    trainer(pl).fit(module := recorder(pl), loader(t(1)))
    assert len(module.seen) == 1


def test_a_prediction_says_when_a_writer_cannot_be_given_the_rows(renamed):
    pl = renamed("_get_batch_indices")
    with pytest.warns(bm.BatchMoveWarning, match="cannot give a prediction writer the rows"):
        trainer(pl).predict(recorder(pl), bm.DatasetLoader(range(2), 2))


@pytest.mark.parametrize("name", ["_predict_step", "_predictions", "_return_predictions"])
def test_a_prediction_says_when_lightning_must_keep_the_predictions_itself(renamed, name):
    pl = renamed(name)
    with pytest.warns(bm.BatchMoveWarning, match="cannot move predictions to the host"):
        assert trainer(pl).predict(recorder(pl, predict_step=lambda self, batch: 3), loader(t(1))) == [3]


@pytest.mark.parametrize("name", ["update_metrics", "_store_dataloader_outputs", "_data_fetcher", "_predictions"])
def test_fillers_that_could_not_be_left_out_are_refused(renamed, name):
    pl = renamed(name)
    with warnings.catch_warnings(), pytest.raises(bm.BatchMoveError, match=rf"has no \S*{name}, so"):
        warnings.simplefilter("ignore", bm.BatchMoveWarning)
        trainer(pl).test(recorder(pl), bm.DatasetLoader(range(3), 1, rank=1, world_size=2))


@pytest.mark.parametrize("name", ["_max_batches", "length"])
def test_a_sampler_whose_steps_could_not_be_counted_again_is_refused(renamed, name):
    pl = renamed(name)
    trainer(pl).fit(recorder(pl), bm.DatasetLoader(range(3), 1))
    with pytest.raises(bm.BatchMoveError, match=rf"has no \S*{name}, so"):
        trainer(pl).fit(recorder(pl), bm.DatasetLoader(range(3), batch_sampler=[[0], [1, 2]]))


def test_the_installed_lightning_has_every_name(pl):
    def look(module, batch):
        return [name for needs in _compat.all_needs() for name in _compat.missing_names(module.trainer, needs)]

    trainer(pl).fit(module := recorder(pl, look), loader(t(1)))
    assert module.seen == [[]]


@pytest.mark.parametrize("name", ["_accelerator_connector", "use_distributed_sampler"])
def test_without_the_sampler_setting_the_check_for_a_hidden_dataloader_says_that_it_is_off(renamed, name):
    pl = renamed(name)
    with pytest.warns(bm.BatchMoveWarning) as caught:
        trainer(pl, strategy=one_of_two_ranks(pl)).fit(recorder(pl), bm.Prefetcher(loader(t(1))))
    assert sum(bool(re.search(rf"has no \S*{name}.*cannot check", str(warning.message))) for warning in caught) == 1


@pytest.mark.parametrize("name", ["setup_environment", "process_dataloader", "convert_input"])
def test_without_a_public_method_there_is_a_clear_error(renamed, name):
    pl = renamed(name, PACKAGES)
    with pytest.raises(bm.BatchMoveError, match=rf"Lightning {pl.__version__} has no \w+\.{name}"):
        fit_and_check_the_values(pl)


def test_every_name_that_a_feature_uses_on_a_loop_or_its_counters_is_listed(pl):
    fit = trainer(pl).fit_loop
    steps = fit.epoch_loop.batch_progress
    lightnings = {
        name for obj in (fit, fit.epoch_loop, fit.epoch_loop.val_loop, steps, steps.total) for name in dir(obj)
    }
    listed = {step for needs in _compat.all_needs() for name in needs.names for step in name.split(".")}
    for module in ("_resume", "_fit_progress", "_fillers", "_synced_logs", "_predictions", "_failure", "_step_seeds"):
        nodes = list(ast.walk(ast.parse(Path(_compat.__file__).with_stem(module).read_text())))
        used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        used |= {node.value for node in nodes if isinstance(node, ast.Constant)}
        public = {"global_step", "automatic_optimization", "state_dict"}  # public objects have these too
        assert (used & lightnings) - listed - public - set(Step.__slots__) == set(), module
