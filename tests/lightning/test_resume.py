import contextlib

import pytest
import torch
from torch.utils.data import DataLoader

import batchmove as bm
from tests.lightning.recorder import recorder, trainer
from tests.loaders.resumable import LOADERS, Seekable, identify


def fit(pl, kind, ckpt_path=None, mixin=True, val=None, **options):
    module = recorder(pl, lambda module, batch: identify(batch) if module.training else None, mixin)
    used = trainer(pl, **{"max_epochs": 3} | options)
    used.fit(module, LOADERS[kind](), val, ckpt_path=ckpt_path)
    return used, [batch for batch in module.seen if batch is not None]


def saver(pl, directory, hook):
    """Saves at every call of the hook, under the number of steps so far."""

    def save(self, trainer, *args):
        trainer.save_checkpoint(directory / f"{trainer.global_step}.ckpt")

    return type("Saver", (pl.Callback,), {hook: save})()


@pytest.fixture
def pl():
    """Resuming takes many runs, and the two packages share this code."""
    import pytorch_lightning

    return pytorch_lightning


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("mixin", [True, False])
def test_epochs_are_those_of_a_plain_loop(pl, kind, mixin):
    loader = LOADERS[kind]()
    wanted = [identify(batch) for _ in range(3) for batch in loader]
    assert fit(pl, kind, mixin=mixin)[1] == wanted


@pytest.mark.parametrize("kind", ["bucket", "token budget", "stream"])
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"])
@pytest.mark.parametrize(
    "options",
    [{}, {"max_epochs": -1, "max_steps": 17}, {"limit_train_batches": 4}, {"limit_train_batches": 4, "max_steps": 11}],
    ids=str,
)
def test_every_checkpoint_resumes_exactly(pl, kind, hook, options, tmp_path):
    options = options | {"val": LOADERS["bucket"](), "limit_val_batches": 1, "val_check_interval": 2}
    _, whole = fit(pl, kind, callbacks=[saver(pl, tmp_path, hook)], **options)
    for path in sorted(tmp_path.glob("*.ckpt")):
        assert fit(pl, kind, path, **options)[1] == whole[int(path.stem) :], path.name


@pytest.mark.parametrize("kind", ["bucket", "stream"])
@pytest.mark.parametrize("stops", [(4, 9), (6, 12), (8, 9)], ids=str)
def test_resuming_after_fit_more_than_once(pl, kind, stops, tmp_path):
    _, whole = fit(pl, kind, max_epochs=-1, max_steps=20)
    seen, path = [], None
    for stop in (*stops, 20):
        used, batches = fit(pl, kind, path, max_epochs=-1, max_steps=stop)
        used.save_checkpoint(path := tmp_path / f"{stop}.ckpt")
        seen += batches
    assert seen == whole


@pytest.mark.parametrize("kind", ["bucket", "stream"])
def test_more_epochs_after_fit(pl, kind, tmp_path):
    used, first = fit(pl, kind, max_epochs=1)
    used.save_checkpoint(tmp_path / "last.ckpt")
    assert first + fit(pl, kind, tmp_path / "last.ckpt")[1] == fit(pl, kind)[1]


@pytest.mark.parametrize("options", [{}, {"max_epochs": -1, "max_steps": 17}], ids=str)
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end"])
def test_a_sized_loader_resumes_without_the_mixin_too(pl, hook, options, tmp_path):
    _, whole = fit(pl, "bucket", mixin=False, callbacks=[saver(pl, tmp_path, hook)], **options)
    for path in sorted(tmp_path.glob("*.ckpt")):
        assert fit(pl, "bucket", path, mixin=False, **options)[1] == whole[int(path.stem) :], path.name


