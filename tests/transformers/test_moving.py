"""What the CPU can show. tests/cuda/test_hf_trainer.py has the rules on cards, behind DDP and FSDP."""

import collections

import pytest
import torch

import batchmove as bm
from tests.helpers import Frozen
from tests.transformers import kit


class Noting(torch.nn.Linear):
    def forward(self, record, counts, labels=None):
        self.got = record, counts
        return {"loss": self.weight.sum(), "logits": record.x}


def batch():
    return {"record": Frozen(torch.ones(2), torch.ones(2)), "counts": collections.defaultdict(int, n=torch.ones(2))}


@pytest.mark.parametrize("rules", [bm.Mover, dict])
@pytest.mark.parametrize("wrap", [bm.IterableLoader, list])
def test_the_rules_hold_in_training_and_in_evaluation_with_any_loader(rules, wrap, tmp_path):
    made = kit.trainer(tmp_path, lambda: wrap([batch()]), model := Noting(1, 1), save_strategy="no")
    made.batch_mover = rules(keep=["record.y"], dtype=torch.float64)
    for run in (made.train, made.evaluate):
        model.got = None
        run()
        record, counts = model.got
        assert (record.x.dtype, record.y.dtype, counts["n"].dtype) == (torch.float64, torch.float32, torch.float64)
        assert counts.default_factory is int


def test_a_loss_function_does_not_take_the_labels_out_of_the_loaders_batch(tmp_path):
    source = [batch() | {"labels": torch.ones(2)}]
    given = {"compute_loss_func": lambda outputs, labels, num_items_in_batch: outputs["loss"] * labels.sum()}
    kit.trainer(tmp_path, lambda: bm.IterableLoader(source), Noting(1, 1), given=given, save_strategy="no").train()
    assert "labels" in source[0]


def test_bad_rules_are_refused(tmp_path):
    made = kit.trainer(tmp_path, kit.budget_loader)
    made.batch_mover = ["lengths"]
    with pytest.raises(bm.BatchMoveError, match="batch_mover must be"):
        made.evaluate()
