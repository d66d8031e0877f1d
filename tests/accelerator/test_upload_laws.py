import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import batchmove as bm
from tests.accelerator.device import DEVICE
from tests.helpers import assert_same, tensors
from tests.strategies import batches


@settings(max_examples=60)
@given(batches, st.sampled_from([None, True, False]), st.sampled_from([None, torch.float16]), st.booleans())
def test_law_packing_cannot_be_observed(batch, pack, dtype, inference):
    with torch.inference_mode(inference):
        moved = tensors(bm.move(batch, DEVICE, pack=pack, dtype=dtype))
        wanted = [leaf.to(DEVICE, dtype if leaf.is_floating_point() else None) for leaf in tensors(batch)]
    assert_same(moved, wanted)
    for new, old in zip(moved, wanted, strict=True):
        assert (new.device, new.stride(), new.is_conj(), new._base) == (old.device, old.stride(), old.is_conj(), None)
        assert (new.untyped_storage().nbytes(), new.is_inference()) == (old.untyped_storage().nbytes(), inference)


@settings(max_examples=40)
@given(batches, st.sampled_from([None, torch.float16]))
def test_law_a_plan_that_is_reused_gives_what_a_new_one_does(batch, dtype):
    wanted = [leaf.to(DEVICE, dtype if leaf.is_floating_point() else None) for leaf in tensors(batch)]
    mover = bm.Mover(pack=True, dtype=dtype)
    for moved in [*(mover(batch, DEVICE) for _ in range(4)), *bm.Prefetcher([batch] * 4, mover=mover)]:
        assert_same(tensors(moved), wanted)
        assert [new.stride() for new in tensors(moved)] == [old.stride() for old in wanted]
