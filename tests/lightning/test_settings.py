"""`batch_mover` as data: a dict, a hyperparameter, and a LightningCLI's YAML."""

import runpy

import pytest
import pytorch_lightning
import torch

import batchmove as bm
from batchmove.lightning import BatchMoveMixin
from batchmove.lightning._settings import rules_of
from examples.lightning_cli import Regression
from tests.helpers import ROOT, run, t
from tests.lightning.recorder import loader, recorder, run_stage, trainer

AS_DATA = {
    "keep": ["lengths", ["a.b"]],
    "dtype": {"time": None, "x": "float16", "**": "torch.float64"},
    "dims": {"text": 1, "boxes": {"index": "image"}},
    "pack": False,
}
AS_MOVER = bm.Mover(
    keep=["lengths", ("a.b",)],
    dtype={"time": None, "x": torch.float16, "**": torch.float64},
    dims={"text": 1, "boxes": bm.Ragged(index="image")},
    pack=False,
)


def test_a_dict_means_what_the_mover_with_those_options_does(pl):
    assert repr(rules_of(recorder(pl, batch_mover=AS_DATA)).mover) == repr(AS_MOVER)


def test_its_rules_hold_in_a_run_and_follow_a_change(pl):
    def dtypes():
        batch = run_stage(trainer(pl, precision="bf16-true"), "test", module, loader({"x": t(1), "y": t(1)}))[-1]
        return batch["x"].dtype, batch["y"].dtype

    module = recorder(pl, batch_mover={"dtype": {"x": None}})
    assert dtypes() == (torch.float32, torch.bfloat16)
    module.batch_mover["dtype"]["y"] = "half"
    assert dtypes() == (torch.float32, torch.float16)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"kepe": ["x"]}, "batch_mover has no option 'kepe'. The options are keep"),
        ({"dtype": "bf16"}, "the dtype 'bf16' in batch_mover"),
        ({"dtype": {"x": "int64"}}, "floating-point"),
        ({"dims": {"boxes": {"idx": "image"}}}, "the dims rule for 'boxes'"),
        ("keep", "batch_mover must be"),
    ],
)
def test_a_bad_one_is_refused_before_the_first_batch(pl, given, message):
    with pytest.raises(bm.BatchMoveError, match=message):
        trainer(pl).fit(recorder(pl, batch_mover=given), loader())


class Configured(BatchMoveMixin, pytorch_lightning.LightningModule):
    def __init__(self, batch_mover=None):
        super().__init__()
        self.save_hyperparameters()
        self.batch_mover = batch_mover

    def test_step(self, batch):
        """Nothing to compute."""


def saved(directory, given):
    used = trainer(pytorch_lightning, logger=pytorch_lightning.loggers.CSVLogger(directory))
    used.test(Configured(given), [])
    used.save_checkpoint(path := directory / "model.ckpt")
    return path


@pytest.mark.parametrize("given", [AS_DATA, AS_MOVER])
def test_as_a_hyperparameter_it_comes_back_from_a_checkpoint(tmp_path, given):
    loaded = Configured.load_from_checkpoint(path := saved(tmp_path, given))
    assert type(loaded.batch_mover) is type(given) and repr(rules_of(loaded).mover) == repr(AS_MOVER)
    assert repr(torch.load(path, weights_only=True)["hyper_parameters"]["batch_mover"]) == repr(given)


def test_a_checkpoint_with_a_dict_loads_without_batchmove(tmp_path):
    script = "import sys, torch; sys.modules['batchmove'] = None; print(torch.load(sys.argv[1], weights_only=True))"
    assert "lengths" in run("-c", script, saved(tmp_path, AS_DATA))


def test_the_manuals_yaml_sets_the_rules_through_lightning_cli(tmp_path, monkeypatch, capsys):
    config = ROOT / "examples/lightning_cli.yaml"
    assert f"```yaml\n{config.read_text()}```" in (ROOT / "docs/lightning.md").read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["lightning_cli.py", "fit", "--config", str(config)])
    runpy.run_path(str(ROOT / "examples/lightning_cli.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "x is torch.bfloat16" in output and "timestamps is torch.float32" in output
    (checkpoint,) = tmp_path.rglob("*.ckpt")
    assert Regression.load_from_checkpoint(checkpoint).batch_mover["keep"] == ["lengths"]


@pytest.mark.parametrize("in_run", [False, True])
def test_patterns_are_checked_against_a_batch_and_not_the_example_input(pl, in_run):
    module = recorder(pl, batch_mover={"keep": ["lengths", "typo"]}, forward=lambda self, x: x)
    module.example_input_array = t(2)
    with pytest.warns(bm.BatchMoveWarning) as caught:
        if not in_run:
            pl.utilities.model_summary.summarize(module)
        trainer(pl, enable_model_summary=in_run).fit(module, loader({"lengths": t(2)}))
    (message,) = [str(warning.message) for warning in caught if warning.category is bm.BatchMoveWarning]
    assert "typo" in message
