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


OWN_CASTS = {
    "a new batch": lambda batch, key: batch | {key: batch[key].float()},
    "in place": lambda batch, key: batch.update({key: batch[key].float()}) or batch,
}


@pytest.mark.parametrize("cast", OWN_CASTS)
@pytest.mark.parametrize("key", ["time", "kept"])
def test_a_users_own_cast_yields_to_a_rule_in_every_batch(pl, key, cast):
    used = trainer(pl, plugins=[own_plugin(pl, lambda batch: OWN_CASTS[cast](batch, key))])
    seen = run_stage(used, "fit", recorder(pl, batch_mover=RULES), loader(mixed_batch(), mixed_batch()))
    assert [(batch["time"].item(), batch["kept"].dtype) for batch in seen] == [(TIME, torch.float64)] * 2


@pytest.mark.parametrize(
    "convert",
    [lambda batch: {"time": (batch["time"] - 1).float()}, lambda batch: {"time": batch["wide"].float()}],
    ids=["computes", "swaps"],
)
def test_a_users_own_cast_that_cannot_be_undone_is_an_error(pl, convert):
    module, batch = recorder(pl, batch_mover={"dtype": {"time": None}}), {"time": t(2).double(), "wide": t(3).double()}
    with pytest.raises(bm.BatchMoveError, match=r"rule for 'time'.*torch.float32 already.*Mine.convert_input"):
        trainer(pl, plugins=[own_plugin(pl, convert)]).test(module, loader(batch))


def test_a_users_own_cast_yields_to_a_rule_that_fits_only_after_a_hook(pl):
    used = trainer(pl, plugins=[own_plugin(pl, lambda batch: [batch[0].half()])])
    hook = {"on_before_batch_transfer": lambda self, batch, index: {"time": batch[0]}}
    module = recorder(pl, batch_mover={"dtype": {"time": None}}, **hook)
    assert run_stage(used, "test", module, loader([mixed_batch()["time"]]))[0]["time"].item() == TIME


def test_a_step_that_calls_the_plugins_cast_gets_it_subject_to_the_rules(pl):
    def look(module, batch):
        return module.trainer.precision_plugin.convert_input(mixed_batch())

    module = recorder(pl, look, batch_mover=RULES)
    (seen,) = run_stage(trainer(pl, precision="bf16-true"), "fit", module, loader(mixed_batch()))
    assert seen["x"].dtype is torch.bfloat16 and seen["time"].item() == TIME


def passing_on(change):
    def hook(self, batch, device, index):
        return BatchMoveMixin.transfer_batch_to_device(self, change(batch), device, index)

    return hook


TIME_RULES = [{"dtype": {"time": None}}, {"keep": ["time"]}, {"dtype": {"time": "float64"}}]


@pytest.mark.parametrize("rules", TIME_RULES)
def test_a_rule_that_fits_only_what_an_overridden_hook_passes_on_is_obeyed(pl, rules):
    hook = passing_on(lambda batch: {"time": Frozen(batch[0]), "x": batch[1]})
    module = recorder(pl, transfer_batch_to_device=hook, batch_mover=rules)
    batches = loader(*[[mixed_batch()["time"], t(1)] for _ in range(2)])
    seen = run_stage(trainer(pl, precision="bf16-true"), "fit", module, batches)
    assert [(batch["time"].x.item(), batch["x"].dtype) for batch in seen] == [(TIME, torch.bfloat16)] * 2


@pytest.mark.parametrize("rules", TIME_RULES)
@pytest.mark.parametrize("compute", [lambda time: time[:1], lambda time: time.sub_(1e9)], ids=["new", "in place"])
def test_a_ruled_tensor_that_a_hook_computes_from_a_cast_one_is_an_error(pl, rules, compute):
    hook = passing_on(lambda batch: {"time": compute(batch[0])})
    module = recorder(pl, transfer_batch_to_device=hook, batch_mover=rules)
    with pytest.raises(bm.BatchMoveError, match=r"rule for 'time' in batch_mover cannot be obeyed.*bfloat16 already"):
        trainer(pl, precision="bf16-true").test(module, loader([mixed_batch()["time"]]))


def test_a_hook_may_compute_from_a_tensor_that_has_a_rule_too(pl):
    hook = passing_on(lambda batch: batch | {"time": batch["t"] - 1})
    module = recorder(pl, transfer_batch_to_device=hook, batch_mover={"dtype": {"t": None, "time": None}})
    (seen,) = run_stage(trainer(pl, precision="bf16-true"), "test", module, loader({"t": mixed_batch()["time"]}))
    assert seen["time"].item() == TIME - 1


@pytest.mark.parametrize("rules", TIME_RULES)
@pytest.mark.parametrize("hook", ["transfer_batch_to_device", "on_before_batch_transfer"])
@pytest.mark.parametrize("change", [lambda time: time, lambda time: time.unsqueeze(-1) / 60], ids=["same", "computed"])
def test_a_hook_that_takes_a_tensor_away_from_its_rule_is_an_error(pl, rules, hook, change):
    def rename(batch):
        return {"stamp": change(batch["time"])}

    hooks = {"transfer_batch_to_device": passing_on(rename), "on_before_batch_transfer": lambda _, b, i: rename(b)}
    module = recorder(pl, batch_mover=rules, **{hook: hooks[hook]})
    with pytest.raises(bm.BatchMoveError, match=rf"(?s)Model.{hook} passes that tensor on as 'stamp'.*\"stamp\""):
        trainer(pl, precision="bf16-true").test(module, loader(mixed_batch()))


@pytest.mark.parametrize(("key", "to"), [("time", torch.half), ("kept", torch.half), ("kept", "meta")])
def test_a_hook_that_breaks_a_rule_without_calling_ours_is_an_error(pl, key, to):
    hook = {"transfer_batch_to_device": lambda self, batch, device, index: batch | {key: batch[key].to(to)}}
    with pytest.raises(bm.BatchMoveError, match=rf"(?s)rule for '{key}' in batch_mover is not obeyed.*super"):
        trainer(pl).test(recorder(pl, batch_mover=RULES, **hook), loader(mixed_batch()))


def test_a_dtype_rule_holds_for_a_hook_that_does_not_call_ours(pl):
    hook = {"transfer_batch_to_device": lambda self, batch, device, index: batch}
    module = recorder(pl, batch_mover={"dtype": {"x": "float16"}}, **hook)
    assert run_stage(trainer(pl), "test", module, loader(mixed_batch()))[0]["x"].dtype is torch.half
