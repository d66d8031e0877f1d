"""Each row is a trainer's calls, in order, on a loader with three batches an epoch.

`iter` begins an iteration, `3` announces that label, and `1.2` draws a batch that must be step 2 of epoch 1.
`end` draws and must find the iteration over. `=1.2` checks that a state would resume at step 2 of epoch 1.
`load:1.2` loads such a state, saved under the label 1 (with `!`, after the end was seen), and
 `set:1` calls `set_epoch`.
"""

import contextlib

import pytest

import batchmove as bm
from batchmove._epochs.trainer_epochs import Phase, Progress
from batchmove._loaders.base import tracker_of


class Steps:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([f"{self.epoch}.{step}" for step in range(3)])


def play(loader, calls, more=None):
    batches = None
    for call in calls.split():
        word, _, argument = call.partition(":")
        if call == "iter":
            batches = iter(loader)
        elif call == "end":
            assert next(batches, None) is None
        elif call.isdecimal():
            loader.sampler.set_epoch(int(call))
        elif word == "set":
            loader.set_epoch(int(argument))
        elif word == "load":
            epoch, step = map(int, argument.rstrip("!").split("."))
            state = bm.IterableLoader(Steps()).state_dict()
            state["position"] |= {"epoch": epoch, "step": step, "label": epoch, "finished": "!" in call}
            loader.load_state_dict(state)
        elif call.startswith("="):
            assert "={epoch}.{step}".format(**loader.state_dict()["position"]) == call
        elif call[0].isdecimal():
            assert next(batches) == call
        else:
            more[word](argument)


ANNOUNCED = {
    "a plain loop": ("iter 0.0 0.1 0.2 end iter 1.0 =1.1 iter 2.0", Phase.SILENT),
    "a chosen epoch": ("set:4 iter 4.0 iter 5.0 set:4 iter 4.0", Phase.IN_STEP),
    "a resume": ("load:1.2 =1.2 iter 1.2 end iter 2.0", Phase.SILENT),
    "a resume with no rest": ("load:1.3 iter 2.0", Phase.SILENT),
    "a resume with no rest, which is asked for": ("load:1.3 set:1 iter end iter 2.0", Phase.IN_STEP),
    "a resume that is overruled": ("load:1.2 set:0 iter 0.0", Phase.IN_STEP),
    "labels": ("iter 0 0.0 1 iter 1.0 1 iter 1.0", Phase.IN_STEP),
    "one batch ahead": ("iter 0.0 0 =0.0 0.1 =0.1 0.2 end =0.3", Phase.DREW_FIRST),
    "one batch ahead, begun again": ("iter 0.0 2 iter 2.0 =2.0", Phase.IN_STEP),
    "a resume under the saved label": ("load:1.1 iter 1 1.1 1.2 2 iter 2.0", Phase.IN_STEP),
    "the next label, with no rest": ("load:1.3! iter 2 2.0", Phase.ROLLED_OVER),
    "and no lag from it": ("load:1.3! iter 2 2.0 2.1 3 iter 3.0", Phase.IN_STEP),
    "an epoch that is ended after one step": ("load:1.3! iter 2 2.0 3 iter 2.1 2.2 4 iter 3.0", Phase.IN_STEP),
    "a resume one batch ahead": ("load:1.1 iter 1.1 1 =1.1 1.2 end 2 iter 2.0", Phase.IN_STEP),
}


@pytest.mark.parametrize("name", ANNOUNCED)
def test_a_trainer_that_only_announces(name):
    calls, phase = ANNOUNCED[name]
    play(loader := bm.IterableLoader(Steps()), calls)
    assert tracker_of(loader).epochs.phase is phase


@pytest.mark.parametrize("calls", ["load:1.1 iter 2", "load:1.1 iter 1.1 2"])
def test_a_resume_under_the_next_label_with_a_rest_is_refused(calls):
    with pytest.raises(bm.BatchMoveError, match="BatchMoveMixin"):
        play(bm.IterableLoader(Steps()), calls)


# `start:2` starts the steps at the trainer's batch 2, and `again` does so with a new iteration. `trained` ends a step.
# `peek:1.0` is a hook's look at the loader, and `release` ends the run.
FOLLOWED = {
    "a batch counts once it is trained": "start:0 iter 0.0 0.1 =0.0 trained =0.1 0.2 end =0.1 trained =0.2",
    "labels": "start:0 iter 0.0 trained 1 =1.0 start:0 iter 1.0 trained =1.1",
    "peeks": "peek:0.0 start:0 iter 0.0 peek:0.0 0.1 0.2 end peek:0.0 trained =0.1",
    "a dropped iteration": "iter 0.0 again:0.0 trained =0.1",
    "cycling": "start:0 iter 0.0 0.1 0.2 end iter 1.0 trained trained trained =0.3 trained =1.1 1 start:0 iter 1.0",
    "a resume": "load:0.2 start:2 iter 0.2 =0.2 trained =0.3",
    "a state of the user's": "load:4.1 start:0 iter 4.1 1 start:0 iter 5.0",
    "a chosen epoch": "set:7 start:0 iter 7.0 trained =7.1",
    "after the run": "start:0 iter 0.0 0.1 trained release =0.1 iter 1.0",
}


class Trainer:
    trained, is_in_hook = 0, False

    def progress(self, label):
        return Progress(self.trained, self.trained, False, 0)

    def steps_finished(self):
        return self.trained

    def is_drawing(self):
        return not self.is_in_hook


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_trainer_that_is_followed(name):
    loader, trainer = bm.IterableLoader(Steps()), Trainer()
    epochs = tracker_of(loader).follow(trainer, repeats_first_epoch=False)

    def start(first, then=contextlib.nullcontext):
        trainer.trained = int(first)
        with epochs.starting(int(first)):
            then()

    def peek(wanted):
        trainer.is_in_hook = True
        play(loader, f"iter {wanted}")
        trainer.is_in_hook = False

    more = {
        "start": start,
        "again": lambda wanted: start(0, lambda: play(loader, f"iter {wanted}")),
        "peek": peek,
        "trained": lambda _: setattr(trainer, "trained", trainer.trained + 1),
        "release": lambda _: tracker_of(loader).release(),
    }
    play(loader, FOLLOWED[name], more)


def test_reading_aside_leaves_a_loaded_state_alone():
    play(loader := bm.IterableLoader(Steps()), "load:1.2")
    with tracker_of(loader).aside():
        play(loader, "iter 1.0 1.1 iter 1.0 =1.2")
    play(loader, "iter 1.2 end")
