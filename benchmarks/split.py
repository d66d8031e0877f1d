"""Time `split` beside torch's chunking, and beside taking a PyG batch apart and collating it again."""

import common
import torch
from torch_geometric.data import Batch, Data

import batchmove as bm

PARTS = 4


def main(seconds: float) -> None:
    plain = {f"key{i}": torch.ones(64, 8) for i in range(8)}
    graph = Data(x=torch.ones(20, 8), edge_index=torch.randint(20, (2, 60)), edge_attr=torch.ones(60, 4), y=1)
    graphs = Batch.from_data_list([graph] * 256)

    def chunk() -> object:
        return [
            dict(zip(plain, row, strict=True)) for row in zip(*(v.chunk(PARTS) for v in plain.values()), strict=True)
        ]

    def recollate() -> object:
        singles, size = graphs.to_data_list(), len(graphs) // PARTS
        return [Batch.from_data_list(singles[start : start + size]) for start in range(0, len(singles), size)]

    rows = []
    for case, batch, name, peer, target in [
        ("a dict of 8 tensors", plain, "Tensor.chunk", chunk, round(1 / 1.5, 2)),
        ("256 graphs", graphs, "to_data_list, from_data_list", recollate, 5),
    ]:
        times = common.race({"ours": lambda batch=batch: bm.split(batch, PARTS), "peer": peer}, seconds)
        speed = common.verdict(times["peer"] / times["ours"], target)
        rows.append([case, f"{times['ours'] * 1e6:,.0f}", name, f"{times['peer'] * 1e6:,.0f}", speed])
    common.report(f"split into {PARTS}, µs", ["Batch", "batchmove", "Peer", "Its time", "Speed against it"], rows)


if __name__ == "__main__":
    main(0.01 if common.parser(__doc__).parse_args().quick else 1.5)
