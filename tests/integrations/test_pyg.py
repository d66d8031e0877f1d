import gc

import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData, TemporalData
from torch_geometric.loader import DenseDataLoader, TemporalDataLoader
from torch_geometric.utils import add_self_loops

import batchmove as bm
from tests.helpers import Frozen, assert_same, graph, hetero_graph, t, tensors

SIZES = [3, 1, 4, 2, 5]


class Paired(Data):
    def __inc__(self, key, value, *args, **kwargs):
        if key == "pair_index":
            return torch.tensor([[len(self.left)], [len(self.right)]])
        return 7 if key == "slot" else super().__inc__(key, value, *args, **kwargs)

    def __cat_dim__(self, key, value, *args, **kwargs):
        return None if key == "stacked" else super().__cat_dim__(key, value, *args, **kwargs)


def paired(n):
    pairs = torch.zeros(2, n, dtype=torch.long)
    return Paired(left=t(n, 2), right=t(n + 1, 2), pair_index=pairs, slot=torch.tensor([1]), stacked=t(3), num_nodes=n)


def rich(n):
    return graph(n, name=f"g{n}", views=[t(n), t(2 * n)], more={"a": t(n), "hop_index": torch.arange(n)}, none=t(0))


def with_edge_index(n):
    result = graph(n)
    result.edge_index = EdgeIndex(result.edge_index, sparse_size=(n, n))
    return result


