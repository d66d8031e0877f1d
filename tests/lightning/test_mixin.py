import collections
import copy
import importlib
import pickle
import weakref

import pytest
import torch
from torchtext import data

import batchmove as bm
from batchmove.lightning import BatchMoveMixin
from tests.helpers import (
    Frozen,
    Plain,
    assert_same,
    bucket,
    run,
    stream_dataset,
    t,
    text_batch,
    text_dataset,
)
from tests.lightning.recorder import STAGES, loader, recorder, run_stage, trainer


@pytest.mark.parametrize("name", ["LightningModule", "LightningDataModule"])
def test_the_wrong_order_is_an_error_that_shows_the_right_one(pl, name):
    with pytest.raises(bm.BatchMoveError, match=rf"class Model\(BatchMoveMixin, {name}\)"):

        class Model(getattr(pl, name), BatchMoveMixin):
            pass


def test_the_hook_works_without_a_trainer(pl):
    moved = recorder(pl, batch_mover=bm.Mover(keep=["text.1"])).transfer_batch_to_device(text_batch(), "meta", 0)
    assert moved.text[0].is_meta and moved.text[1].is_cpu


def test_bad_settings_are_named(pl):
    with pytest.raises(bm.BatchMoveError, match="batch_mover must be"):
        trainer(pl).fit(recorder(pl, batch_mover=["text.1"]), loader(t(1)))
    with pytest.raises(bm.BatchMoveError, match="prefetch_depth must be"):
        trainer(pl).fit(recorder(pl, prefetch_depth=-1), loader(t(1)))


@pytest.mark.parametrize("name", ["LightningModule", "LightningDataModule"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda obj: pickle.loads(pickle.dumps(obj))])
def test_torchtext_attributes_survive_copying_and_stay_shared(pl, name, duplicate):
    owner = type("Owner", (BatchMoveMixin, getattr(pl, name)), {"__module__": __name__})()
    globals()["Owner"] = type(owner)
    dataset = text_dataset()
    owner.splits, owner.field, owner.iterator = {"train": dataset}, dataset.fields["text"], bucket(dataset)
    owner.batch, owner.vocab, owner.loader = (
        next(iter(owner.iterator)),
        owner.field.vocab,
        bm.TorchtextLoader(bucket(dataset)),
    )
    owner.encoder = torch.nn.Sequential(torch.nn.Linear(1, 1))
    owner.encoder[0].field, owner.tied = owner.field, [owner.encoder[0].weight, lambda: 1]
    new, shared = duplicate((owner, dataset.fields["text"].vocab))
    assert new.splits["train"] is new.iterator.dataset is new.loader.dataset is not dataset
    assert new.field is new.iterator.dataset.fields["text"] is new.encoder[0].field is not owner.field
    assert new.vocab is new.field.vocab is shared and new.tied[0] is new.encoder[0].weight
    assert len(list(new.iterator)) == 6 and new.field.tokenize("a b") == ["a", "b"] and len(new.batch) <= 4
    assert copy.copy(owner).splits is owner.splits


def test_a_module_can_be_copied_in_the_middle_of_a_run(pl):
    module = recorder(pl, lambda module, batch: type(copy.deepcopy(module)), dataset=None)
    module.dataset = text_dataset()
    assert run_stage(trainer(pl), "fit", module, loader(t(1))) == [type(module)]


def test_it_can_still_be_scripted(pl):
    class Model(BatchMoveMixin, pl.LightningModule):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x + 1

    assert Model().to_torchscript()(t(1)).tolist() == [1]


def datamodule(pl, mixin=True, **attributes):
    bases = (BatchMoveMixin, pl.LightningDataModule) if mixin else (pl.LightningDataModule,)
    return type("Data", bases, {"train_dataloader": lambda self: loader(Frozen(t(2)))} | attributes)()


HALF, DOUBLE = bm.Mover(dtype=torch.float16), bm.Mover(dtype=torch.float64)


