"""Read what PyG stores, tell its kinds of batch apart, and count their samples.

One class, `Data`, may be a single graph, a batch of graphs, a stack of dense ones, a sampled subgraph or a run of
events, and each has other samples. Only what it stores tells them apart: its attributes, in one store for each node and
edge type, and the records that collation leaves, such as `_num_graphs`.
"""

from typing import Any

import torch

RECORDS = ("_slice_dict", "_inc_dict", "_num_graphs", "_num_nodes")


def items_of(store: Any) -> dict[str, Any]:
    """A store's attributes: its own dict, and no copy."""
    return store.__dict__["_mapping"]  # type: ignore[no-any-return]


def stores_of(data: Any) -> dict[Any, Any]:
    """The stores by node or edge type. That of the whole graph is under `None`."""
    return {store.__dict__.get("_key"): store for store in data.stores}


def record_of(data: Any, name: str, key: Any = None) -> Any:
    """The collation record `name`: the whole of it, or the part for the store `key`."""
    record = data.stores[0].__dict__.get(name)
    return record if key is None or record is None else record.get(key)


def _inherits(data: Any, name: str) -> bool:
    return any(base.__name__ == name for base in type(data).__mro__)


def _has(data: Any, *names: str) -> bool:
    return any(isinstance(items_of(store).get(name), torch.Tensor) for store in data.stores for name in names)


def is_events(data: Any) -> bool:
    """Whether it is a run of temporal events, each of which is a sample."""
    return _inherits(data, "TemporalData") and record_of(data, "_num_graphs") is None


def is_dense(data: Any) -> bool:
    """Whether it is from `DenseDataLoader`, which stacks each attribute and keeps no records."""
    is_unrecorded = _inherits(data, "Batch") and record_of(data, "_num_graphs") is None
    return is_unrecorded and not _has(data, "batch", "ptr", "edge_index", "input_id") and not is_events(data)


def is_one_sample(data: Any) -> bool:
    """Whether it is a single graph, so that a list of them is a batch."""
    is_batch = record_of(data, "_num_graphs") is not None or _has(data, "batch", "ptr")
    has_other_samples = is_events(data) or is_dense(data) or seed_count(data) is not None
    return not is_batch and not has_other_samples


def graph_count(data: Any) -> int | None:
    """The number of graphs, by the records or else by `ptr` or `batch`. `None` if it is no batch."""
    if (recorded := record_of(data, "_num_graphs")) is not None:
        return int(recorded)
    stores = [items_of(store) for store in data.stores]
    for items in stores:
        if isinstance(items.get("ptr"), torch.Tensor):
            return len(items["ptr"]) - 1
    vectors = [items["batch"] for items in stores if isinstance(items.get("batch"), torch.Tensor)]
    return max((int(vector.max()) + 1 for vector in vectors if vector.numel()), default=None)


def seed_count(data: Any) -> int | None:
    """The number of seed nodes or seed edges, if it is a subgraph from a sampler."""
    if record_of(data, "_num_graphs") is None:
        for items in map(items_of, data.stores):
            if isinstance(items.get("input_id"), torch.Tensor):
                return len(items["input_id"])
            if type(items.get("batch_size")) is int and not _has(data, "ptr", "batch"):
                return int(items["batch_size"])
    return None


def sample_count(data: Any) -> int:
    """Its seeds, or else its graphs. A single graph is one sample."""
    counts = (count for count in (seed_count(data), graph_count(data)) if count is not None)
    return next(counts, 1)
