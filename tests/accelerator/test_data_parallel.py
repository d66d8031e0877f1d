"""What `DataParallel` knows of its inputs: their lists, their flat rows, and what earlier batches looked like."""

import pickle
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import default_collate

import batchmove as bm
from tests.accelerator.device import DEVICE, costs, several_devices
from tests.helpers import assert_same, t, tensors
from tests.split import collates

pytestmark = several_devices


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def parallel(function, **options):
    return bm.DataParallel(Calling(function), [0, 1], **options)


def test_a_call_with_no_arguments_runs_once():
    assert parallel(lambda: torch.ones(2, 3, device=DEVICE))().shape == (2, 3)


def test_each_samples_answers_stay_together():
    out = parallel(lambda x, asked: {"loss": x.sum(), "answers": [(q + "1", q + "2") for q in asked]})(t(4), [*"abcd"])
    assert out["answers"] == [(q + "1", q + "2") for q in "abcd"]


def test_a_list_that_is_passed_on_is_joined_as_it_was_cut():
    batch = default_collate([{"x": t(3), "tags": [f"a{n}", f"b{n}"]} for n in range(4)])
    assert_same(parallel(lambda batch: batch)(batch), batch)


def test_each_wrapper_has_a_memory_of_its_own():
    mover = bm.Mover()
    one, other = parallel(len, mover=mover), parallel(len, mover=mover)
    assert one([t(5), t(7), t(9), t(6)]).tolist() == [2, 2] and one([t(9), t(9)]).tolist() == [1, 1]
    assert other([t(9), t(9)]).tolist() == pickle.loads(pickle.dumps(one))([t(9), t(9)]).tolist() == [2, 2]


def test_flat_rows_go_to_their_samples_device_and_come_back():
    batch, dims = {"y": t(4), "boxes": t(5, 4), "at": torch.tensor([0, 0, 2, 2, 2])}, {"boxes": bm.Ragged(index="at")}
    assert_same(parallel(lambda batch: batch, mover=bm.Mover(dims=dims), output_dims=dims)(batch), batch)


def test_outputs_are_padded():
    out = parallel(lambda x: x.new_ones(len(x), int(x[0]) + 1), mover=bm.Mover(pad=-1))(t(2))
    assert out.tolist() == [[1, -1], [1, 1]]


def test_looking_for_an_index_never_waits_for_the_device():
    batch = bm.move({"x": t(1, 4), "position_ids": torch.arange(4)[None], "offsets": torch.zeros(1).long()}, DEVICE)
    with costs(host_syncs=0, d2h=0):
        assert bm.batch_size(batch) == 1


@pytest.mark.parametrize("name", ["a column", "offsets with no total", "a grid", "shifted lengths", "stacked"])
def test_inferred_rules_fit_a_batch_that_is_passed_whole_or_spread_over_the_arguments(name):
    collate, samples = collates.EXACT[name][0], [collates.sample(number) for number in range(9)]
    mover, batch, seen = bm.Mover(dims=bm.infer_dims(collate, samples)), collate(samples), {}
    wanted = [collate(samples[:5]), collate(samples[5:])]

    def note(shard):
        seen[tensors(shard)[0].device.index] = shard

    parallel(note, mover=mover)(batch)
    assert_same([seen.pop(0), seen.pop(1)], wanted)
    if isinstance(batch, dict):
        parallel(lambda **shard: note(shard), mover=mover)(**batch)
    else:
        parallel(lambda *shard: note(type(batch)(shard)), mover=mover)(*batch)
    assert_same([seen[0], seen[1]], wanted)


def test_positions_in_rules_still_start_at_an_argument_that_has_such_parts():
    mover = bm.Mover(dims={"0": 1, "1": 0})
    assert parallel(lambda text, labels: len(labels), mover=mover)((t(7, 4), t(4)), t(4)).tolist() == [2, 2]


def test_where_torch_takes_no_devices_as_on_mps_the_batch_goes_to_the_module(monkeypatch):
    class Places(torch.nn.Linear):
        def forward(self, x, lengths):
            return x.device, lengths.device

    monkeypatch.setattr(sys.modules[torch.nn.DataParallel.__module__], "_get_available_device_type", lambda: None)
    parallel = bm.DataParallel(Places(1, 1), mover=bm.Mover(keep=["lengths"])).to(DEVICE)
    assert not parallel.device_ids and parallel(torch.ones(2), lengths=torch.ones(2)) == (DEVICE, torch.device("cpu"))
