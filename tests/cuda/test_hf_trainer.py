"""`batch_mover`'s rules under the Hugging Face Trainer, where accelerate, DDP and FSDP would each move the batch."""

import pytest

import batchmove as bm
from tests.cuda.scripts import hf_trainer
from tests.drycuda import processes


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return processes.reports_of(hf_trainer, tmp_path_factory.mktemp("ranks"), HF_HUB_OFFLINE="1")


@pytest.mark.parametrize("run", ["DDP", "DDP, with the Trainer's loaders", "not dispatched", "FSDP2"])
def test_the_rules_hold(ranks, run):
    for number, rank in enumerate(ranks):
        seen = [f"x on cuda:{number}, times torch.float32, lengths on cpu"]
        assert rank[run] == {"seen": seen, "times": [1001] * 5, "labels": list(range(5))}


def test_batches_that_accelerate_dispatches_are_refused(ranks):
    assert all("dispatch_batches" in rank["dispatched"] for rank in ranks)


def test_several_cards_in_one_process_are_refused(tmp_path):
    arguments = hf_trainer.TrainingArguments(str(tmp_path), disable_tqdm=True)
    with pytest.raises(bm.BatchMoveError, match="one process for each card"):
        hf_trainer.OurLoaders(hf_trainer.Model(2, 2), arguments).predict(hf_trainer.ROWS)
