import pytest
import torch

from tests.lightning.recorder import recorder, trainer
from tests.loaders.resumable import LOADERS, identify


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