@pytest.mark.parametrize("kind", ["bucket", "stream"])
def test_reloading_the_loader_each_epoch(pl, kind):
    module = recorder(pl, lambda module, batch: identify(batch), train_dataloader=lambda self: LOADERS[kind]())
    trainer(pl, max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(module)
    assert module.seen == fit(pl, kind)[1]


def schedule(self):
    assert self.trainer.estimated_stepping_batches
    return torch.optim.SGD(self.parameters(), lr=0.1)


def peek(self, *args):
    next(iter(self.trainer.train_dataloader))


@pytest.mark.parametrize("kind", ["bucket", "stream"])
@pytest.mark.parametrize(
    "hooks",
    [
        {"configure_optimizers": schedule},
        {"on_train_start": peek},
        {"on_train_start": lambda self: sum(1 for _ in self.trainer.train_dataloader)},
        {"on_train_epoch_start": peek},
        {"on_before_zero_grad": peek},
    ],
    ids=["schedule", "peek first", "look through", "peek each epoch", "peek each step"],
)
def test_hooks_that_touch_the_loader_disturb_neither_the_order_nor_resuming(pl, kind, hooks, tmp_path):
    def run(path=None, **options):
        module = recorder(pl, lambda module, batch: identify(batch), **hooks)
        trainer(pl, max_epochs=2, **options).fit(module, LOADERS[kind](), ckpt_path=path)
        return module.seen

    whole = run(callbacks=[saver(pl, tmp_path, "on_train_batch_end")])
    assert whole == fit(pl, kind, max_epochs=2)[1]
    for path in tmp_path.glob("*.ckpt"):
        assert run(path) == whole[int(path.stem) :], path.name


def test_overfit_batches_repeats_the_same_batches(pl):
    seen = fit(pl, "bucket", overfit_batches=2)[1]
    assert seen == seen[:2] * 3


def fit_on(pl, loader, ckpt_path=None, look=lambda module, batch: identify(batch), hooks=None, **options):
    module = recorder(pl, look, **hooks or {})
    (used := trainer(pl, **{"max_epochs": 2} | options)).fit(module, loader, ckpt_path=ckpt_path)
    return used, module.seen


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1), (1, 4)])
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_batch_start"])
def test_on_another_world_size_each_sample_is_trained_once_and_the_epoch_ends_in_time(
    pl, before, after, step, hook, tmp_path
):
    def run(rank, size, *arguments, **options):
        loader = bm.DatasetLoader(range(17), 2, shuffle=True, rank=rank, world_size=size)
        return fit_on(pl, loader, *arguments, look=look, max_epochs=1, **options)[1]

    def look(module, batch):
        return identify(batch), module.trainer.is_last_batch

    seen = [
        batch for rank in range(before) for batch in run(rank, before, callbacks=[saver(pl, tmp_path, hook)])[:step]
    ]
    for rank in range(after):
        seen += (rest := run(rank, after, tmp_path / f"{step}.ckpt"))
        assert [is_last for _, is_last in rest] == [False] * (len(rest) - 1) + [True]
    assert sorted(row for rows, _ in seen for row in rows) == list(range(17))


def test_the_saved_seed_goes_on_after_a_whole_epoch_too(pl, tmp_path):
    def loader():
        return bm.DatasetLoader(range(9), 2, shuffle=True)

    pl.seed_everything(5)
    whole = fit_on(pl, loader(), callbacks=[saver(pl, tmp_path, "on_train_epoch_end")])[1]
    pl.seed_everything(6)
    assert fit_on(pl, loader(), tmp_path / "5.ckpt")[1] == whole[5:]


def test_a_counted_epoch_may_be_followed_by_other_data(pl, tmp_path):
    for name, limit in {"whole": {"max_epochs": 1}, "short": {"max_steps": 2}}.items():
        fit_on(pl, LOADERS["dataset"](), **limit)[0].save_checkpoint(tmp_path / f"{name}.ckpt")
    assert fit_on(pl, bm.DatasetLoader(range(2), 2), tmp_path / "whole.ckpt")[1] == [[0, 1]]
    with pytest.raises(bm.BatchMoveError, match="number of samples"):
        fit_on(pl, bm.DatasetLoader(range(2), 2), tmp_path / "short.ckpt")
    with pytest.raises(bm.BatchMoveError, match="random split"):
        fit_on(pl, bm.DatasetLoader(range(22, -1, -1), 4, shuffle=True), tmp_path / "whole.ckpt")


