"""Objects and tensor subclasses that know how to cut themselves."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

import batchmove as bm
from tests.helpers import Plain, assert_same, t


class Columns(Plain):
    """Its samples are its columns, and its two names are no samples."""

    def __len__(self):
        return self.values.size(1)

    def __getitem__(self, index):
        return type(self)(values=self.values[:, index], names=self.names)

    @staticmethod
    def cat(parts):
        return type(parts[0])(values=torch.cat([part.values for part in parts], 1), names=parts[0].names)


def test_an_object_is_cut_by_its_own_slicing_and_joined_by_its_own_cat():
    batch = {"y": t(2), "table": Columns(values=t(5, 2), names=["a", "b"])}
    shards = bm.split(batch, 2)
    assert_same(shards[1]["table"], Columns(values=t(5, 2)[:, 1:], names=["a", "b"]))
    assert_same(bm.concat(shards), batch)


def test_an_object_that_takes_only_an_index_is_opened():
    class Indexed(Plain):
        def __len__(self):
            return len(self.x)

        def __getitem__(self, index):
            return self.x[int(index)]

    assert_same(bm.split(Indexed(x=t(4)), 2)[1], Indexed(x=t(4)[2:]))


def test_an_object_whose_slicing_leaves_its_labels_whole_is_opened():
    class Partial(Plain):
        def __len__(self):
            return len(self.x)

        def __getitem__(self, index):
            return Partial(x=self.x[index], y=self.y)

    assert_same(bm.split(Partial(x=t(4, 3), y=t(4)), 2)[1], Partial(x=t(4, 3)[2:], y=t(4)[2:]))


def test_slicing_that_gives_a_wrong_length_is_refused():
    class Careless(Columns):
        def __getitem__(self, index):
            return super().__getitem__(slice(1))

    with pytest.raises(bm.BatchMoveError, match="its own slicing gave"):
        bm.split(Careless(values=t(5, 4), names=[]), 2)


class Scan(torch.Tensor):
    pass


class Forgetful(torch.Tensor):
    """Its operators give plain tensors, as those of torchvision's types do."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


def scans(kind, numbers):
    batch = torch.tensor(numbers).as_subclass(kind)
    batch.canvas, batch.meta = (8, 8), {"files": [f"{n}.nii" for n in numbers], "affine": torch.tensor(numbers) * 2}
    return batch


@pytest.mark.parametrize("kind", [Scan, Forgetful])
@pytest.mark.parametrize("numbers", [[0, 1], [0, 1, 2, 3]])
def test_a_subclass_keeps_its_type_and_each_shard_has_its_own_metadata(kind, numbers):
    shards = bm.split(scans(kind, numbers), 2)
    for found, wanted in (
        (shards[1], scans(kind, numbers[len(numbers) // 2 :])),
        (bm.concat(shards), scans(kind, numbers)),
    ):
        assert_same((found, vars(found)), (wanted, vars(wanted)))


def test_collated_tags_and_padding_keep_a_subclass_whole():
    batch = t(4, 1).as_subclass(Forgetful)
    batch.tags = [tuple("abcd"), tuple("efgh")]
    first, second = bm.split(batch, 2)
    assert second.tags == [tuple("cd"), tuple("gh")] and bm.concat([first, second]).tags == batch.tags
    wider = t(2, 3).as_subclass(Forgetful)
    wider.tags = second.tags
    assert type(padded := bm.concat([first, wider], pad=0)) is Forgetful and padded.tags == batch.tags


def test_metadata_that_differs_is_not_dropped_in_silence():
    first, second = scans(Scan, [0]), scans(Scan, [1])
    second.canvas = (9, 9)
    with pytest.raises(bm.BatchMoveError, match=r"Scan\.canvas"):
        bm.concat([first, second])
    del second.canvas
    with pytest.raises(bm.BatchMoveError, match="only some shards have the attribute 'canvas'"):
        bm.concat([first, second])


def test_jagged_tensors_on_one_offsets_can_still_be_added():
    offsets = torch.tensor([0, 2, 3, 6, 7])
    batch = {name: torch.nested.nested_tensor_from_jagged(t(7, 3), offsets) for name in "ab"}
    shards = bm.split(batch, 2)
    for result, values in ((shards[1], t(7, 3)[3:]), (bm.concat(shards), t(7, 3))):
        assert torch.equal((result["a"] + result["b"]).values(), values * 2)


def test_a_dtensor_keeps_its_placements():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        shards = bm.split(DTensor.from_local(t(4, 2), DeviceMesh("cpu", [0]), [Shard(0)]), 2)
        for result, values in ((shards[1], t(4, 2)[2:]), (bm.concat(shards), t(4, 2))):
            assert result.placements == (Shard(0),) and torch.equal(result.full_tensor(), values)
    finally:
        dist.destroy_process_group()
