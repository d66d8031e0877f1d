import pytest
import torch
from torch import nn

import batchmove as bm
from tests.accelerator.device import DEVICE
from tests.helpers import notes, t


class Net(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.layer, self.fault = nn.Linear(2, 2), fault
        if fault == "attribute":
            self.layer.scale = t(2)
        if fault == "list":
            self.blocks = [nn.Linear(2, 2)]

    def forward(self, batch):
        x = self.layer(batch["x"]) * batch["extra"]["mask"]
        if self.fault == "attribute":
            return x * self.layer.scale
        return self.blocks[0](x) if self.fault == "list" else x + torch.ones(2)


def explained(batch, module):
    with pytest.raises(RuntimeError, match="device") as caught, bm.explain(batch, module):
        module(batch)
    assert type(caught.value) is RuntimeError
    return notes(caught.value).partition("the batch is\n")[0]


def batch(**options):
    return bm.move({"x": t(3, 2), "extra": {"mask": t(3, 2)}}, DEVICE, **options)


def test_a_tensor_left_in_the_batch():
    note = explained(batch(keep=["extra"]), Net().to(DEVICE))
    assert f"'extra.mask' is on cpu, not {DEVICE}" in note and "batchmove.move" in note and "'x'" not in note


def test_a_plain_tensor_attribute():
    note = explained(batch(), Net("attribute").to(DEVICE))
    assert "'layer.scale' is on cpu" in note and "register_buffer" in note


def test_layers_in_a_python_list():
    note = explained(batch(), Net("list").to(DEVICE))
    assert "'blocks.0' is on cpu" in note and "ModuleList" in note


def test_a_model_that_is_still_on_the_cpu():
    note = explained(batch(), Net())
    assert "the model is still on cpu" in note and "setup()" in note


def test_a_tensor_made_in_forward():
    assert "device=x.device" in explained(batch(), Net().to(DEVICE))


def test_lengths_that_should_have_stayed():
    moved = bm.move({"text": (t(3, 2), torch.tensor([3, 2])), "label": torch.tensor([0, 1])}, DEVICE)
    with pytest.raises(RuntimeError) as caught, bm.explain(moved):
        nn.utils.rnn.pack_padded_sequence(*moved["text"])
    assert 'keep=["text.1"]' in notes(caught.value)


def test_other_errors_get_no_false_diagnosis():
    with pytest.raises(RuntimeError) as caught, bm.explain(batch(keep=["x"]), Net()):
        t(2) @ t(3)
    assert notes(caught.value).startswith("batchmove: the batch is")
    with pytest.raises(KeyError) as caught, bm.explain(batch()):
        raise KeyError
    assert notes(caught.value) == ""