def test_other_data_in_mid_epoch_is_refused(pl, tmp_path):
    fit_on(pl, LOADERS["dataset"](), callbacks=[saver(pl, tmp_path, "on_train_batch_end")])
    with pytest.raises(bm.BatchMoveError, match="number of samples"):
        fit_on(pl, bm.DatasetLoader(range(2), 2), tmp_path / "2.ckpt")


@pytest.mark.parametrize("kind", ["dataset", "stream"])
@pytest.mark.parametrize("draws", [1, 2])
def test_a_step_that_draws_its_own_batches_resumes(pl, kind, draws, tmp_path):
    def training_step(self, dataloader_iter):
        self.seen += [identify(next(dataloader_iter)[0]) for _ in range(draws)]
        return self.weight.sum()

    hooks = {"training_step": training_step}
    whole = fit_on(pl, LOADERS[kind](), hooks=hooks, callbacks=[saver(pl, tmp_path, "on_train_batch_end")])[1]
    for path in tmp_path.glob("*.ckpt"):
        assert fit_on(pl, LOADERS[kind](), path, hooks=hooks)[1] == whole[draws * int(path.stem) :], path.name


def test_a_stream_with_a_state_reads_only_what_is_left_though_lightning_reads_ahead(pl, tmp_path):
    whole = fit_on(pl, bm.IterableLoader(Seekable()), callbacks=[saver(pl, tmp_path, "on_train_batch_end")])[1]
    assert fit_on(pl, loader := bm.IterableLoader(Seekable()), tmp_path / "9.ckpt")[1] == whole[9:]
    assert loader.source.made == 3 + 1


def test_epoch_hooks_and_logged_steps_go_on_after_an_epochs_last_step(pl, tmp_path):
    hooks = {
        "on_train_epoch_start": lambda self: self.seen.append(self.trainer.fit_loop.epoch_loop._batches_that_stepped)
    }
    whole = fit_on(pl, LOADERS["dataset"](), hooks=hooks, callbacks=[saver(pl, tmp_path, "on_train_batch_end")])[1]
    assert fit_on(pl, LOADERS["dataset"](), tmp_path / "6.ckpt", hooks=hooks)[1] == whole[7:]


def reloading(make):
    return {"train_dataloader": lambda module: make(module.current_epoch)}


RELOADED = {
    "no seed": lambda epoch: bm.DatasetLoader(range(6), 2, shuffle=True),
    "a seed for each epoch": lambda epoch: bm.DatasetLoader(range(6), 2, shuffle=True, seed=epoch),
    "a dataset that grows": lambda epoch: bm.DatasetLoader(range(4 + epoch), 2, shuffle=True),
    "a stream that grows": lambda epoch: bm.IterableLoader(lambda: iter(torch.randperm(4 + epoch).split(2))),
}


@pytest.mark.parametrize("kind", RELOADED)
@pytest.mark.parametrize("every", [1, 2])
def test_reloaded_loaders_resume_in_the_unbroken_order(pl, kind, every, tmp_path):
    options = {"hooks": reloading(RELOADED[kind]), "max_epochs": 5, "reload_dataloaders_every_n_epochs": every}
    whole = fit_on(pl, None, callbacks=[saver(pl, tmp_path, "on_train_batch_end")], **options)[1]
    for path in tmp_path.glob("*.ckpt"):
        assert fit_on(pl, None, path, **options)[1] == whole[int(path.stem) :], path.name


