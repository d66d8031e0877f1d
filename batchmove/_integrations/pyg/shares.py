"""Work out how each attribute of a PyG batch is divided among its graphs.

A collated batch records where each graph's share of each attribute lies (`_slice_dict`) and what was added
to its indices (`_inc_dict`). Attributes without a valid record, such as those of a hand-built batch or those
added after collation, are matched by size to the nodes, the edges or the graphs.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from batchmove._core import object_state
from batchmove._core.errors import Refusal
from batchmove._core.paths import as_pattern, dotted, type_name
from batchmove._core.patterns import UNSET, Rule
from batchmove._core.ragged import Ragged
from batchmove._integrations.pyg.stores import RECORDS, graph_count, items_of, record_of, seed_count, stores_of


class Share(NamedTuple):
    """How one value is divided among the graphs."""

    axis: Any
    """For a sparse tensor a tuple, with two axes if it is block-diagonal."""
    slices: torch.Tensor
    """Where each graph's rows start, and then their number."""
    increments: torch.Tensor | None = None
    """For indices: what was added to each graph's, so that they point at its own nodes."""
    order: torch.Tensor | None = None
    """Sorts the rows by graph, where they are not."""


def _pointers(owners: torch.Tensor, graphs: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """From each row's graph, where each graph's rows start; and the order that sorts them, if they need it."""
    owners = owners.cpu()
    slices = torch.nn.functional.pad(torch.bincount(owners, minlength=graphs).cumsum(0), (1, 0))
    return slices, None if bool((owners.diff() >= 0).all()) else owners.argsort(stable=True)


def _has_rows(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


def is_sparse(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is not torch.strided


class Division:
    """Works out the share of every attribute of one batch."""

    def __init__(self, data: Any, rule: Rule | None) -> None:
        self.data, self.rule, self.stores = data, rule, stores_of(data)
        graphs = graph_count(data)
        if graphs is None or seed_count(data) is not None:
            raise Refusal(
                "it is one graph, or one sampled subgraph, which cannot be cut or joined. Use a Batch or a list of "
                "graphs, or sample each shard itself. To give every shard all of it, set its path to None in dims."
            )
        self.graphs = graphs
        self._rewired: dict[Any, bool] = {}
        for key in self.stores:
            self._refuse_missing_graphs(key)

    def _refuse_missing_graphs(self, key: Any) -> None:
        """PyG collates a node or edge type from the graphs that have it, and does not record which those were."""
        if key is None:
            return
        records = [items_of(self.stores[key]).get("ptr"), *(record_of(self.data, "_slice_dict", key) or {}).values()]
        counts = {len(record) - 1 for record in records if isinstance(record, torch.Tensor)}
        if counts - {self.graphs}:
            raise Refusal(
                f"only {min(counts)} of its {self.graphs} graphs had the type {key!r}, and PyG does not record which. "
                "Before they are collated, give every graph every type, with tensors of no rows where it has none."
            )

    def nodes(self, key: Any) -> torch.Tensor | None:
        """Where each graph's nodes of the type `key` start, and then their number. `None` if nothing says."""
        items = items_of(self.stores[key]) if key in self.stores else {}
        if isinstance(items.get("ptr"), torch.Tensor):
            return items["ptr"].cpu()  # type: ignore[no-any-return]
        if not isinstance(items.get("batch"), torch.Tensor):
            return None
        slices, order = _pointers(items["batch"], self.graphs)
        if order is not None:
            raise Refusal("its 'batch' vector is not sorted. Order the nodes by graph.")
        return slices

    def _recorded(self, key: Any, name: str) -> Any:
        """An attribute's share by PyG's records, or `None` if it has none that still fit it."""
        slices, increments = (record_of(self.data, record, key) or {} for record in RECORDS[:2])
        is_per_edge = name.startswith("edge_") and "label" not in name
        if name not in slices or (is_per_edge and self._is_rewired(key)):
            return None
        return self._from_record(key, name, items_of(self.stores[key])[name], slices[name], increments.get(name))

    def _is_rewired(self, key: Any) -> bool:
        """Whether the edges no longer lie where collation put them, though there may be as many."""
        if key not in self._rewired:
            slices, increments = ((record_of(self.data, r, key) or {}).get("edge_index") for r in RECORDS[:2])
            edges = items_of(self.stores[key]).get("edge_index")
            self._rewired[key] = False
            if isinstance(increments, torch.Tensor) and isinstance(edges, torch.Tensor) and increments.any():
                starts = increments.reshape(self.graphs, -1)[1:, 0].contiguous()
                owners = torch.bucketize(dense(edges)[0].cpu().contiguous(), starts, right=True)
                found, order = _pointers(owners, self.graphs)
                is_as_recorded = order is None and isinstance(slices, torch.Tensor) and torch.equal(found, slices)
                self._rewired[key] = not is_as_recorded
        return self._rewired[key]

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
            return Share(0, slices) if len(value) == int(slices[-1]) else None
        if not isinstance(value, torch.Tensor):
            return None
        axis = self.data.__cat_dim__(name, value, self.stores[key]) or 0
        if is_sparse(value):
            return Share(axis if isinstance(axis, tuple) else (axis,), slices)
        return Share(axis, slices, increments) if value.ndim and value.size(axis) == int(slices[-1]) else None

    def _edges(self, key: Any) -> Share | None:
        edges = items_of(self.stores[key]).get("edge_index")
        if not isinstance(edges, torch.Tensor) or is_sparse(edges):
            return None
        return self._recorded(key, "edge_index") or self._indices(key, edges)

    def _indices(self, key: Any, edges: torch.Tensor) -> Share | None:
        """The share of a tensor of node indices, found from the graph that each column points into."""
        source, target = (self.nodes(end) for end in ((key[0], key[-1]) if isinstance(key, tuple) else (key, key)))
        if source is None or target is None:
            return None
        first = torch.atleast_2d(dense(edges))[0].cpu().contiguous()
        if first.numel() and not 0 <= first.min() <= first.max() < source[-1]:
            return None
        slices, order = _pointers(torch.bucketize(first, source[1:].contiguous(), right=True), self.graphs)
        increments = source[:-1] if source is target or key is None else torch.stack([source, target], 1)[:-1, :, None]
        return Share(-1, slices, increments, order)

    def axis(self, key: Any, name: str) -> Any:
        """What the `dims` rules say of an attribute."""
        rule = self.rule if key is None else self.rule and self.rule.step(key)
        rule = rule and rule.step(name)
        return UNSET if rule is None else rule.axis

    def share(self, key: Any, name: str, value: Any) -> Any:
        """A `Share`, a dict of them for a container, or `None` for what every shard gets whole."""
        axis = self.axis(key, name)
        if isinstance(axis, Ragged):
            raise Refusal(f"its {name!r} has a Ragged rule, but PyG's records divide it. Remove the rule.")
        if axis is None:
            return None
        return self._recorded(key, name) or self._guess(key, (name,), value, axis)

    def _guess(self, key: Any, path: tuple[Any, ...], value: Any, axis: Any) -> Any:
        """The share of an attribute with no record. It goes with the nodes, edges or graphs, by its size."""
        name, graphs = path[0], torch.arange(self.graphs + 1)
        if isinstance(value, list | tuple) and len(value) == self.graphs:
            return Share(0, graphs)
        if isinstance(value, Mapping | list | tuple):
            members = value.items() if isinstance(value, Mapping) else enumerate(value)
            return {k: self._guess(key, (*path, k), member, axis) for k, member in members}
        if not _has_rows(value):
            if type_name(value) not in ("SparseTensor", "TensorFrame"):
                return None
            raise Refusal(f"{name!r} is a {type_name(value)}, which is not supported. Collate each shard itself.")
        nodes = self.nodes(key)
        if is_sparse(value) and nodes is not None and value.shape == (int(nodes[-1]),) * 2:
            return Share((0, 1), torch.stack([nodes, nodes], 1))
        holds_integers = isinstance(value, torch.Tensor) and not value.is_floating_point()
        is_index = holds_integers and ("index" in name or name == "face")
        if is_index and axis is UNSET and (share := self._indices(key, value)):
            # One number per graph is a node index only if each points into its own graph.
            per_graph = value.shape == (self.graphs,)
            if not per_graph or (share.order is None and torch.equal(share.slices, graphs)):
                return share
        edges = self._edges(key)
        options = [nodes is not None and Share(0, nodes), edges and edges._replace(increments=None), Share(0, graphs)]
        # As in PyG, the name settles a tie between the number of nodes and the number of edges.
        for option in [options[1], options[0], options[2]] if "edge" in name else options:
            if option and value.shape[0 if axis is UNSET else axis] == int(option.slices[-1]):
                return option._replace(axis=0 if axis is UNSET else axis)
        full = path if key is None else (key, *path)
        raise Refusal(
            f"its '{dotted(full)}' has the shape {tuple(value.shape)}, which is not one row per node, edge or "
            f"graph.\nIf it is shared by all graphs, pass dims={{{as_pattern(('**', name))}: None}}. If not, set it "
            "on each graph before they are collated."
        )

    def shares(self, key: Any) -> dict[str, Any]:
        """The share of each attribute. For a vector that numbers the graphs, it is the word "batch" or "ptr"."""
        items = items_of(self.stores[key])
        shares: dict[str, Any] = {}
        for name, value in items.items():
            base, _, suffix = name.rpartition("_")
            is_marker = suffix in ("batch", "ptr") and (not base or base in items)
            if is_marker and self._recorded(key, name) is None and not isinstance(value, int):
                shares[name] = suffix
            elif name != "num_nodes":
                shares[name] = self.share(key, name, value)
        return shares

    def node_counts(self, key: Any) -> list[int] | None:
        """Each graph's `num_nodes`, if the store has that attribute."""
        if "num_nodes" not in items_of(self.stores[key]):
            return None
        nodes = self.nodes(key)
        return self.stores[key].__dict__.get("_num_nodes") if nodes is None else nodes.diff().tolist()

    def recorded_names(self, key: Any, shares: dict[str, Any]) -> list[str]:
        """The attributes whose shares go into a new batch's records, so that PyG can take its graphs apart."""
        known = record_of(self.data, "_slice_dict", key) or {}
        return [name for name, share in shares.items() if name in known and _is_recordable(share)]


def _is_recordable(share: Any) -> bool:
    return all(map(_is_recordable, share.values())) if isinstance(share, dict) else isinstance(share, Share)


def dense(value: Any) -> Any:
    """PyG's `EdgeIndex` and `Index` as plain tensors."""
    return value.as_tensor() if object_state.definer(type(value), "as_tensor") else value
