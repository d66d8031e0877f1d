import warnings

import pytest
import torch

import batchmove as bm
from tests.helpers import Plain, t


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "xla", "cuda:-1", None, 1.5, True, torch.float16])
def test_a_bad_device_is_a_clear_error_even_with_nothing_to_move(device):
    batch = {"x": t(2)}
    for given in (batch, "text"):
        with pytest.raises(bm.BatchMoveError, match="device"):
            bm.move(given, device)
    assert batch["x"].is_cpu


def test_an_unavailable_device_lists_those_that_there_are():
    with pytest.raises(bm.BatchMoveError, match=r"'cuda:99' is not available.*This process has: cpu"):
        bm.move(t(1), "cuda:99")


def test_float64_bound_for_mps_names_the_rule():
    with pytest.raises(bm.BatchMoveError, match=r"'a.1' to MPS(.|\n)*dtype=\{\"a.1\": torch.float32\}"):
        bm.move({"kept": t(1).double(), "a": [t(1), t(1).double()]}, "mps", keep=["kept"])


def test_pin_changes_nothing_without_an_accelerator():
    batch = Plain(x=t(2))
    assert (bm.pin(batch) is batch) == (not torch.cuda.is_available())


def warnings_over(steps, make):
    mover = bm.Mover()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(steps):
            mover(make(step), "meta")
    return [str(warning.message) for warning in caught]


def test_a_huge_object_without_tensors_warns_once_with_the_rule():
    vocabulary = Plain(stoi={str(i): i for i in range(20_000)})
    (message,) = warnings_over(9, lambda step: {"x": t(1), "meta": {"vocab": vocabulary, "y": t(1)}})
    assert 'keep=["meta.vocab"]' in message
    assert warnings_over(1, lambda step: {"vocab": vocabulary}) == []


def test_large_data_that_differs_from_step_to_step_does_not_warn():
    assert warnings_over(9, lambda step: {"words": ["a"] * (20_000 + step), "obj": Plain(x=torch.empty(1 << 19))}) == []


def test_a_large_tensor_behind_a_plain_object_warns_once_with_the_rule():
    table = Plain(vectors=[torch.empty(1 << 19)])
    (message,) = warnings_over(9, lambda step: {"x": t(1), "table": table})
    assert 'keep=["table.vectors.0"]' in message
    assert warnings_over(9, lambda step: {"table": table.vectors}) == []


def test_a_huge_part_behind_an_own_to_gets_the_cure_that_works_there():
    class Own(Plain):
        def to(self, device):
            self.x = self.x.to(device)

    (message,) = warnings_over(5, lambda step: Own(x=t(1), vocab=dict.fromkeys(range(20_000))))
    assert "'vocab'" in message and "Register Fields" in message


def test_float64_in_a_shard_bound_for_mps_names_the_rule_too():
    with pytest.raises(bm.BatchMoveError, match=r"'a' to MPS"):
        bm.gather([{"a": t(1).double()}], "mps")
