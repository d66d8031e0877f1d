"""Real batches: torch's own."""

import torch

from tests.wild.case import LENGTHS, Case, rand, real


@real
def torch_jagged():
    return Case(
        lambda ix: {
            "x": torch.nested.nested_tensor([rand(i, LENGTHS[i], 3) for i in ix], layout=torch.jagged),
            "y": torch.tensor(list(ix)),
        }
    )


@real
def torch_jagged_shared_offsets():
    """Two features on one `offsets`, which is what lets them be added."""

    def make(ix):
        offsets = torch.tensor([0] + [LENGTHS[i] for i in ix]).cumsum(0)

        def jagged(seed):
            return torch.nested.nested_tensor_from_jagged(
                torch.cat([rand(i + seed, LENGTHS[i], 3) for i in ix]), offsets
            )

        return {"a": jagged(0), "b": jagged(50)}

    return Case(make, lambda b: b | {"addable": b["a"].shape == b["b"].shape}, soft="addable")


@real
def torch_dtensor():
    import torch.distributed as dist
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = DeviceMesh("cpu", [0])
    return Case(
        lambda ix: {
            "x": DTensor.from_local(torch.stack([rand(i, 3) for i in ix]), mesh, [Shard(0)]),
            "y": torch.tensor(list(ix)),
        },
        lambda b: {
            "type": type(b["x"]).__name__,
            "x": b["x"]._local_tensor,
            "placements": str(b["x"].placements),
            "y": b["y"],
        },
        soft="placements",
        worker=False,
    )
