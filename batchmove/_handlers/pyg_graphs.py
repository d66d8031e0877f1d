"""Cut a PyG batch by graph, and join such batches, without taking the graphs apart.

A collated batch records where each graph's share of each attribute lies (`_slice_dict`) and what was added
to its indices (`_inc_dict`). Attributes without a valid record, such as those of a hand-built batch or those
added after collation, are matched by size to the nodes, the edges or the graphs.
"""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from batchmove import _anatomy
from batchmove._errors import Refusal
from batchmove._handlers.tensors import join_rows, relayout
from batchmove._paths import as_pattern, dotted, type_name
from batchmove._route import Bounds
from batchmove._rules import UNSET, Rule

RECORDS = ("_slice_dict", "_inc_dict", "_num_graphs", "_num_nodes")


class _Share(NamedTuple):
    """How one value is divided among the graphs."""

    axis: Any  # for a sparse tensor a tuple, with two axes if it is block-diagonal
    slices: torch.Tensor
    increments: torch.Tensor | None = None
    order: torch.Tensor | None = None  # sorts the rows by graph, where they are not


def _items(store: Any) -> dict[str, Any]:
    return store.__dict__["_mapping"]  # type: ignore[no-any-return]


def _stores(data: Any) -> dict[Any, Any]:
    return {store.__dict__.get("_key"): store for store in data.stores}


def _record(data: Any, name: str, key: Any = None) -> Any:
    """The collation record `name`: the whole of it, or the part for the store `key`."""
    record = data.stores[0].__dict__.get(name)
    return record if key is None or record is None else record.get(key)


def _graph_count(data: Any) -> int | None:
    if (recorded := _record(data, "_num_graphs")) is not None:
        return int(recorded)
    stores = [_items(store) for store in data.stores]
    for items in stores:
        if isinstance(items.get("ptr"), torch.Tensor):
            return len(items["ptr"]) - 1
    vectors = [items["batch"] for items in stores if isinstance(items.get("batch"), torch.Tensor)]
    return max((int(vector.max()) + 1 for vector in vectors if vector.numel()), default=None)


def _is_events(data: Any) -> bool:
    return any(base.__name__ == "TemporalData" for base in type(data).__mro__)


def is_batch(data: Any) -> bool:
    names = (name for store in data.stores for name in _items(store))
    return _record(data, "_num_graphs") is not None or _is_events(data) or not {"ptr", "batch"}.isdisjoint(names)


def _seeds(data: Any) -> int | None:
    """The number of seed nodes of a subgraph from a neighbour sampler."""
    sizes = (_items(store).get("batch_size") for store in data.stores)
    return next((size for size in sizes if type(size) is int), None)


def count(data: Any) -> int | None:
    if _is_events(data) and _record(data, "_num_graphs") is None:
        return None  # its samples are events, which are plain rows
    graphs = _graph_count(data)
    return (_seeds(data) or 1) if graphs is None else graphs


