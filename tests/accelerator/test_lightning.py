import pytest
import pytorch_lightning as pl
import torch

import batchmove as bm
from tests.accelerator.device import DEVICE
from tests.accelerator.lightning_support import trainer
from tests.helpers import Frozen, Plain, assert_same, bucket, t, text_dataset
from tests.lightning.recorder import STAGES, Regrouping, recorder, run_stage
from tests.lightning.test_resume import saver, schedule
from tests.loaders.resumable import LOADERS, identify


class Source:
    """Notes how far it has been read."""

    def __init__(self, offset=0):
        self.drawn, self.offset = 0, offset

    def __len__(self):
        return 5

    def __iter__(self):
        for self.drawn in range(1, 6):
            yield Frozen(t(3) + self.drawn + self.offset, t(2))


@pytest.mark.parametrize("stage", STAGES)
def test_prefetch_in_every_stage(stage):
    source, mover = Source(), bm.Mover(keep=["y"])
    module = recorder(pl, lambda _, b: (source.drawn, b.x.clone(), b.y), prefetch_depth=2, batch_mover=mover)
    drawn, xs, ys = zip(*run_stage(trainer(pl, precision="64-true"), stage, module, source), strict=True)
    assert drawn == (3, 4, 5, 5, 5) and xs[0].device == DEVICE and ys[0].is_cpu
    assert_same(xs, tuple(t(3).double() + n for n in range(1, 6)))


def test_prefetch_with_combined_loaders_starts_patterns_at_the_whole_batch():
    module = recorder(pl, prefetch_depth=1, batch_mover=bm.Mover(keep=["b.y"]))
    seen = run_stage(trainer(pl), "fit", module, {"a": Source(), "b": Source(10)})
    assert all(batch["a"].y.device == DEVICE and batch["b"].y.is_cpu for batch in seen)
    assert_same([batch["b"].x for batch in seen], [t(3) + n for n in range(11, 16)])


@pytest.mark.parametrize("sized", [True, False])
def test_prefetch_calls_a_users_to_once(sized):
    class Counting(Plain):
        def to(self, device):
            return Counting(x=self.x.to(device), calls=self.calls + 1)

    batches = [[Counting(x=t(1), calls=0)] for _ in range(4)]
    loader = bm.IterableLoader(batches if sized else lambda: batches)
    seen = run_stage(trainer(pl, max_epochs=2, limit_train_batches=3), "fit", recorder(pl, prefetch_depth=2), loader)
    assert [batch[0].calls for batch in seen] == [1] * 6


def test_prefetch_gives_way_to_a_hook_that_needs_the_host_batch():
    def hook(self, batch, index):
        assert batch.x.is_cpu
        return batch

    with pytest.warns(bm.BatchMoveWarning, match="prefetch_depth is ignored"):
        module = recorder(pl, prefetch_depth=2, on_before_batch_transfer=hook)
        assert len(run_stage(trainer(pl), "fit", module, Source())) == 5


@pytest.mark.parametrize("kind", ["bucket", "stream"])
def test_resuming_with_prefetch_is_exact(kind, tmp_path):
    def fit(path=None, **options):
        module = recorder(pl, lambda _, batch: identify(batch), prefetch_depth=2)
        return run_stage(trainer(pl, max_epochs=2, **options), "fit", module, LOADERS[kind](), ckpt_path=path)

    whole = fit(callbacks=[saver(pl, tmp_path, "on_train_batch_end")])
    for path in tmp_path.glob("*.ckpt"):
        assert fit(path) == whole[int(path.stem) :], path.name


def test_prefetch_when_the_optimizer_asks_for_the_number_of_steps():
    source = Source()
    module = recorder(pl, lambda _, batch: source.drawn, prefetch_depth=2, configure_optimizers=schedule)
    assert run_stage(trainer(pl), "fit", module, source) == [3, 4, 5, 5, 5]


@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize("wrap", [lambda iterator: iterator, bm.TorchtextLoader, bm.IterableLoader])
def test_a_torchtext_iterators_own_device_does_not_defeat_keep(wrap, depth):
    iterator = bucket(text_dataset(), device=DEVICE)
    module = recorder(pl, prefetch_depth=depth, batch_mover=bm.Mover(keep=["text.1"]))
    seen = run_stage(trainer(pl), "fit", module, loader := wrap(iterator))
    assert {(batch.text[0].device, batch.text[1].is_cpu) for batch in seen} == {(DEVICE, True)}
    assert next(iter(loader)).text[1].device == DEVICE


def test_a_function_does_not_run_again_behind_the_users_own_prefetcher(registry):
    registry.register(Plain, lambda pixels, device: Plain(x=pixels.x.to(device) / 2))
    mover = bm.Mover(registry=registry)
    batches = bm.Prefetcher(bm.IterableLoader([Plain(x=torch.tensor([8.0]))] * 3), DEVICE, mover=mover)
    module = recorder(pl, lambda module, batch: batch.x.cpu().item(), batch_mover=mover)
    assert run_stage(trainer(pl), "test", module, batches) == [4] * 3


def test_a_rule_that_a_hook_brings_to_bear_only_after_prefetching_has_cast_is_an_error():
    def rename(self, batch, device, index):
        return super(type(self), self).transfer_batch_to_device({"time": batch["t"]}, device, index)

    module = recorder(pl, transfer_batch_to_device=rename, batch_mover={"dtype": {"time": None}}, prefetch_depth=2)
    with (
        pytest.warns(bm.BatchMoveWarning, match="matches nothing"),
        pytest.raises(bm.BatchMoveError, match="rule for 'time' in batch_mover cannot be obeyed"),
    ):
        trainer(pl, precision="bf16-true").test(module, bm.IterableLoader([{"t": t(2).double()}]))


def test_prefetch_reads_all_of_epochs_that_differ_in_length():
    module = recorder(pl, lambda module, batch: batch.tolist(), prefetch_depth=2)
    loaders = [bm.DatasetLoader(range(12), batch_sampler=Regrouping(12), seed=seed) for seed in (0, 1)]
    trainer(pl, max_epochs=6).fit(module, *loaders)
    assert sorted(row for rows in module.seen for row in rows) == sorted([*range(12)] * 12)
