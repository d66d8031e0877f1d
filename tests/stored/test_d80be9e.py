"""What d80be9e stored under its defaults must load, and go on from the right batch.

Its states from two ranks are resumed in tests/scripts/sharing_sources.py.
"""

import json
import pickle

import pytest
import torch

import batchmove as bm
from tests.helpers import ROOT, Frozen, assert_same, t, torchrun
from tests.loaders.resumable import identify
from tests.stored import on_two_ranks

STORED = ROOT / "tests/fixtures/d80be9e"


def load(name):
    return pickle.loads((STORED / f"{name}.pkl").read_bytes())


@pytest.mark.parametrize("name", on_two_ranks.LOADERS)
def test_a_pickled_loader_gives_what_it_gave_then(name):
    for loader in (load(name), pickle.loads(pickle.dumps(load(name)))):
        batches = [list(map(identify, loader)) for _ in range(2)]
        assert batches == json.loads((STORED / "batches.json").read_text())[name]


@pytest.mark.parametrize("name", on_two_ranks.OTHERS)
def test_every_other_pickle_loads_and_can_be_stored_again(name):
    assert type(pickle.loads(pickle.dumps(load(name)))) is type(on_two_ranks.OTHERS[name]())


def test_rules_and_a_saved_batch_are_as_they_were():
    assert load("ragged") == on_two_ranks.OTHERS["ragged"]()
    batch = {"x": t(4), "names": list("abcd"), "boxes": t(5), "index": torch.tensor([0, 0, 1, 2, 3])}
    assert [len(shard["boxes"]) for shard in load("used-mover").split(batch, 2)] == [3, 2]
    assert_same(bm.load_batch(STORED / "batch.pt", trust=True), {"x": t(2, 3), "frozen": Frozen(t(2), "text")})


def test_checkpoints_from_two_ranks_resume():
    output = torchrun(2, "tests/scripts/resuming_d80be9e.py")
    assert "rank 0 is done" in output and "rank 1 is done" in output