def test_a_datamodule_uses_its_own_rules_or_defers_to_the_module(pl):
    def dtype(module, data):
        return run_stage(trainer(pl), "fit", module, datamodule=data)[0].x.dtype

    assert dtype(recorder(pl, mixin=False), datamodule(pl, batch_mover=HALF)) is torch.float16
    assert dtype(recorder(pl, batch_mover=DOUBLE), datamodule(pl)) is torch.float64
    assert dtype(recorder(pl, batch_mover=DOUBLE), datamodule(pl, mixin=False)) is torch.float64
    own = recorder(pl, mixin=False, transfer_batch_to_device=lambda self, batch, device, index: HALF(batch, device))
    assert dtype(own, datamodule(pl)) is torch.float16


OWN_HOOK = {"transfer_batch_to_device": lambda self, batch, device, index: batch}


@pytest.mark.parametrize("rules", [DOUBLE, {"keep": ["x"]}])
def test_a_datamodule_that_would_hide_the_modules_rules_is_an_error(pl, rules):
    for shadowing in (datamodule(pl, mixin=False, **OWN_HOOK), datamodule(pl, batch_mover=HALF)):
        with pytest.raises(bm.BatchMoveError, match="batch_mover of Model cannot be obeyed"):
            trainer(pl).fit(recorder(pl, batch_mover=rules), datamodule=shadowing)


@pytest.mark.parametrize("hook", ["setup", "on_train_start"])
def test_hidden_rules_that_are_set_late_are_an_error_too(pl, hook):
    module = recorder(pl, **{hook: lambda self, **_: setattr(self, "batch_mover", DOUBLE)})
    with pytest.raises(bm.BatchMoveError, match="'dtype' in the batch_mover of Model cannot be obeyed"):
        trainer(pl).fit(module, datamodule=datamodule(pl, batch_mover=HALF))


def test_a_datamodule_may_have_the_modules_rules_and_more(pl):
    data = datamodule(pl, batch_mover={"keep": ["y"], "dtype": "float16", "pack": False})
    assert run_stage(trainer(pl), "fit", recorder(pl, batch_mover=HALF), datamodule=data)[0].x.dtype is torch.half


def test_a_datamodules_own_hook_leaves_the_mixin_unused(pl):
    with pytest.warns(bm.BatchMoveWarning, match="BatchMoveMixin of Model moves nothing"):
        trainer(pl).fit(recorder(pl), datamodule=datamodule(pl, mixin=False, **OWN_HOOK))


@pytest.mark.parametrize("cls", [Frozen, collections.namedtuple("Pixels", "x")])
def test_a_function_does_not_run_again_on_what_the_users_prefetcher_has_moved(pl, registry, cls):
    registry.register(cls, lambda pixels, device: cls(pixels.x.to(device) / 2))
    mover, batches = bm.Mover(registry=registry), loader(cls(torch.tensor(8.0)))
    loaders = [bm.Prefetcher(batches, "cpu", mover=mover), batches]
    seen = run_stage(trainer(pl, precision="64-true"), "test", recorder(pl, batch_mover=mover), loaders)
    assert [(batch.x.item(), batch.x.dtype) for batch in seen] == [(4, torch.float64)] * 2


def test_the_trainer_is_left_as_it_was(pl):
    used = trainer(pl, precision="bf16-true")
    run_stage(used, "validate", recorder(pl), loader(t(1)))
    assert not [
        value
        for obj in (used, used.strategy, used.precision_plugin)
        for value in vars(obj).values()
        if "batchmove" in repr(value)
    ]
    assert run_stage(used, "validate", recorder(pl, mixin=False), loader(t(1)))[0].dtype is torch.bfloat16


