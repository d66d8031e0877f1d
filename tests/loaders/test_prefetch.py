"""Without an accelerator. tests/accelerator has the rest."""

import pickle

import pytest
import torch
from torch.utils.data import DataLoader

import batchmove as bm
from tests.helpers import t
from tests.loaders.resumable import LOADERS, check_resume


def test_batches_pass_through():
    batches = [{"x": t(2)}, {"x": t(3)}]
    assert all(a is b for a, b in zip(bm.Prefetcher(batches, "cpu"), batches, strict=True))
    assert [batch["x"].dtype for batch in bm.Prefetcher(batches, mover=bm.Mover(dtype=torch.half))] == [torch.half] * 2


def test_it_has_a_length_and_a_state_only_if_the_loader_does():
    plain, stream = (pickle.loads(pickle.dumps(bm.Prefetcher(x))) for x in (DataLoader(range(3)), LOADERS["stream"]()))
    assert len(plain) == 3 and not hasattr(plain, "state_dict") and stream.state_dict()["position"]["step"] == 0
    with pytest.raises(TypeError):
        len(stream)


def test_resume_is_exact(tmp_path):
    check_resume(lambda: bm.Prefetcher(LOADERS["bucket"]()), tmp_path, sets_epoch=True)


@pytest.mark.parametrize("options", [{"depth": 0}, {"device": "cuda:99"}, {"mover": ["x"]}])
def test_bad_arguments_are_named(options):
    with pytest.raises(bm.BatchMoveError, match=next(iter(options))):
        bm.Prefetcher([], **options)
