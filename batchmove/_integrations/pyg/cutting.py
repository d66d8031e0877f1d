"""Cut a PyG batch by graph, without taking the graphs apart.

PyG's `to_data_list` needs valid records, and loses what was added after collation. So each attribute is sliced by its
`Share`, and what collation added to the indices of the shard's first graph is taken off them again.
"""

import itertools
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from batchmove._core import object_state
from batchmove._core.handler import Bounds
from batchmove._core.patterns import Rule
from batchmove._handlers.splitter import refuse_empty_shards
from batchmove._handlers.tensors import relayout
from batchmove._integrations.pyg.shares import Division, Share, dense, is_sparse
from batchmove._integrations.pyg.stores import items_of, record_of, stores_of


def rewrap(plain: Any, like: Any, nodes: Any = None) -> Any:
    """As an `EdgeIndex` or an `Index`, if `like` is one. `nodes` has the size of what each of its rows points at."""
    if not object_state.definer(type(like), "as_tensor"):
        return plain
    facts = ("sort_order", "is_undirected") if like.ndim == 2 else ("is_sorted",)
    known = {fact: getattr(like, fact) for fact in facts}
    if nodes is not None:
        sizes = nodes.flatten().expand(like.ndim).tolist()
        known |= {"sparse_size": tuple(sizes)} if like.ndim == 2 else {"dim_size": sizes[0]}
    return type(like)(plain.contiguous(), **known)


def nodes_of(value: Any) -> torch.Tensor | None:
    """The size of what each row of an `EdgeIndex` or an `Index` points at, if it knows."""
    if not object_state.definer(type(value), "as_tensor"):
        return None
    sizes = value.sparse_size() if value.ndim == 2 else (value.dim_size,)
    return None if None in sizes else torch.tensor(sizes)


def each(function: Any, like: Any, *others: Any) -> Any:
    """Apply `function` to the members of a dict or list, and of others with the same keys."""
    if isinstance(like, Mapping):
        return {key: function(key, member, *(other[key] for other in others)) for key, member in like.items()}
    members = [function(index, member, *(other[index] for other in others)) for index, member in enumerate(like)]
    return object_state.make(type(like), {}, members, {})


def _take(value: Any, share: Any, a: int, b: int) -> Any:
    """What the graphs from `a` to `b` have of one attribute."""
    if share is None or value is None:
        return value
    if isinstance(share, dict):
        return each(lambda _, member, part: _take(member, part, a, b), value, share)
    if isinstance(share, str):
        if not isinstance(value, torch.Tensor):
            return each(lambda _, member: _take(member, share, a, b), value)
        return value[a : b + 1] - value[a] if share == "ptr" else value[(value >= a) & (value < b)] - a
    start, stop = share.slices[a].tolist(), share.slices[b].tolist()
    if isinstance(value, list | tuple):
        return value[start:stop]
    if isinstance(value, np.ndarray):
        rows = np.arange(start, stop) if share.order is None else share.order[start:stop].numpy()
        return value.take(rows, share.axis)
    if is_sparse(value):
        coo = value.to_sparse_coo()
        spans = zip(share.axis, start, stop, strict=True) if isinstance(start, list) else [(share.axis, start, stop)]
        for axis, low, high in spans:
            coo = coo.index_select(axis, torch.arange(low, high, device=value.device))
        return relayout(coo, value)
    plain = dense(value)
    if plain.is_nested:
        return torch.nested.as_nested_tensor(list(plain.unbind()[start:stop]), layout=plain.layout)
    if share.order is None:
        piece = plain.narrow(share.axis, start, stop - start)
    else:
        piece = plain.index_select(share.axis, share.order[start:stop].to(plain.device))
    if share.increments is not None and share.increments[a].any():
        piece = piece - share.increments[a].to(piece)
    nodes = None if share.increments is None else nodes_of(value)
    if nodes is not None:
        after = share.increments[b].flatten() if b < len(share.increments) else nodes
        nodes = after - share.increments[a].flatten()
    return rewrap(piece, value, nodes)


def _records_of(value: Any, share: Any, field: str) -> Any:
    """A share's slices or increments, in the form of PyG's records."""
    if isinstance(share, dict):
        return each(lambda _, member, part: _records_of(member, part, field), value, share)
    return getattr(share, field)


def _narrowed(share: Any, a: int, b: int) -> Any:
    """The share of an attribute in the shard of the graphs from `a` to `b`."""
    if isinstance(share, dict):
        return {key: _narrowed(part, a, b) for key, part in share.items()}
    increments = None if share.increments is None else share.increments[a:b] - share.increments[a]
    return Share(share.axis, share.slices[a : b + 1] - share.slices[a], increments)


class StoreContents(NamedTuple):
    """What one store of a new batch gets."""

    values: dict[str, Any]
    shares: dict[str, Any]
    """Those that are to be recorded."""
    node_counts: list[int] | None


def assemble(like: Any, graphs: int, parts: dict[Any, StoreContents]) -> Any:
    """A batch like `like` with these stores, and with records that fit them."""
    new = type(like).__copy__(like)
    records: dict[str, dict[Any, Any]] = {"slices": {}, "increments": {}}
    for key, store in stores_of(new).items():
        values, shares, node_counts = parts[key]
        store.__dict__.update(_mapping=values, _parent=weakref.ref(new))
        if node_counts is not None:
            values["num_nodes"] = sum(node_counts)
            if "_num_nodes" in store.__dict__:
                store.__dict__["_num_nodes"] = node_counts
        for field, record in records.items():
            own = {name: _records_of(values[name], share, field) for name, share in shares.items()}
            record.update(own if key is None or not own else {key: own})
    if record_of(like, "_slice_dict") is not None:
        main = new.stores[0].__dict__
        main.update(_slice_dict=records["slices"], _inc_dict=records["increments"], _num_graphs=graphs)
    elif record_of(like, "_num_graphs") is not None:
        new.stores[0].__dict__["_num_graphs"] = graphs
    return new


def cut(data: Any, bounds: Bounds, rule: Rule | None) -> list[Any]:
    """A batch for the graphs between each two `bounds`."""
    division = Division(data, rule)
    refuse_empty_shards(bounds, "a batch of graphs")
    spans = list(itertools.pairwise(bounds))
    shards: list[dict[Any, StoreContents]] = [{} for _ in spans]
    for key, store in division.stores.items():
        shares, counts = division.shares(key), division.node_counts(key)
        recorded = division.recorded_names(key, shares)
        for shard, (a, b) in zip(shards, spans, strict=True):
            values = {name: _take(value, shares.get(name), a, b) for name, value in items_of(store).items()}
            narrowed = {name: _narrowed(shares[name], a, b) for name in recorded}
            shard[key] = StoreContents(values, narrowed, counts and counts[a:b])
    return [assemble(data, b - a, shard) for shard, (a, b) in zip(shards, spans, strict=True)]
