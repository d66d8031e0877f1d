"""Join PyG batches into one.

The second shard's `edge_index` starts at node 0 again, and must point past the first shard's nodes. So each index is
raised by what collating the earlier graphs would have added to it, which their class's `__inc__` says.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from batchmove._core.errors import Refusal
from batchmove._core.handler import Along
from batchmove._core.object_state import all_equal
from batchmove._core.paths import as_pattern
from batchmove._core.patterns import Rule
from batchmove._handlers.tensors import TENSOR_ROWS, relayout
from batchmove._integrations.pyg.cutting import StoreContents, assemble, cut, each, nodes_of, rewrap
from batchmove._integrations.pyg.shares import Division, Share, dense
from batchmove._integrations.pyg.stores import items_of, stores_of


class _Joint:
    """Joins the attributes of several batches."""

    def __init__(self, shards: Sequence[Any], rule: Rule | None) -> None:
        self.divisions = [Division(shard, rule) for shard in shards]
        self.starts = [0, *itertools.accumulate(division.graphs for division in self.divisions)]
        # The records say what was added to each graph, but not what the last would add to the next.
        self.last_graphs = [cut(d.data, [d.graphs - 1, d.graphs], rule)[0] for d in self.divisions[:-1]]

    def join(self, key: Any, name: str, values: list[Any], shares: list[Any], lasts: list[Any]) -> tuple[Any, Any]:
        """The joined value and its share. `lasts` holds the value for the last graph of each earlier shard."""
        first, share = values[0], shares[0]
        if share is None or first is None:
            may_differ = name == "num_nodes" or self.divisions[0].axis(key, name) is None
            if not may_differ and not all_equal(values):
                raise Refusal(
                    f"the shards differ in {name!r}, which is not per graph. If the first shard's will do, pass "
                    f"dims={{{as_pattern(('**', name))}: None}}."
                )
            return first, None
        if isinstance(share, dict) or (isinstance(share, str) and not isinstance(first, torch.Tensor)):
            pairs = {}  # a dict or a list of tensors is joined member by member
            for k in first if isinstance(first, Mapping) else range(len(first)):
                members, last_members = [value[k] for value in values], [last[k] for last in lasts]
                their_shares = [part if isinstance(part, str) else part[k] for part in shares]
                pairs[k] = self.join(key, k if isinstance(k, str) else name, members, their_shares, last_members)
            return each(lambda k, _: pairs[k][0], first), {k: pair[1] for k, pair in pairs.items()}
        if share == "ptr":
            return _chain(values), None
        if share == "batch":
            return torch.cat([value + start for value, start in zip(values, self.starts, strict=False)]), None
        joined = Share(share.axis, _chain([part.slices for part in shares]))
        if isinstance(first, list | tuple):
            return type(first)(itertools.chain(*values)), joined
        if isinstance(share.axis, tuple):  # a sparse tensor
            is_adjacency = len(share.axis) == 2
            return _block_diagonal(values) if is_adjacency else TENSOR_ROWS.concat(values, Along(*share.axis)), joined
        plain = [dense(value) for value in values]
        if all(part.increments is not None for part in shares):
            offsets = [torch.zeros_like(share.increments[0])]
            for graph, last, part in zip(self.last_graphs, lasts, shares, strict=False):
                step = graph.__inc__(name, last, stores_of(graph)[key])
                offsets.append(offsets[-1] + part.increments[-1] + torch.as_tensor(step, device="cpu"))
            plain = [v + offset.to(v) if offset.any() else v for v, offset in zip(plain, offsets, strict=True)]
            increments = [part.increments + offset for part, offset in zip(shares, offsets, strict=True)]
            joined = joined._replace(increments=torch.cat(increments))
        sizes = [size for size in map(nodes_of, values) if size is not None]
        nodes = sum(sizes) if len(sizes) == len(values) and share.increments is not None else None
        return rewrap(TENSOR_ROWS.concat(plain, Along(share.axis)), first, nodes), joined


def _chain(pointers: Sequence[torch.Tensor]) -> torch.Tensor:
    """Join vectors such as `ptr`: `[0, 2, 5]` and `[0, 3]` give `[0, 2, 5, 8]`."""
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
    """One batch with the graphs of all the shards."""
    joint = _Joint(shards, rule)
    first = joint.divisions[0]
    layouts = [{key: set(items_of(store)) for key, store in d.stores.items()} for d in joint.divisions]
    if any(layout != layouts[0] for layout in layouts):
        raise Refusal("the shards do not have the same attributes. Give each the same ones.")
    parts = {}
    for key, store in first.stores.items():
        shares = [division.shares(key) for division in joint.divisions]
        values, joined_shares = {}, {}
        for name in items_of(store):
            column = [items_of(division.stores[key])[name] for division in joint.divisions]
            lasts = [items_of(stores_of(graph)[key])[name] for graph in joint.last_graphs]
            values[name], joined_shares[name] = joint.join(key, name, column, [own.get(name) for own in shares], lasts)
        recorded = {name: joined_shares[name] for name in first.recorded_names(key, shares[0])}
        counts = [division.node_counts(key) for division in joint.divisions]
        node_counts = None if counts[0] is None else [nodes for shard in counts for nodes in shard or ()]
        parts[key] = StoreContents(values, recorded, node_counts)
    return assemble(shards[0], joint.starts[-1], parts)