def test_fractions_of_an_epoch_work_with_a_token_budget(pl):
    iterator = bucket(text_dataset(60), 20, batch_size_fn=lambda example, count, so_far: so_far + len(example.text))
    train = bm.TorchtextLoader(iterator)
    module = recorder(pl, lambda module, batch: module.training)
    trainer(pl, max_epochs=4, limit_train_batches=0.5, val_check_interval=1.0).fit(module, train, loader(t(1)))
    assert module.seen == ([True] * (len(train) // 2) + [False]) * 4


def to_meta(self, batch, device, index):
    return BatchMoveMixin.transfer_batch_to_device(self, batch, torch.device("meta"), index)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("hooks", [{}, {f"on_{name}_batch_end": lambda *args: None for name in ("train", "test")}])
def test_no_batch_outlives_its_step(pl, stage, hooks, tmp_path):
    """Off the CPU, since only then is the host batch held for `failed_batch_dir`."""

    class Source:
        def __len__(self):
            return 4

        def __iter__(self):
            return (self.make() for _ in range(4))

        def make(self):
            alive.append(sum(ref() is not None for ref in made + module.seen))
            made.append(weakref.ref(batch := Plain(x=t(2))))
            return batch

    alive, made, attributes = [], [], {"failed_batch_dir": tmp_path, "transfer_batch_to_device": to_meta} | hooks
    module = recorder(pl, lambda module, batch: weakref.ref(batch.x), **attributes)
    run_stage(trainer(pl), stage, module, Source())
    assert [ref() for ref in made + module.seen] == [None] * 8
    # When it draws a batch for evaluation, Lightning itself still holds the host batch before it.
    assert alive == ([0] * 4 if stage == "fit" else [0, 1, 1, 1])


def test_a_checkpoint_loads_without_batchmove(pl, tmp_path):
    (used := trainer(pl)).fit(recorder(pl, batch_mover=bm.Mover()), bm.TorchtextLoader(bucket(text_dataset())))
    used.save_checkpoint(path := tmp_path / "model.ckpt")
    script = "import sys, torch; sys.modules['batchmove'] = None; print(torch.load(sys.argv[1], weights_only=True))"
    assert "TorchtextLoader" in run("-c", script, path)


def test_torchtext_objects_deep_in_a_submodule_survive_copying(pl):
    module = recorder(pl)
    module.encoder = torch.nn.Linear(1, 1)
    module.encoder.config = Plain(splits=[("train", text_dataset())])
    assert len(copy.deepcopy(module).encoder.config.splits[0][1]) == 23


def test_the_rules_hold_under_the_tuner(pl, tmp_path):
    module = recorder(pl, lambda module, batch: batch.x.dtype, lr=0.1)
    tuner = importlib.import_module(f"{pl.__name__}.tuner").Tuner(
        trainer(pl, precision="64-true", default_root_dir=tmp_path)
    )
    tuner.lr_find(module, loader(*[Frozen(t(2))] * 3), num_training=3, update_attr=False)
    assert set(module.seen) == {torch.float64}


class Holder(BatchMoveMixin):
    pass


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda obj: pickle.loads(pickle.dumps(obj))])
@pytest.mark.parametrize("make", [lambda: bucket(text_dataset()), lambda: data.BPTTIterator(stream_dataset(), 4, 5)])
@pytest.mark.parametrize("drawn", [0, 2])
def test_a_pass_over_an_iterator_goes_on_where_it_was(duplicate, make, drawn):
    owner = Holder()
    owner.batches = iter(make())
    for _ in range(drawn):
        next(owner.batches)
    assert_same(list(duplicate(duplicate(owner)).batches), list(owner.batches))


def test_the_trainers_own_callbacks_keep_their_ends_of_the_list(pl, tmp_path):
    ends = [pl.Callback(), pl.callbacks.ModelCheckpoint(tmp_path)]
    module = recorder(pl, lambda module, batch: [module.trainer.callbacks[n] for n in (0, -1)])
    used = trainer(pl, callbacks=list(ends), enable_checkpointing=True)
    assert run_stage(used, "fit", module, loader(t(1))) == [ends] and used.callbacks == ends


def test_a_datamodule_can_be_copied_with_its_trainer_in_the_middle_of_a_run(pl):
    module = recorder(pl, lambda module, batch: copy.deepcopy(module.trainer.datamodule).trainer)
    (copied,) = run_stage(trainer(pl, precision="64-true"), "validate", module, datamodule=datamodule(pl, **VALIDATES))
    assert not [value for value in vars(copied.strategy).values() if "batchmove" in type(value).__module__]


VALIDATES = {"val_dataloader": lambda self: loader(t(1))}


def test_a_run_whose_teardown_was_skipped_leaves_nothing_for_the_next(pl):
    failing = type("Failing", (pl.Callback,), {"on_exception": lambda *args: [][0]})()
    used, module = trainer(pl, callbacks=[failing]), recorder(pl, lambda module, batch: 1 / batch.item())
    with pytest.raises(IndexError):
        used.validate(module, loader(t(1)))
    used.validate(module, loader(t(1) + 1))
    assert used.callbacks == [failing]
