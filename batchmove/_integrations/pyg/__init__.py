"""PyG's data and batch classes. Nothing here imports PyG.

A batch is one large graph, whose `edge_index` points at the rows of its `x`. To move it is simple, and this file opens
it so that rules and packing reach each attribute. To cut it, each attribute must be divided among the graphs
(`shares.py`), and its indices renumbered (`cutting.py`, `joining.py`). Temporal data has events for samples
(`events.py`).
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from batchmove._core.handler import FIRST_AXIS, Along, Bounds, Children, ExtendedHandler, Samples
from batchmove._core.integration import Integration
from batchmove._integrations.pyg import cutting, events, joining, stores

_BOOKKEEPING = frozenset({"_mapping", "_parent", "_key", "_cached_attr", *stores.RECORDS})
_MAIN_STORES = ("_store", "_global_store")
_TYPED_STORES = ("_node_store_dict", "_edge_store_dict")


def _flatten_store(store: Any) -> dict[Any, Any]:
    state = store.__dict__
    if state.keys() <= _BOOKKEEPING:
        return state["_mapping"]  # type: ignore[no-any-return]
    return {**state["_mapping"], **{name: state[name] for name in state if name not in _BOOKKEEPING}}


def _rebuild_store(store: Any, children: dict[Any, Any], parent: Any) -> Any:
    new = object.__new__(type(store))
    state = new.__dict__
    state.update(store.__dict__, _mapping=children, _parent=weakref.ref(parent))
    state.pop("_cached_attr", None)
    for name in state.keys() - _BOOKKEEPING:
        state[name] = children.pop(name)
    return new


class Data(ExtendedHandler):
    """Attributes by name; in hetero data, a dict of them under each node type and edge type."""

    name = "PyG"

    def flatten(self, obj: Any) -> Children:
        children = {}
        for name, value in obj.__dict__.items():
            if name in _MAIN_STORES:
                children.update(_flatten_store(value))
            elif name in _TYPED_STORES:
                children.update({key: _flatten_store(store) for key, store in value.items()})
            elif not isinstance(value, type):
                children[name] = value
        return children

    def rebuild(self, obj: Any, children: Children) -> Any:
        new = object.__new__(type(obj))
        state, rest = new.__dict__, dict(children)
        for name, value in obj.__dict__.items():
            if name in _TYPED_STORES:
                state[name] = {key: _rebuild_store(s, dict(rest.pop(key)), new) for key, s in value.items()}
            else:
                state[name] = rest.pop(name, value)
        main = next(name for name in _MAIN_STORES if name in state)
        state[main] = _rebuild_store(state[main], rest, new)
        return new

    def rebuild_into(self, empty: Any, rebuilt: Any) -> None:
        super().rebuild_into(empty, rebuilt)
        for store in empty.stores:
            store._parent = empty

    def samples(self, obj: Any, along: Along) -> Samples:
        return Samples.IN_CHILDREN if stores.is_dense(obj) else Samples.OWN

    def size(self, obj: Any, along: Along = FIRST_AXIS) -> int:
        return events.count(obj) if stores.is_events(obj) else stores.sample_count(obj)

    def is_one_sample(self, obj: Any) -> bool:
        return stores.is_one_sample(obj)

    def take_each(self, obj: Any, bounds: Bounds, along: Along) -> Sequence[Any]:
        if stores.is_events(obj):
            return [events.take(obj, start, stop, along.rule) for start, stop in itertools.pairwise(bounds)]
        return cutting.cut(obj, bounds, along.rule)

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        return (events.concat if stores.is_events(shards[0]) else joining.join)(shards, along.rule)


INTEGRATION = Integration(handlers={"torch_geometric.data.data.BaseData": lambda cls: Data()})