KINDS = {
    "plain": (graph, None),
    "followed": (rich, ["edge_attr", "views", "more"]),
    "hetero": (hetero_graph, ["x"]),
    "custom increments": (paired, ["left"]),
    "EdgeIndex": (with_edge_index, None),
    "sparse": (lambda n: graph(n, adj=t(n, n).to_sparse(), feature=t(n, 2).to_sparse()), None),
    "temporal": (lambda n: TemporalData(src=torch.arange(n), dst=torch.arange(n) + n, t=t(n)), None),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("parts", [2, 5])
def test_a_shard_is_what_collating_its_graphs_gives(kind, parts):
    make, follow = KINDS[kind]
    graphs = [make(n) for n in SIZES]
    batch = Batch.from_data_list(graphs, follow_batch=follow)
    shards, start = bm.split(batch, parts), 0
    assert bm.batch_size(batch) == 5 and len(shards) == parts
    for shard in [*shards, bm.concat(shards)]:
        wanted = Batch.from_data_list((graphs * 2)[start : start + shard.num_graphs], follow_batch=follow)
        start += shard.num_graphs
        assert_same(shard, wanted)
        assert_same((shard._slice_dict, shard._inc_dict), (wanted._slice_dict, wanted._inc_dict))
        assert [getattr(s, "_num_nodes", None) for s in shard.stores] == [
            getattr(s, "_num_nodes", None) for s in wanted.stores
        ]
    assert start == 10


def test_attributes_added_after_collation_follow_nodes_edges_or_graphs():
    batch = Batch.from_data_list([graph(n) for n in SIZES])
    batch.degree, batch.edge_weight, batch.score, batch.ids, batch.step = t(15), t(30), t(5), list("abcde"), 3
    batch.root_index = batch.ptr[:-1].clone()
    shard = bm.split(batch, 2)[1]
    added = shard.degree, shard.edge_weight, shard.score, shard.ids, shard.step, shard.root_index
    assert_same(added, (t(15)[8:], t(30)[16:], t(5)[3:], ["d", "e"], 3, torch.tensor([0, 2])))
    assert_same(bm.concat(bm.split(batch, 3)), batch)


def test_an_attribute_of_no_known_size_needs_a_rule():
    batch = Batch.from_data_list([graph(n) for n in SIZES])
    batch.table = t(99)
    with pytest.raises(bm.BatchMoveError, match=r"'table'(.|\n)*dims=.*table"):
        bm.split(batch, 2)
    assert bm.split(batch, 2, dims={"table": None})[1].table is batch.table


def test_edges_that_were_changed_after_collation_stay_with_their_graph():
    batch = Batch.from_data_list([graph(n) for n in SIZES])
    batch.edge_index, batch.edge_attr = add_self_loops(batch.edge_index, batch.edge_attr)
    last = graph(5)
    wanted = add_self_loops(last.edge_index, last.edge_attr)
    shard = bm.split(batch, 5)[-1]
    assert_same((shard.edge_index, shard.edge_attr), wanted)


def test_a_hand_built_batch():
    collated = Batch.from_data_list([graph(n) for n in SIZES])
    batch = Batch(x=collated.x, edge_index=collated.edge_index, batch=collated.batch, y=collated.y)
    shard, wanted = bm.split(batch, 2)[1], Batch.from_data_list([graph(2), graph(5)])
    assert all(torch.equal(shard[key], wanted[key]) for key in ("x", "edge_index", "batch", "y"))
    assert_same(bm.concat(bm.split(batch, 3)), batch)


def test_single_graphs():
    graphs = [graph(n) for n in SIZES]
    assert [len(shard) for shard in bm.split(graphs, 2)] == [3, 2]
    assert bm.concat(bm.split(graphs[:2], 2)) == graphs[:2]
    assert (bm.batch_size(graph(3)), bm.batch_size(graph(9, batch_size=4))) == (1, 4)
    assert bm.batch_size(TemporalData(src=t(6), dst=t(6), t=t(6))) == 6


def test_whatever_a_graph_holds_moves_and_the_records_stay():
    batch = Batch.from_data_list([graph(2), graph(3)])
    batch.extra, batch._private = {"a": (Frozen(t(1)),)}, t(2)
    moved = bm.move(batch, "meta")
    assert all(tensor.is_meta for tensor in [*tensors(moved), moved._private]) and batch._private.is_cpu
    assert moved._slice_dict["x"].is_cpu and "_private" not in moved


def test_hetero_paths_and_parents():
    batch = hetero_graph(2)
    moved = bm.move(batch, "meta", keep=["user.x", (("user", "buys", "item"), "edge_index")])
    moved["tag"].added = 1
    assert "added" not in batch["tag"]
    del batch
    gc.collect()
    assert moved["user"].x.is_cpu and moved["buys"].edge_index.is_cpu and moved["item"].x.is_meta
    assert moved.label.is_meta and moved["item"].num_nodes == 4


def test_a_subclass_with_its_own_to_is_obeyed():
    class Choosy(Data):
        def to(self, device):
            return super().to(device, "x")

    batch = Choosy(x=t(2), y=t(2))
    moved = bm.move(batch, "meta")
    assert moved.x.is_meta and moved.y.is_cpu and batch.x.is_cpu


def test_a_graph_in_a_cycle():
    batch = graph(2)
    batch.me = [batch]
    moved = bm.move(batch, "meta")
    assert moved.me[0] is moved and moved._store._parent() is moved and moved.x.is_meta


def test_edges_that_were_shuffled_after_collation_stay_with_their_graph():
    batch = Batch.from_data_list([graph(n) for n in SIZES])
    batch.edge_index, batch.edge_attr = batch.edge_index.flip(1), batch.edge_attr.flip(0)
    shard = bm.split(batch, 5)[-1]
    assert_same((shard.edge_index, shard.edge_attr), (graph(5).edge_index.flip(1), graph(5).edge_attr.flip(0)))


@pytest.mark.parametrize("numbers", [[100, 300, 700, 101, 5], [10, 3, 7, 1, 0]])
def test_a_number_per_graph_is_no_node_index_whatever_its_name(numbers):
    batch = Batch.from_data_list([graph(n) for n in SIZES])
    batch.sample_index = torch.tensor(numbers)
    shards = bm.split(batch, 2)
    assert [shard.sample_index.tolist() for shard in [*shards, bm.concat(shards)]] == [
        numbers[:3],
        numbers[3:],
        numbers,
    ]


def test_an_edge_index_keeps_its_size():
    shards = bm.split(Batch.from_data_list([with_edge_index(n) for n in SIZES]), 2)
    assert [batch.edge_index.sparse_size() for batch in (*shards, bm.concat(shards))] == [(8, 8), (7, 7), (15, 15)]


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_dense_batch_is_cut_by_graph(size):
    graphs = [Data(x=t(5, 3) + n, adj=t(5, 5), y=torch.tensor([n])) for n in range(size)]
    (batch,) = DenseDataLoader(graphs, batch_size=size)
    shards = bm.split(batch, size)
    assert bm.batch_size(batch) == size
    assert_same([*shards, bm.concat(shards)], [*DenseDataLoader(graphs, batch_size=1), batch])


def test_a_temporal_batch_is_cut_by_event_and_lists_its_own_nodes():
    events = TemporalData(src=torch.arange(4), dst=torch.full((4,), 9), t=torch.arange(4), msg=t(4, 3))
    (batch,) = TemporalDataLoader(events, batch_size=4, neg_sampling_ratio=2)
    shards = bm.split(batch, 2)
    assert bm.batch_size(batch) == 4
    assert_same([*shards, bm.concat(shards)], [*TemporalDataLoader(events, 2, neg_sampling_ratio=2), batch])


@pytest.mark.parametrize("disjoint", [{}, {"batch": torch.arange(9)}])
def test_a_link_sampled_batch_counts_its_seed_edges_and_is_not_cut(disjoint):
    batch = graph(9, input_id=torch.arange(4), edge_label_index=torch.zeros(2, 4).long(), **disjoint)
    assert bm.batch_size(batch) == 4
    with pytest.raises(bm.BatchMoveError, match="sampled subgraph"):
        bm.split(batch, 2)


def test_a_value_that_is_not_per_graph_is_not_dropped_in_silence():
    shards = bm.split(Batch.from_data_list([graph(n) for n in SIZES]), 2)
    shards[0].loss, shards[1].loss = 1.0, 2.0
    with pytest.raises(bm.BatchMoveError, match="differ in 'loss'"):
        bm.concat(shards)
    assert bm.concat(shards, dims={"**.loss": None}).loss == 1.0


def plant(number, valves, pipes=True):
    """`valves` is `None` for a graph that lacks that node type."""
    result = HeteroData({"pump": {"x": t(1, 1) + number}})
    if valves is not None:
        result["valve"].x = t(valves, 1) + number
    if pipes:
        result["pump", "to", "pump"].edge_index = torch.zeros(2, 1).long()
    return result


@pytest.mark.parametrize(("odd", "name"), [(plant(1, None), "'valve'"), (plant(1, 1, pipes=False), "'to'")])
def test_a_type_that_some_graphs_lack_is_refused_since_its_rows_could_go_to_the_wrong_graph(odd, name):
    batch = Batch.from_data_list([plant(0, 1), odd, plant(2, 1)])
    assert bm.batch_size(batch) == 3
    with pytest.raises(bm.BatchMoveError, match=f"only 2 of its 3 graphs had the type.*{name}"):
        bm.split(batch, [2, 1])


def test_a_type_with_no_rows_in_some_graphs_stays_with_its_graphs():
    shards = bm.split(Batch.from_data_list([plant(0, 1), plant(1, 0), plant(2, 1)]), [2, 1])
    assert [shard["valve"].x.tolist() for shard in shards] == [[[0]], [[2]]]
