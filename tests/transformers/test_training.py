import itertools
import shutil

import pytest
import torch
from torch.utils.data import WeightedRandomSampler
from transformers import Trainer, TrainerCallback

import batchmove as bm
from batchmove.transformers import BatchMoveTrainerMixin
from tests.helpers import ROOT, notes
from tests.transformers import kit
from tests.transformers.kit import LOADERS, SIZE, assert_resumes_exactly, fit


def shuffled():
    return kit.budget_loader(shuffle=True)


def rows_in(batches):
    return sorted(itertools.chain.from_iterable(batches))


@pytest.mark.parametrize(
    ("kind", "accumulated"), [*itertools.product(LOADERS, [3]), ("token budget", 1), ("stream", 4)]
)
def test_every_checkpoint_resumes_on_the_same_batches_and_ends_on_the_same_bits(kind, accumulated, tmp_path):
    length = {"max_steps": 20 // accumulated} if kind == "stream" else {}
    whole = assert_resumes_exactly(
        tmp_path, lambda: LOADERS[kind](True), gradient_accumulation_steps=accumulated, **length
    )
    assert sorted(list(itertools.chain.from_iterable(whole.model.seen))[: 2 * SIZE]) == sorted([*range(SIZE)] * 2)


@pytest.mark.parametrize("kind", ["token budget", "stream"])
def test_checkpoints_at_the_ends_of_epochs_resume(kind, tmp_path):
    assert_resumes_exactly(tmp_path, lambda: LOADERS[kind](True), save_strategy="epoch", max_steps=20)


def varying():
    return kit.rows_loader(batch_sampler=kit.Varying())


@pytest.mark.parametrize("epochs", [2, 3])
def test_epochs_of_varying_length_are_trained_whole_and_resume(epochs, tmp_path):
    whole = assert_resumes_exactly(tmp_path, varying, num_train_epochs=epochs, gradient_accumulation_steps=2)
    assert rows_in(whole.model.seen) == sorted([*range(SIZE)] * epochs) and whole.state.epoch == epochs


def test_max_steps_is_reached_although_the_epochs_get_shorter(tmp_path):
    class Shrinking(kit.Varying):
        def set_epoch(self, epoch):
            self.epoch = 2 if epoch else 0

    state = fit(tmp_path, lambda: kit.rows_loader(batch_sampler=Shrinking()), max_steps=9, save_strategy="no").state
    assert state.global_step == 9 and state.num_train_epochs < 9


def test_a_part_of_an_epoch_may_be_asked_for(tmp_path):
    assert len(assert_resumes_exactly(tmp_path, lambda: kit.rows_loader(6), num_train_epochs=1.5).model.seen) == 6


@pytest.mark.filterwarnings("ignore:skipped the dataset's row")
@pytest.mark.parametrize(
    "make_loader", [kit.skipping_loader, lambda: kit.budget_loader(sampler=WeightedRandomSampler(kit.LENGTHS, SIZE))]
)
def test_skipping_and_weighted_draws_resume(make_loader, tmp_path):
    assert_resumes_exactly(tmp_path, make_loader, [1, 4, 9])


def test_random_loading_resumes_with_seeded_batches(tmp_path):
    def collate(rows):
        batch = kit.collate(rows)
        return batch | {"input_ids": torch.randint_like(batch["input_ids"], 12)}

    assert_resumes_exactly(tmp_path, lambda: kit.budget_loader(collate_fn=collate, seed_batches=True), [2, 9])


@pytest.mark.parametrize("when", [{"eval_strategy": "steps", "eval_steps": 2}, {"eval_strategy": "epoch"}])
def test_evaluating_between_the_updates_changes_no_resume(when, tmp_path):
    assert_resumes_exactly(tmp_path, lambda: kit.rows_loader(6, shuffle=True), updates=[2, 3, 4], **when)


def test_a_fit_that_max_steps_stopped_goes_on_with_its_epoch(tmp_path):
    first = fit(tmp_path, shuffled, max_steps=3, save_strategy="epoch")
    rest = fit(tmp_path, shuffled, True, seed=1, num_train_epochs=1)
    assert rows_in(first.model.seen + rest.model.seen) == list(range(SIZE))


class EndEpochsEarly(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_epoch_stop = state.global_step in (2, 5)


def test_an_epoch_that_a_callback_ended_is_not_taken_up_again(tmp_path):
    assert_resumes_exactly(tmp_path, shuffled, [1, 2, 3, 5, 6], callbacks=[EndEpochsEarly()], num_train_epochs=3)


class Look(TrainerCallback):
    def on_train_begin(self, args, state, control, train_dataloader, **kwargs):
        with torch.random.fork_rng([]):
            next(iter(train_dataloader))

    on_step_end = on_train_begin


@pytest.mark.parametrize("kind", ["token budget", "Prefetcher", "sized stream"])
def test_a_callback_may_look_at_the_loader(kind, tmp_path):
    whole = assert_resumes_exactly(tmp_path, lambda: LOADERS[kind](True), [2, 9], callbacks=[Look()])
    assert rows_in(whole.model.seen) == sorted([*range(SIZE)] * 2)


def test_a_checkpoint_before_the_optimizers_step_takes_its_batches_again(tmp_path):
    class Preempt(TrainerCallback):
        """As the timer of the Trainer's SIGTERM handler does."""

        def on_substep_end(self, args, state, control, **kwargs):
            jit = next(each for each in stopped.callback_handler.callbacks if hasattr(each, "jit_manager"))
            jit.jit_manager.is_checkpoint_requested = state.global_step == 1

    options = {"gradient_accumulation_steps": 2, "num_train_epochs": 1, "save_strategy": "no"}
    stopped = kit.trainer(tmp_path, shuffled, given={"callbacks": [Preempt()]}, enable_jit_checkpoint=True, **options)
    stopped.train()
    assert len(stopped.model.seen) == 4
    rest = fit(tmp_path, shuffled, tmp_path / "checkpoint-1", **options)
    assert rows_in(stopped.model.seen[:2] + rest.model.seen) == list(range(SIZE))


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1), (2, 5)])
def test_with_another_accumulation_the_epochs_are_still_trained_whole(before, after, tmp_path):
    whole = fit(tmp_path / "whole", shuffled, gradient_accumulation_steps=before)
    for update in (1, 2, 4):
        options = {"gradient_accumulation_steps": after}
        rest = fit(tmp_path / f"rest{update}", shuffled, tmp_path / f"whole/checkpoint-{update}", **options)
        assert rest.model.seen == whole.model.seen[whole.saves[update] :]
        assert rest.state.global_step == rest.state.max_steps
        again = fit(tmp_path / "again", shuffled, tmp_path / f"rest{update}/checkpoint-{update + 1}", **options)
        assert torch.equal(again.model.weight, rest.model.weight)


