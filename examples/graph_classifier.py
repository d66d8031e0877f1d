"""Train a PyG network to tell rings from stars, through the mixin.

The network is wrapped in `batchmove.DataParallel`, which spreads each batch over all the devices, by graph:
the Trainer has no strategy for that any more. On the CPU or MPS it simply calls the network there.
"""

import random
from typing import Any

import pytorch_lightning as pl
import torch
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GraphConv, global_mean_pool

import batchmove as bm
from batchmove.lightning import BatchMoveMixin


def make_graphs(count: int) -> list[Data]:
    rng, graphs = random.Random(0), []
    for index in range(count):
        nodes, is_ring = torch.arange(rng.randint(6, 12)), index % 2
        edges = torch.stack([nodes, nodes.roll(1)]) if is_ring else torch.stack([nodes[1:], nodes[1:] * 0])
        graphs.append(Data(x=torch.ones(len(nodes), 1), edge_index=torch.cat([edges, edges.flip(0)], 1), y=is_ring))
    return graphs


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolve, self.classify = GraphConv(1, 16), nn.Linear(16, 2)

    def forward(self, graphs: Batch) -> torch.Tensor:
        nodes = self.convolve(graphs.x, graphs.edge_index).tanh()
        return self.classify(global_mean_pool(nodes, graphs.batch, graphs.num_graphs))


class GraphClassifier(BatchMoveMixin, pl.LightningModule):
    def __init__(self, data_parallel: bool = True) -> None:
        super().__init__()
        self.network: nn.Module = bm.DataParallel(Network()) if data_parallel else Network()
        if data_parallel:
            # The graphs stay on the host, so that each shard goes straight to its own device.
            self.batch_mover = bm.Mover(keep=["**"])

    def training_step(self, graphs: Any) -> torch.Tensor:
        logits, labels = self.network(graphs), graphs.y.to(self.device)
        self.log("accuracy", (logits.argmax(1) == labels).float().mean(), on_step=False, on_epoch=True)
        return nn.functional.cross_entropy(logits, labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.03)


if __name__ == "__main__":
    pl.seed_everything(0)
    trainer = pl.Trainer(devices=1, max_epochs=6, logger=False, enable_checkpointing=False)
    trainer.fit(GraphClassifier(), DataLoader(make_graphs(200), batch_size=16, shuffle=True))
    print(f"accuracy: {trainer.callback_metrics['accuracy']:.0%}")
