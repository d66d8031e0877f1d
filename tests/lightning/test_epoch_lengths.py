import collections

import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler

import batchmove as bm
from tests.helpers import bucket, text_dataset
from tests.lightning.recorder import Regrouping, recorder, run_stage, trainer
from tests.loaders.dataset.test_epoch_teller import Curriculum

ROWS, EPOCHS = list(range(12)), 6


def varying(seed=0):
    return bm.DatasetLoader(ROWS, batch_sampler=Regrouping(12), seed=seed)


def fit(pl, *loaders, hooks=(), rows=lambda batch: batch.tolist(), **options):
    """The steps of each stage in each epoch, each as its rows."""
    steps = collections.defaultdict(list)

    def look(module, batch):
        steps[module.trainer.state.stage.value, module.current_epoch].append(rows(batch))

    trainer(pl, max_epochs=EPOCHS, **options).fit(recorder(pl, look, **dict(hooks)), *loaders)
    return steps


def flat(steps):
    return sorted(row for rows in steps for row in rows)


@pytest.mark.parametrize("wrap", [lambda loader: loader, bm.Prefetcher])
def test_every_epoch_is_whole_and_is_validated_once(pl, wrap):
    steps = fit(pl, wrap(varying()), wrap(varying(1)), num_sanity_val_steps=2)
    assert len(steps.pop(("sanity_check", 0))) == 2 and len(steps) == 2 * EPOCHS
    assert all(flat(epoch) == ROWS for epoch in steps.values()) and len({*map(len, steps.values())}) > 2


def test_limits_and_intervals_are_of_each_epochs_own_length(pl):
    whole = fit(pl, varying(), varying(1))
    limited = fit(pl, varying(), varying(1), limit_train_batches=0.5, limit_val_batches=4)
    often = fit(pl, varying(), DataLoader(range(1)), val_check_interval=0.5)
    for epoch in range(EPOCHS):
        length = len(training := whole["train", epoch])
        assert limited["train", epoch] == training[: length // 2]
        assert limited["validate", epoch] == whole["validate", epoch][:4]
        assert len(often["validate", epoch]) == length // (length // 2)


def test_the_last_accumulated_batches_of_each_epoch_are_learnt_from(pl):
    def on_train_epoch_end(self):
        assert self.global_step == sum(-(-count // 5) for count in counts.values())

    def on_train_batch_end(self, *arguments):
        counts[self.current_epoch] += 1

    counts, hooks = collections.Counter(), {"on_train_epoch_end": on_train_epoch_end}
    fit(pl, varying(), hooks=hooks | {"on_train_batch_end": on_train_batch_end}, accumulate_grad_batches=5)
    assert len(set(counts.values())) > 2


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_each_of_several_runs_is_whole(pl, stage):
    loaders = [varying(), varying(1)]
    for _ in range(4):
        assert flat(run_stage(trainer(pl), stage, recorder(pl, lambda _, x: x.tolist()), loaders)) == sorted(ROWS * 2)


def test_a_hook_may_change_the_sampler_as_the_epoch_starts(pl):
    def on_train_epoch_start(self):
        sampler._num_samples = 3 + 2 * self.current_epoch

    sampler = RandomSampler(ROWS, replacement=True)
    steps = fit(pl, bm.DatasetLoader(ROWS, 2, sampler=sampler), hooks={"on_train_epoch_start": on_train_epoch_start})
    assert [len(flat(steps["train", epoch])) for epoch in range(EPOCHS)] == [3, 5, 7, 9, 11, 13]


@pytest.mark.parametrize("kind", ["dataset", "torchtext"])
def test_data_that_grows_between_epochs_is_not_cut_at_its_first_length(pl, kind):
    if kind == "dataset":
        every, loader = ROWS, bm.DatasetLoader(samples := ROWS[:2], 1)
    else:
        dataset = text_dataset(12)
        every, dataset.examples = dataset.examples, (samples := dataset.examples[:2])
        loader = bm.TorchtextLoader(bucket(dataset, 1), transform=lambda batch: batch.row)
    steps = fit(pl, loader, hooks={"on_train_epoch_end": lambda self: samples.append(every[len(samples)])})
    assert [flat(steps["train", epoch]) for epoch in range(EPOCHS)] == [ROWS[: 2 + epoch] for epoch in range(EPOCHS)]


def test_the_longest_of_combined_loaders_decides_each_epoch(pl):
    alone = fit(pl, varying())
    combined = fit(pl, [varying(), DataLoader(torch.arange(5))], rows=lambda batch: batch[0].tolist())
    assert [*map(len, combined.values())] == [max(5, len(steps)) for steps in alone.values()]


def test_a_dataset_may_change_its_length_with_the_epoch(pl):
    sizes = [8, 12, 6, 16, 4, 10]
    steps = fit(pl, *(bm.DatasetLoader(Curriculum(sizes), 2, shuffle=True) for _ in range(2)))
    for stage in ("train", "validate"):
        assert [flat(steps[stage, epoch]) for epoch in range(EPOCHS)] == [
            list(range(100 * epoch, 100 * epoch + size)) for epoch, size in enumerate(sizes)
        ]
