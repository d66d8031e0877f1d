import contextlib

import pytest
import torch

import batchmove as bm
from batchmove.lightning import BatchMoveMixin
from tests.helpers import (
    Frozen,
    Plain,
    graph,
    t,
)
from tests.lightning.recorder import STAGES, loader, recorder, run_stage, trainer


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16-true", torch.bfloat16), ("16-true", torch.half), ("64-true", torch.double)]
)
def test_true_precision_casts_every_type_once_and_rules_exempt(pl, stage, precision, dtype):
    batch = {"frozen": Frozen(t(2), torch.arange(2)), "graph": graph(2), "time": torch.tensor([1001.0])}
    module = recorder(pl, batch_mover=bm.Mover(dtype={"time": None}))
    (seen,) = run_stage(trainer(pl, precision=precision), stage, module, loader(batch))
    assert seen["frozen"].x.dtype is seen["graph"].x.dtype is dtype and seen["frozen"].y.dtype is torch.int64
    assert seen["time"].dtype is batch["graph"].x.dtype is torch.float32 and seen["time"].item() == 1001


@pytest.mark.parametrize("calls_super", [False, True])
def test_an_overridden_hook_still_gets_the_cast(pl, calls_super):
    def hook(self, batch, device, index):
        return BatchMoveMixin.transfer_batch_to_device(self, batch, device, index) if calls_super else batch

    module = recorder(pl, transfer_batch_to_device=hook, batch_mover=bm.Mover(dtype={"y": None}))
    (seen,) = run_stage(trainer(pl, precision="bf16-true"), "fit", module, loader(Frozen(t(2), t(2))))
    assert (seen.x.dtype, seen.y.dtype) == (torch.bfloat16, torch.float32)


TIME = 1_700_000_001.0


def mixed_batch():
    time, wide = torch.tensor([TIME], dtype=torch.float64), t(2).double()
    return {"time": time, "kept": wide.clone(), "wide": wide, "x": t(2), "box": Plain(x=t(2)), "frozen": Frozen(t(2))}


RULES = bm.Mover(keep=["kept"], dtype={"time": None})


def without_its_library(cls, **state):
    """These plugins refuse to be made without their library, which their `convert_input` does not use."""
    plugin = cls.__new__(cls)
    vars(plugin).update(state)
    plugin.convert_module, plugin.forward_context = lambda module: module, contextlib.nullcontext
    return plugin


PLUGINS = {
    "plain": lambda plugins: plugins.Precision(),
    "amp": lambda plugins: plugins.MixedPrecision("bf16-mixed", "cpu"),
    "half": lambda plugins: plugins.HalfPrecision("16-true"),
    "double": lambda plugins: plugins.DoublePrecision(),
    "deepspeed mixed": lambda plugins: plugins.DeepSpeedPrecision("bf16-mixed"),
    "deepspeed full": lambda plugins: plugins.DeepSpeedPrecision("32-true"),
    "fsdp full": lambda plugins: plugins.FSDPPrecision("32-true"),
    "fsdp true": lambda plugins: plugins.FSDPPrecision("bf16-true"),
    "bitsandbytes": lambda plugins: without_its_library(plugins.BitsandbytesPrecision, dtype=torch.half),
    "transformer engine": lambda plugins: without_its_library(
        plugins.TransformerEnginePrecision, weights_dtype=torch.bfloat16
    ),
    "subclass": lambda plugins: type("Mine", (plugins.HalfPrecision,), {})("bf16-true"),
}


@pytest.mark.parametrize("name", PLUGINS)
def test_every_type_is_cast_as_the_plugin_casts_a_dict_unless_a_rule_says_otherwise(pl, name):
    def validate(batch, **options):
        used = trainer(pl)
        used.strategy.precision_plugin = PLUGINS[name](pl.plugins)  # as an argument, some would need a card
        return run_stage(used, "validate", recorder(pl, **options), loader(batch))[0]

    stock = validate({"x": t(2), "wide": t(2).double()}, mixin=False)
    seen = validate(mixed_batch(), batch_mover=RULES)
    assert seen["x"].dtype is seen["box"].x.dtype is seen["frozen"].x.dtype is stock["x"].dtype
    assert seen["wide"].dtype is stock["wide"].dtype
    assert seen["time"].item() == TIME and seen["kept"].dtype is torch.float64


def own_plugin(pl, convert):
    return type("Mine", (pl.plugins.Precision,), {"convert_input": lambda self, batch: convert(batch)})()


def test_a_users_own_cast_stays(pl):
    used = trainer(pl, plugins=[own_plugin(pl, lambda batch: batch | {"x": batch["x"].half()})])
    (seen,) = run_stage(used, "test", recorder(pl, batch_mover=RULES), loader(mixed_batch()))
    assert seen["x"].dtype is torch.half and seen["box"].x.dtype is torch.float32


@pytest.mark.parametrize("key", ["time", "kept"])
def test_a_users_own_cast_that_breaks_a_rule_is_reported_once(pl, key):
    used = trainer(pl, plugins=[own_plugin(pl, lambda batch: batch | {key: batch[key].float()})])
    with pytest.warns(bm.BatchMoveWarning, match=f"Mine.convert_input casts '{key}' to torch.float32") as caught:
        used.fit(recorder(pl, batch_mover=RULES), *[loader(mixed_batch(), mixed_batch())] * 2)
    assert [warning.category for warning in caught].count(bm.BatchMoveWarning) == 1


def test_a_step_that_calls_the_plugins_cast_gets_it_subject_to_the_rules(pl):
    def look(module, batch):
        return module.trainer.precision_plugin.convert_input(mixed_batch())

    module = recorder(pl, look, batch_mover=RULES)
    (seen,) = run_stage(trainer(pl, precision="bf16-true"), "fit", module, loader(mixed_batch()))
    assert seen["x"].dtype is torch.bfloat16 and seen["time"].item() == TIME


@pytest.mark.parametrize("rules", [{"dtype": {"time": None}}, {"keep": ["time"]}])
def test_a_rule_that_fits_only_what_an_overridden_hook_passes_on_is_reported_once(pl, rules):
    def hook(self, batch, device, index):
        return BatchMoveMixin.transfer_batch_to_device(self, {"time": batch[0]}, device, index)

    module = recorder(pl, transfer_batch_to_device=hook, batch_mover=rules)
    with pytest.warns(bm.BatchMoveWarning, match="'time' was cast to torch.bfloat16 before") as caught:
        trainer(pl, precision="bf16-true").fit(module, *[loader([t(1)], [t(1)])] * 2)
    assert [warning.category for warning in caught].count(bm.BatchMoveWarning) == 1
