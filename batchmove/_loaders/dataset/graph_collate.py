"""Collate PyG graphs without losing what only some of them have.

PyG takes the node types, edge types and attributes of a batch from its first graph. With

    [HeteroData(pump={"x": ...}), HeteroData(pump={"x": ...}, valve={"x": ...})]

it drops the valves; and in the other order, `batch["valve"].batch` would count only the graphs that have some. So a
graph that lacks a type is given one with no nodes or edges. What cannot be filled in that way is an error.

It imports PyG, so import it only for samples that hold a graph.
"""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch_geometric.data.data import BaseData  # type: ignore[import-untyped]
from torch_geometric.loader.dataloader import Collater  # type: ignore[import-untyped]

from batchmove._core.errors import BatchMoveError
from batchmove._core.paths import show

_Stores = dict[Any, Any]
"""A graph's stores by their node or edge type. `None` is for the graph's own."""


class GraphCollater(Collater):  # type: ignore[misc]
    """PyG's `Collater`, which calls itself for each part of the samples."""

    def __call__(self, samples: Any) -> Any:
        if isinstance(samples[0], BaseData):
            return super().__call__(_completed(samples))
        if not _have_same_parts(samples):
            raise BatchMoveError(
                "cannot collate these samples: they have different keys or lengths, and PyG would drop what the "
                "first one lacks. Give every sample the same parts, or pass a collate_fn."
            )
        return super().__call__(samples)


def _have_same_parts(values: Any) -> bool:
    first = values[0]
    if isinstance(first, Mapping):
        return all(isinstance(value, Mapping) and value.keys() == first.keys() for value in values)
    return not isinstance(first, list | tuple) or all(len(value) == len(first) for value in values)


def _completed(graphs: Any) -> list[Any]:
    """The graphs, or copies of them, all with the same types and attributes."""
    stores = [{store._key: store for store in graph.stores} for graph in graphs]
    names = [{key: set(store.keys()) for key, store in each.items()} for each in stores]
    if any(each != names[0] for each in names):
        donors: dict[tuple[Any, str], Any] = {}
        for graph, each in zip(graphs, stores, strict=True):
            for key, store in each.items():
                for name in store:
                    donors.setdefault((key, name), (graph, store))
        graphs = [_with_all(graph, each, donors) for graph, each in zip(graphs, stores, strict=True)]
        stores = [{store._key: store for store in graph.stores} for graph in graphs]
    for key, store in stores[0].items():
        for name, value in store.items():
            if _is_collated_by_parts(value):
                _require_same_parts([each[key][name] for each in stores], _path(key, name))
    return list(graphs)


def _path(key: Any, name: str) -> tuple[Any, ...]:
    return (name,) if key is None else (key, name)


def _is_collated_by_parts(value: Any) -> bool:
    is_list_of_tensors = isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], torch.Tensor)
    return is_list_of_tensors or isinstance(value, Mapping)


def _require_same_parts(values: list[Any], path: tuple[Any, ...]) -> None:
    if not _have_same_parts(values):
        raise BatchMoveError(
            f"cannot collate these graphs: {show(path)} has different keys or lengths in them, and PyG would drop "
            "what the first one lacks. Give it the same parts in every graph, or pass a collate_fn."
        )
    for key in values[0] if isinstance(values[0], Mapping) else ():
        if _is_collated_by_parts(values[0][key]):
            _require_same_parts([value[key] for value in values], (*path, key))


def _with_all(graph: Any, stores: _Stores, donors: dict[tuple[Any, str], Any]) -> Any:
    """A copy of the graph, with an empty value for each attribute that it lacks."""
    whole = copy.copy(graph)
    for (key, name), (donor, store) in donors.items():
        own = stores.get(key)
        if own is not None and name in own:
            continue
        empty = _empty_like(store[name], name, donor, store) if _has_no_rows_for(name, own, store) else None
        if name == "num_nodes" and own is not None and len(own) > 0:
            empty = own.num_nodes  # one graph states it, and another leaves it to be counted
        if empty is None:
            raise BatchMoveError(
                f"cannot collate these graphs: only some have {show(_path(key, name))}, and there is no telling what "
                "it should be for the others. Give every graph a value for it, or pass a collate_fn."
            )
        (whole if key is None else whole[key])[name] = empty
    return whole


def _has_no_rows_for(name: str, own: Any, donors_store: Any) -> bool:
    """Whether a graph has none of the nodes or edges that an attribute describes. `own` is its store, if it has one."""
    key = donors_store._key
    if key is None:  # nodes, edges and the whole graph share one store, so only the name tells them apart
        is_of_edges = name.startswith("edge_") and hasattr(type(own), "num_edges")
        return is_of_edges and own.num_edges == 0
    if own is None or len(own) == 0:
        return True
    return bool((own.num_edges if isinstance(key, tuple) else own.num_nodes) == 0)


def _empty_like(value: Any, name: str, graph: Any, store: Any) -> Any:
    """The value for no nodes or edges; `None` if it is not one that has a row for each."""
    if name == "num_nodes":
        return 0
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and value.ndim > 0:
        axis = graph.__cat_dim__(name, value, store)
        return None if axis is None else value.narrow(axis, 0, 0)
    is_array = isinstance(value, np.ndarray) and value.ndim > 0
    is_list = isinstance(value, list | tuple) and not _is_collated_by_parts(value)
    return value[:0] if is_array or is_list else None