def _pointers(owners: torch.Tensor, graphs: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    owners = owners.cpu()
    slices = torch.nn.functional.pad(torch.bincount(owners, minlength=graphs).cumsum(0), (1, 0))
    return slices, None if bool((owners.diff() >= 0).all()) else owners.argsort(stable=True)


def _has_rows(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


def _is_sparse(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is not torch.strided


class _Division:
    """Works out the share of every attribute of one batch."""

    def __init__(self, data: Any, rule: Rule | None) -> None:
        self.data, self.rule, self.stores = data, rule, _stores(data)
        graphs = _graph_count(data)
        if graphs is None:
            raise Refusal(
                "it is one graph, which cannot be cut or joined. Use a Batch, or a list of graphs; to give "
                "every shard the whole graph, set its path to None in dims."
            )
        self.graphs = graphs

    def nodes(self, key: Any) -> torch.Tensor | None:
        items = _items(self.stores[key]) if key in self.stores else {}
        if isinstance(items.get("ptr"), torch.Tensor):
            return items["ptr"].cpu()  # type: ignore[no-any-return]
        if not isinstance(items.get("batch"), torch.Tensor):
            return None
        slices, order = _pointers(items["batch"], self.graphs)
        if order is not None:
            raise Refusal("its 'batch' vector is not sorted. Order the nodes by graph.")
        return slices

    def _recorded(self, key: Any, name: str) -> Any:
        slices, increments = (_record(self.data, record, key) or {} for record in RECORDS[:2])
        if name not in slices:
            return None
        return self._from_record(key, name, _items(self.stores[key])[name], slices[name], increments.get(name))

    def _from_record(self, key: Any, name: str, value: Any, slices: Any, increments: Any) -> Any:
        if not isinstance(slices, torch.Tensor):  # a dict or list of tensors, collated member by member
            names = list(slices) if isinstance(slices, Mapping) else range(len(slices))
            if not isinstance(value, Mapping | list) or len(value) != len(names):
                return None
            shares = {
                n: self._from_record(key, n if isinstance(n, str) else name, value[n], slices[n], increments[n])
                for n in names
            }
            return None if any(share is None for share in shares.values()) else shares
        if isinstance(value, list):
            return _Share(0, slices) if len(value) == int(slices[-1]) else None
        if not isinstance(value, torch.Tensor):
            return None
        axis = self.data.__cat_dim__(name, value, self.stores[key]) or 0
        if _is_sparse(value):
            return _Share(axis if isinstance(axis, tuple) else (axis,), slices)
        return _Share(axis, slices, increments) if value.ndim and value.size(axis) == int(slices[-1]) else None

    def _edges(self, key: Any) -> _Share | None:
        edges = _items(self.stores[key]).get("edge_index")
        if not isinstance(edges, torch.Tensor) or _is_sparse(edges):
            return None
        return self._recorded(key, "edge_index") or self._indices(key, edges)

    def _indices(self, key: Any, edges: torch.Tensor) -> _Share | None:
        """The share of a tensor of node indices, found from the graph that each column points into."""
        source, target = (self.nodes(end) for end in ((key[0], key[-1]) if isinstance(key, tuple) else (key, key)))
        if source is None or target is None:
            return None
        first = torch.atleast_2d(_dense(edges))[0].cpu().contiguous()
        slices, order = _pointers(torch.bucketize(first, source[1:].contiguous(), right=True), self.graphs)
        increments = source[:-1] if source is target or key is None else torch.stack([source, target], 1)[:-1, :, None]
        return _Share(-1, slices, increments, order)

    def share(self, key: Any, name: str, value: Any) -> Any:
        """A `_Share`, a dict of them for a container, or `None` for what every shard gets whole."""
        rule = self.rule if key is None else self.rule and self.rule.step(key)
        rule = rule and rule.step(name)
        axis = UNSET if rule is None else rule.axis
        if axis is None:
            return None
        return self._recorded(key, name) or self._guess(key, (name,), value, axis)

    def _guess(self, key: Any, path: tuple[Any, ...], value: Any, axis: Any) -> Any:
        name, graphs = path[0], torch.arange(self.graphs + 1)
        if isinstance(value, list | tuple) and len(value) == self.graphs:
            return _Share(0, graphs)
        if isinstance(value, Mapping | list | tuple):
            members = value.items() if isinstance(value, Mapping) else enumerate(value)
            return {k: self._guess(key, (*path, k), member, axis) for k, member in members}
        if not _has_rows(value):
            if type_name(value) not in ("SparseTensor", "TensorFrame"):
                return None
            raise Refusal(f"{name!r} is a {type_name(value)}, which is not supported. Collate each shard itself.")
        nodes = self.nodes(key)
        if _is_sparse(value) and nodes is not None and value.shape == (int(nodes[-1]),) * 2:
            return _Share((0, 1), torch.stack([nodes, nodes], 1))
        is_index = ("index" in name or name == "face") and isinstance(value, torch.Tensor)
        if is_index and not value.is_floating_point() and (share := self._indices(key, value)):
            return share
        edges = self._edges(key)
        options = [nodes is not None and _Share(0, nodes), edges and edges._replace(increments=None), _Share(0, graphs)]
        # As in PyG, the name settles a tie between the number of nodes and the number of edges.
        for option in [options[1], options[0], options[2]] if "edge" in name else options:
            if option and value.shape[0 if axis is UNSET else axis] == int(option.slices[-1]):
                return option._replace(axis=0 if axis is UNSET else axis)
        full = path if key is None else (key, *path)
        raise Refusal(
            f"its '{dotted(full)}' has the shape {tuple(value.shape)}, which is not one row per node, edge or "
            f"graph.\nIf it is shared by all graphs, pass dims={{{as_pattern(('**', name))}: None}}."
        )

    def shares(self, key: Any) -> dict[str, Any]:
        """The share of each attribute. Those that number the graphs or point into them are markers."""
        items = _items(self.stores[key])
        shares: dict[str, Any] = {}
        for name, value in items.items():
            base, _, suffix = name.rpartition("_")
            is_marker = suffix in ("batch", "ptr") and (not base or base in items)
            if is_marker and self._recorded(key, name) is None and not isinstance(value, int):
                shares[name] = suffix
            elif name != "num_nodes":
                shares[name] = self.share(key, name, value)
        return shares


def _dense(value: Any) -> Any:
    """PyG's `EdgeIndex` and `Index` as plain tensors."""
    return value.as_tensor() if _anatomy.definer(type(value), "as_tensor") else value


def _rewrap(plain: Any, like: Any) -> Any:
    if not _anatomy.definer(type(like), "as_tensor"):
        return plain
    facts = ("sort_order", "is_undirected") if like.ndim == 2 else ("is_sorted",)
    return type(like)(plain.contiguous(), **{fact: getattr(like, fact) for fact in facts})


def _each(function: Any, like: Any, *others: Any) -> Any:
    """Apply `function` to the members of a dict or list, and of others with the same keys."""
    if isinstance(like, Mapping):
        return {key: function(key, member, *(other[key] for other in others)) for key, member in like.items()}
    members = [function(index, member, *(other[index] for other in others)) for index, member in enumerate(like)]
    return _anatomy.make(type(like), {}, members, {})


def _take(value: Any, share: Any, a: int, b: int) -> Any:
    if share is None or value is None:
        return value
    if isinstance(share, dict):
        return _each(lambda _, member, part: _take(member, part, a, b), value, share)
    if isinstance(share, str):
        if not isinstance(value, torch.Tensor):
            return _each(lambda _, member: _take(member, share, a, b), value)
        return value[a : b + 1] - value[a] if share == "ptr" else value[(value >= a) & (value < b)] - a
    start, stop = share.slices[a].tolist(), share.slices[b].tolist()
    if isinstance(value, list | tuple):
        return value[start:stop]
    if isinstance(value, np.ndarray):
        rows = np.arange(start, stop) if share.order is None else share.order[start:stop].numpy()
        return value.take(rows, share.axis)
    if _is_sparse(value):
        coo = value.to_sparse_coo()
        spans = zip(share.axis, start, stop, strict=True) if isinstance(start, list) else [(share.axis, start, stop)]
        for axis, low, high in spans:
            coo = coo.index_select(axis, torch.arange(low, high, device=value.device))
        return relayout(coo, value)
    plain = _dense(value)
    if plain.is_nested:
        return torch.nested.as_nested_tensor(list(plain.unbind()[start:stop]), layout=plain.layout)
    if share.order is None:
        piece = plain.narrow(share.axis, start, stop - start)
    else:
        piece = plain.index_select(share.axis, share.order[start:stop].to(plain.device))
    if share.increments is not None and share.increments[a].any():
        piece = piece - share.increments[a].to(piece)
    return _rewrap(piece, value)


def _records_of(value: Any, share: Any, field: str) -> Any:
    """A share's slices or increments, in the form of PyG's records."""
    if isinstance(share, dict):
        return _each(lambda _, member, part: _records_of(member, part, field), value, share)
    return getattr(share, field)


def _is_recordable(share: Any) -> bool:
    return all(map(_is_recordable, share.values())) if isinstance(share, dict) else isinstance(share, _Share)


def _narrowed(share: Any, a: int, b: int) -> Any:
    if isinstance(share, dict):
        return {key: _narrowed(part, a, b) for key, part in share.items()}
    increments = None if share.increments is None else share.increments[a:b] - share.increments[a]
    return _Share(share.axis, share.slices[a : b + 1] - share.slices[a], increments)


def _assemble(like: Any, graphs: int, parts: dict[Any, tuple[dict[str, Any], dict[str, Any], Any]]) -> Any:
    """A batch like `like`, from each store's values, the shares to record, and the node counts."""
    new = type(like).__copy__(like)
    records: dict[str, dict[Any, Any]] = {"slices": {}, "increments": {}}
    for key, store in _stores(new).items():
        values, shares, node_counts = parts[key]
        store.__dict__.update(_mapping=values, _parent=weakref.ref(new))
        if node_counts is not None:
            values["num_nodes"] = sum(node_counts)
            if "_num_nodes" in store.__dict__:
                store.__dict__["_num_nodes"] = node_counts
        for field, record in records.items():
            own = {name: _records_of(values[name], share, field) for name, share in shares.items()}
            record.update(own if key is None or not own else {key: own})
    if _record(like, "_slice_dict") is not None:
        main = new.stores[0].__dict__
        main.update(_slice_dict=records["slices"], _inc_dict=records["increments"], _num_graphs=graphs)
    elif _record(like, "_num_graphs") is not None:
        new.stores[0].__dict__["_num_graphs"] = graphs
    return new


def _node_counts(division: _Division, key: Any) -> list[int] | None:
    store = division.stores[key]
    if "num_nodes" not in _items(store):
        return None
    nodes = division.nodes(key)
    return store.__dict__.get("_num_nodes") if nodes is None else nodes.diff().tolist()


def _recorded_names(division: _Division, key: Any, shares: dict[str, Any]) -> list[str]:
    known = _record(division.data, "_slice_dict", key) or {}
    return [name for name, share in shares.items() if name in known and _is_recordable(share)]


def cut(data: Any, bounds: Bounds, rule: Rule | None) -> list[Any]:
    division = _Division(data, rule)
    stores = {}
    for key, store in division.stores.items():
        shares = division.shares(key)
        stores[key] = (_items(store), shares, _recorded_names(division, key, shares), _node_counts(division, key))
    return [
        _assemble(
            data,
            b - a,
            {
                key: (
                    {name: _take(value, shares.get(name), a, b) for name, value in items.items()},
                    {name: _narrowed(shares[name], a, b) for name in recorded},
                    None if counts is None else counts[a:b],
                )
                for key, (items, shares, recorded, counts) in stores.items()
            },
        )
        for a, b in itertools.pairwise(bounds)
    ]


class _Joint:
    """Joins the attributes of several batches."""

    def __init__(self, shards: Sequence[Any], rule: Rule | None) -> None:
        self.divisions = [_Division(shard, rule) for shard in shards]
        self.starts = [0, *itertools.accumulate(division.graphs for division in self.divisions)]
        # The records say what was added to each graph, but not what the last would add to the next.
        self.last_graphs = [cut(d.data, [d.graphs - 1, d.graphs], rule)[0] for d in self.divisions[:-1]]

    def join(self, key: Any, name: str, values: list[Any], shares: list[Any], lasts: list[Any]) -> tuple[Any, Any]:
        """The joined value and its share. `lasts` holds the value for the last graph of each earlier shard."""
        first, share = values[0], shares[0]
        if share is None or first is None:
            return first, None
        if isinstance(share, dict) or (isinstance(share, str) and not isinstance(first, torch.Tensor)):
            pairs = {
                k: self.join(
                    key,
                    k if isinstance(k, str) else name,
                    [value[k] for value in values],
                    [part if isinstance(part, str) else part[k] for part in shares],
                    [last[k] for last in lasts],
                )
                for k in (first if isinstance(first, Mapping) else range(len(first)))
            }
            return _each(lambda k, _: pairs[k][0], first), {k: pair[1] for k, pair in pairs.items()}
        if share == "ptr":
            return _chain(values), None
        if share == "batch":
            return torch.cat([value + start for value, start in zip(values, self.starts, strict=False)]), None
        joined = _Share(share.axis, _chain([part.slices for part in shares]))
        if isinstance(first, list | tuple):
            return type(first)(itertools.chain(*values)), joined
        if isinstance(share.axis, tuple):
            return _block_diagonal(values) if len(share.axis) == 2 else join_rows(values, *share.axis), joined
        plain = [_dense(value) for value in values]
        if share.increments is not None:
            offsets = [torch.zeros_like(share.increments[0])]
            for graph, last, part in zip(self.last_graphs, lasts, shares, strict=False):
                step = graph.__inc__(name, last, _stores(graph)[key])
                offsets.append(offsets[-1] + part.increments[-1] + torch.as_tensor(step, device="cpu"))
            plain = [v + offset.to(v) if offset.any() else v for v, offset in zip(plain, offsets, strict=True)]
            increments = [part.increments + offset for part, offset in zip(shares, offsets, strict=True)]
            joined = joined._replace(increments=torch.cat(increments))
        return _rewrap(join_rows(plain, share.axis), first), joined


def _chain(pointers: Sequence[torch.Tensor]) -> torch.Tensor:
    parts = [pointers[0]]
    for pointer in pointers[1:]:
        parts.append(pointer[1:] + parts[-1][-1])
    return torch.cat(parts)


def _block_diagonal(matrices: Sequence[torch.Tensor]) -> torch.Tensor:
    blocks = [matrix.to_sparse_coo().coalesce() for matrix in matrices]
    corners = torch.tensor([(0, 0), *(block.shape[:2] for block in blocks)]).cumsum(0)
    indices = [b.indices() + corner[:, None].to(b.device) for b, corner in zip(blocks, corners, strict=False)]
    size = (*corners[-1].tolist(), *blocks[0].shape[2:])
    values = torch.cat([block.values() for block in blocks])
    return relayout(torch.sparse_coo_tensor(torch.cat(indices, 1), values, size, check_invariants=False), matrices[0])


def join(shards: Sequence[Any], rule: Rule | None) -> Any:
    joint = _Joint(shards, rule)
    first = joint.divisions[0]
    layouts = [{key: set(_items(store)) for key, store in d.stores.items()} for d in joint.divisions]
    if any(layout != layouts[0] for layout in layouts):
        raise Refusal("the shards do not have the same attributes. Give each the same ones.")
    parts = {}
    for key, store in first.stores.items():
        shares = [division.shares(key) for division in joint.divisions]
        pairs = {
            name: joint.join(
                key,
                name,
                [_items(division.stores[key])[name] for division in joint.divisions],
                [share.get(name) for share in shares],
                [_items(_stores(graph)[key])[name] for graph in joint.last_graphs],
            )
            for name in _items(store)
        }
        counts = [_node_counts(division, key) for division in joint.divisions]
        parts[key] = (
            {name: value for name, (value, _) in pairs.items()},
            {name: pairs[name][1] for name in _recorded_names(first, key, shares[0])},
            None if counts[0] is None else [nodes for shard in counts for nodes in shard or ()],
        )
    return _assemble(shards[0], joint.starts[-1], parts)