def test_a_state_from_other_data_is_refused_with_a_cure_that_works(tmp_path):
    fit(tmp_path, shuffled, max_steps=3)
    with pytest.raises(bm.BatchMoveError, match="number of samples") as caught:
        fit(tmp_path, lambda: kit.rows_loader(4, size=20), True)
    assert "ignore_data_skip=True" in notes(caught.value)
    rest = fit(tmp_path, lambda: kit.rows_loader(4, size=20), True, ignore_data_skip=True)
    assert rows_in(rest.model.seen[:5]) == list(range(20))


def test_a_stored_state_of_version_1_resumes(tmp_path):
    """It was saved after two batches, under another seed than this run draws."""
    fit(tmp_path, shuffled, max_steps=2, seed=1)
    shutil.copy(ROOT / "tests/fixtures/trainer-loader-v1.pt", tmp_path / "checkpoint-2/batchmove_loader.pt")
    rest = fit(tmp_path, shuffled, True, seed=1, num_train_epochs=1)
    assert rows_in([[3, 21, 12, 8], [17, 13, 4, 22, 0, 9], *rest.model.seen]) == list(range(SIZE))


def test_a_damaged_state_is_refused(tmp_path):
    fit(tmp_path, shuffled, max_steps=1)
    path = tmp_path / "checkpoint-1/batchmove_loader.pt"
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(bm.BatchMoveError, match="damaged"):
        fit(tmp_path, shuffled, True)


def test_a_checkpoint_without_a_state_resumes_only_between_epochs(tmp_path):
    fit(tmp_path, kit.torchs_loader)
    with pytest.raises(bm.BatchMoveError, match=r"has no batchmove_loader\.pt"):
        fit(tmp_path, lambda: kit.rows_loader(3), tmp_path / "checkpoint-3")
    assert rows_in(fit(tmp_path, lambda: kit.rows_loader(3), tmp_path / "checkpoint-8").model.seen) == list(range(SIZE))


def test_a_dataloader_resumes_as_without_the_mixin(tmp_path):
    whole = fit(tmp_path / "whole", kit.torchs_loader)
    assert fit(tmp_path, kit.torchs_loader, tmp_path / "whole/checkpoint-3").model.seen == whole.model.seen[3:]
    assert not list(tmp_path.glob("**/batchmove_loader.pt"))


def test_a_saved_model_holds_no_state_and_the_loader_is_the_users_again(tmp_path):
    loader = shuffled()
    fit(tmp_path, lambda: loader).save_model(tmp_path / "model")
    assert not (tmp_path / "model/batchmove_loader.pt").exists()
    list(loader)
    assert loader.state_dict()["position"]["epoch"] == 2


def test_the_speed_counts_the_samples_of_a_token_budget(tmp_path):
    log = fit(tmp_path, shuffled, max_steps=2 * len(shuffled()), save_strategy="no").state.log_history[-1]
    samples_in_a_step = log["train_samples_per_second"] / log["train_steps_per_second"]
    assert samples_in_a_step == pytest.approx(SIZE / len(shuffled()), rel=0.05)


def test_the_training_loader_is_not_evaluated_on_in_mid_epoch(tmp_path):
    loader = shuffled()
    with pytest.raises(bm.BatchMoveError, match="Make a new loader"):
        fit(tmp_path, lambda: loader, eval_strategy="steps", eval_steps=2)


def test_the_mixin_must_come_first():
    with pytest.raises(bm.BatchMoveError, match=r"class Late\(BatchMoveTrainerMixin, Trainer\)"):
        type("Late", (Trainer, BatchMoveTrainerMixin), {})


def test_a_trainer_without_the_private_hooks_is_refused(monkeypatch):
    monkeypatch.delattr(Trainer, "_init_training_state")
    with pytest.raises(bm.BatchMoveError, match="_init_training_state"):
        type("Ours", (BatchMoveTrainerMixin, Trainer), {})
