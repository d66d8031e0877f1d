"""The default collate keeps the node types, edge types and attributes that only some graphs have, or raises."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data, HeteroData

import batchmove as bm

FEEDS = ("pump", "feeds", "valve")


def collate(samples):
    (batch,) = bm.DatasetLoader(samples, len(samples))
    return batch


def plant(number, pumps, valves, is_connected):
    """Each node's `x`, and each edge's `weight`, is the number of its graph."""
    graph = HeteroData(y=torch.tensor([number]))
    if pumps:
        graph["pump"].update({"x": torch.full((pumps, 2), number), "names": ["p"] * pumps})
    if valves:
        graph["valve"].update({"x": torch.full((valves, 2), number), "num_nodes": valves, "age": np.ones(valves)})
    if pumps and valves and is_connected:
        graph[FEEDS].update({"edge_index": torch.tensor([[pumps - 1], [valves - 1]]), "weight": torch.tensor([number])})
    return graph


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.booleans()), min_size=1, max_size=4))
def test_law_every_node_and_edge_stays_with_its_graph(shapes):
    graphs = [plant(number, *shape) for number, shape in enumerate(shapes)]
    types = [graph.metadata() for graph in graphs]
    batch = collate(graphs)
    assert [graph.metadata() for graph in graphs] == types
    for column, name in enumerate(["pump", "valve"]):
        owners = [number for number, shape in enumerate(shapes) for _ in range(shape[column])]
        assert (name in batch.node_types) == bool(owners)
        assert not owners or batch[name].batch.tolist() == batch[name].x[:, 0].tolist() == owners
    if connected := [number for number, shape in enumerate(shapes) if all(shape)]:
        pumps, valves = batch[FEEDS].edge_index
        assert batch["pump"].batch[pumps].tolist() == batch["valve"].batch[valves].tolist() == connected
        assert batch[FEEDS].weight.tolist() == connected
    assert [graph.num_nodes or 0 for graph in batch.to_data_list()] == [shape[0] + shape[1] for shape in shapes]


def test_graphs_inside_a_sample_are_completed_too():
    batch = collate([{"pair": (plant(n, 1, n, True), n)} for n in range(2)])
    assert batch["pair"][0]["valve"].batch.tolist() == [1]


def test_a_graph_without_edges_needs_no_edge_attributes():
    edges = {"edge_index": torch.tensor([[0], [1]]), "edge_attr": torch.ones(1, 3)}
    batch = collate([Data(x=torch.ones(1, 1)), Data(x=torch.ones(2, 1), num_nodes=2, **edges)])
    assert batch.edge_index.tolist() == [[1], [2]] and batch.edge_attr.shape == (1, 3) and batch.num_nodes == 3


def nodes(**attributes):
    return Data(x=torch.ones(2, 1), **attributes)


ONE, EDGE = torch.ones(2), torch.tensor([[0], [1]])
UNFILLABLE = {
    "'y'": (nodes(), nodes(y=torch.ones(1))),
    "'pos'": (nodes(), nodes(pos=ONE)),
    "'edge_attr'": (nodes(edge_index=EDGE), nodes(edge_index=EDGE, edge_attr=ONE[:1])),
    "'pump.y'": (HeteroData(pump={"x": ONE}), HeteroData(pump={"x": ONE, "y": ONE})),
    "'valve.rate'": (HeteroData(pump={"x": ONE}), HeteroData(pump={"x": ONE}, valve={"x": ONE, "rate": 0.5})),
    "'y' ": (HeteroData(pump={"x": ONE}), HeteroData(pump={"x": ONE}, y=ONE)),
    "'extra.inner'": (nodes(extra={"inner": {"a": ONE}}), nodes(extra={"inner": {"a": ONE, "b": ONE}})),
    "'views'": (nodes(views=[ONE]), nodes(views=[ONE, ONE])),
    "different keys": ({"graph": nodes()}, {"graph": nodes(), "label": 1}),
    "or lengths": ([nodes()], [nodes(), nodes()]),
}


@pytest.mark.parametrize("named", UNFILLABLE)
@pytest.mark.parametrize("order", [1, -1])
def test_what_cannot_be_filled_in_is_an_error(named, order):
    with pytest.raises(bm.BatchMoveError, match=f"cannot collate.*{named.strip()}"):
        collate(list(UNFILLABLE[named][::order]))
