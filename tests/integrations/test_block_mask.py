import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import batchmove as bm

QUERIES = torch.randn(4, 1, 8, 16, generator=torch.Generator().manual_seed(0))
LENGTHS = torch.tensor([2, 4, 6, 8])


def collate(start, stop):
    lengths = LENGTHS[start:stop]
    mask = create_block_mask(lambda b, h, row, column: column < lengths[b], stop - start, None, 8, 8, device="cpu")
    return {"q": QUERIES[start:stop], "mask": mask}


def attend(batch):
    return flex_attention(batch["q"], batch["q"], batch["q"], block_mask=batch["mask"])


@pytest.mark.parametrize("sizes", [[2, 2], [3, 1]])
def test_each_shard_masks_its_own_samples(sizes):
    whole = collate(0, 4)
    shards = bm.split(whole, sizes)
    torch.testing.assert_close(torch.cat([attend(shard) for shard in shards]), attend(whole))
    assert bm.concat(shards)["mask"].mask_mod is whole["mask"].mask_mod


def test_masks_that_were_made_apart_are_joined():
    torch.testing.assert_close(attend(bm.concat([collate(0, 1), collate(1, 4)])), attend(collate(0, 4)))


def test_a_mask_for_any_batch_is_shared():
    causal = create_block_mask(lambda b, h, row, column: column <= row, None, None, 8, 8, device="cpu")
    shards = bm.split({"q": QUERIES, "mask": causal}, 2)
    assert shards[1]["mask"] is bm.concat(shards)["mask"] is causal
