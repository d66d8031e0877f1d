"""The `collate_fn` for a dataset that was given none: torch's, or PyG's for graphs."""

import importlib
import sys
from collections.abc import Mapping
from typing import Any

from torch.utils.data import default_collate

from batchmove._core.integration import library_of
from batchmove._loaders.collate import PackedCollate
from batchmove._pickles import lasting


def chosen_collate(given: Any) -> Any:
    if type(given) is PackedCollate and given.collate_fn is None:
        return PackedCollate(collate_samples, pin=given.pin)
    return collate_samples if given is None else given


@lasting("collate_samples")
def collate_samples(samples: Any) -> Any:
    if "torch_geometric" in sys.modules and isinstance(samples, list) and _holds_a_graph(samples[0]):
        return importlib.import_module("torch_geometric.loader.dataloader").Collater(None)(samples)
    return default_collate(samples)


def _holds_a_graph(sample: Any, depth: int = 2) -> bool:
    """As in `graph`, `(graph, label)` or `{"pair": (graph, graph)}`."""
    if any(library_of(cls) == "torch_geometric" for cls in type(sample).__mro__):
        return True
    if not depth or not isinstance(sample, Mapping | list | tuple):
        return False
    members = sample.values() if isinstance(sample, Mapping) else sample
    one_of_each_type = {type(member): member for member in members}
    return any(_holds_a_graph(member, depth - 1) for member in one_of_each_type.values())