@pytest.mark.parametrize("kind", ["dataset", "stream", "shuffled DataLoader"])
def test_batches_that_were_only_accumulated_are_trained_again(pl, kind, tmp_path):
    class Saver(pl.Callback):
        def on_train_batch_end(self, trainer, module, *arguments):
            trainer.save_checkpoint(tmp_path / f"{len(module.seen)}.ckpt")

    whole = fit_on(pl, LOADERS[kind](), callbacks=[Saver()], accumulate_grad_batches=4)[1]
    for done, learnt in {1: 0, 3: 0, 4: 4, 5: 4, 6: 6, 7: 6, 11: 10}.items():
        assert fit_on(pl, LOADERS[kind](), tmp_path / f"{done}.ckpt", accumulate_grad_batches=4)[1] == whole[learnt:]


@pytest.mark.parametrize("finder", ["scale_batch_size", "lr_find", "BatchSizeFinder", "LearningRateFinder"])
@pytest.mark.parametrize("make", [bm.DatasetLoader, lambda *args: bm.IterableLoader(DataLoader(*args))])
def test_a_fit_after_a_finder_trains_whole_epochs(pl, finder, make, tmp_path, quick_collections):
    def look(module, batch):
        if len(batch) > 8:
            raise RuntimeError("CUDA out of memory.")
        return identify(batch)

    hooks = {"train_dataloader": lambda self: make(range(32), self.batch_size), "configure_optimizers": schedule}
    hooks["val_dataloader"] = lambda self: []
    module = recorder(pl, look, batch_size=4, lr=0.1, on_train_start=lambda self: self.seen.clear(), **hooks)
    settings = {"init_val": 8, "steps_per_trial": 1} if "size" in finder.lower() else {}
    settings |= {"lr_find": {"num_training": 13}, "LearningRateFinder": {"num_training_steps": 13}}.get(finder, {})
    callbacks = [getattr(pl.callbacks, finder)(**settings)] if finder.endswith("Finder") else []
    used = trainer(pl, max_epochs=2, default_root_dir=tmp_path, callbacks=callbacks)
    if not callbacks:
        getattr(pl.tuner.Tuner(used), finder)(module, **settings)
    used.fit(module)
    assert [row for batch in module.seen for row in batch] == [*range(32)] * 2


class Killed(Exception):
    pass


def stopped_without_the_mixin(pl, kind, stop, steps, path, **options):
    def look(module, batch):
        if stop == "exception" and len(module.seen) == steps:
            raise Killed
        return identify(batch)

    class Saver(pl.Callback):
        def on_exception(self, trainer, *arguments):
            trainer.save_checkpoint(path)

        def on_train_batch_end(self, trainer, *arguments):
            if stop == "batch end" and trainer.global_step == steps:
                trainer.save_checkpoint(path)

    module = recorder(pl, look, mixin=False)
    used = trainer(pl, callbacks=[Saver()], **options | ({"max_steps": steps} if stop == "max_steps" else {}))
    with contextlib.suppress(Killed):
        used.fit(module, LOADERS[kind]())
    if stop == "max_steps":
        used.save_checkpoint(path)


@pytest.mark.parametrize("kind", ["dataset", "stream"])
@pytest.mark.parametrize(
    ("stop", "steps", "options", "is_refused"),
    [
        ("exception", 2, {}, True),
        ("exception", 5, {}, True),
        ("max_steps", 8, {"max_steps": 99}, True),
        ("batch end", 4, {"limit_train_batches": 4}, True),
        ("batch end", 8, {"limit_train_batches": 4}, False),  # by then the loader has seen where an epoch ends
    ],
    ids=str,
)
def test_without_the_mixin_a_resume_is_exact_or_names_it(pl, kind, stop, steps, options, is_refused, tmp_path):
    stopped_without_the_mixin(pl, kind, stop, steps, path := tmp_path / "stop.ckpt", max_epochs=3, **options)
    if is_refused:
        with pytest.raises(bm.BatchMoveError, match="BatchMoveMixin"):
            fit(pl, kind, path, mixin=False, **options)
    assert fit(pl, kind, path, mixin=is_refused, **options)[1] == fit(pl, kind, **options)[1][steps:]
