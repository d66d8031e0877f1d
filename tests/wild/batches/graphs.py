"""Real batches: graphs and atoms."""

import typing

import torch

from tests.wild.case import LENGTHS, Case, each, rand, real


def _ring(k):
    return torch.stack([torch.arange(k), (torch.arange(k) + 1) % k])


@real
def dgl_batch():
    import dgl
    from dgl.dataloading.dataloader import GraphCollator

    def sample(i):
        graph = dgl.graph(tuple(_ring(LENGTHS[i])))
        graph.ndata["h"], graph.edata["w"] = rand(i, LENGTHS[i], 3), rand(i, LENGTHS[i])
        return graph, torch.tensor(i)

    return Case(
        each(sample, GraphCollator().collate),
        lambda b: {
            "h": b[0].ndata["h"],
            "w": b[0].edata["w"],
            "edges": b[0].edges(),
            "nodes": b[0].batch_num_nodes(),
            "y": b[1],
        },
    )


def _pyg_view(batch):
    return {"type": type(batch).__name__, **batch.to_dict()}


@real
def pyg_edge_index():
    from torch_geometric import EdgeIndex
    from torch_geometric.data import Batch, Data

    def graph(i):
        k = LENGTHS[i]
        return Data(
            x=rand(i, k, 3), edge_index=EdgeIndex(_ring(k), sparse_size=(k, k), sort_order="row"), y=torch.tensor([i])
        )

    def view(b):
        return _pyg_view(b) | {"sparse_size": b.edge_index.sparse_size(), "sorted": b.edge_index.sort_order}

    return Case(each(graph, Batch.from_data_list), view, ignore=r"edge_index\.", soft="sparse_size")


@real
def pyg_temporal():
    from torch_geometric.data import TemporalData
    from torch_geometric.loader import TemporalDataLoader

    events = TemporalData(src=torch.arange(8), dst=torch.arange(8) % 2 + 8, t=torch.arange(8), msg=rand(0, 8, 3))
    return Case(lambda ix: TemporalDataLoader(events, batch_size=len(ix))([ix[0]]), _pyg_view)


@real
def pyg_dense():
    from torch_geometric.data import Data
    from torch_geometric.loader.dense_data_loader import collate_fn

    return Case(each(lambda i: Data(x=rand(i, 5, 3), adj=rand(i, 5, 5), y=torch.tensor([i])), collate_fn), _pyg_view)


def _pyg_sampler():
    """PyG's loaders around a hand-written one-hop sampler, since pyg-lib has no build for this torch."""
    from torch_geometric.data import Data
    from torch_geometric.sampler import BaseSampler, SamplerOutput

    def around(seeds, metadata):
        k = len(seeds)
        return SamplerOutput(
            torch.cat([seeds, seeds + 20]), torch.arange(k) + k, torch.arange(k), seeds, metadata=metadata
        )

    class OneHop(BaseSampler):
        def sample_from_nodes(self, index, **_):
            return around(index.node, (index.input_id, index.time))

        def sample_from_edges(self, index, neg_sampling=None):
            seeds, inverse = torch.cat([index.row, index.col]).unique(return_inverse=True)
            return around(seeds, (index.input_id, inverse.view(2, -1), index.label, index.time))

    return Data(x=rand(0, 40, 3), edge_index=_ring(40), y=torch.arange(40)), OneHop()


@real
def pyg_node_sampling():
    from torch_geometric.loader import NodeLoader

    graph, sampler = _pyg_sampler()
    loader = NodeLoader(graph, sampler, input_nodes=torch.arange(8), filter_per_worker=True)
    return Case(lambda ix: loader(list(ix)), _pyg_view, splits=False)


@real
def pyg_link_sampling():
    from torch_geometric.loader import LinkLoader

    graph, sampler = _pyg_sampler()
    loader = LinkLoader(graph, sampler, edge_label_index=_ring(8), edge_label=torch.ones(8), filter_per_worker=True)
    return Case(lambda ix: loader(list(ix)), _pyg_view, splits=False)


@real
def schnetpack_atoms():
    vars(torch.utils.data.dataloader).setdefault("T_co", typing.TypeVar("T_co"))  # gone from torch; it imports it
    from schnetpack.data.loader import _atoms_collate_fn

    def molecule(i):
        k = LENGTHS[i]
        pairs = {"_idx_i": _ring(k)[0].repeat(2), "_idx_j": _ring(k)[1].repeat(2)}
        return {"_n_atoms": torch.tensor([k]), "_positions": rand(i, k, 3), "energy": rand(i, 1), **pairs}

    return Case(each(molecule, _atoms_collate_fn))
