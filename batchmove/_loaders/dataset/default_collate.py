"""The `collate_fn` of a `DatasetLoader`: the user's, or else torch's, or PyG's for graphs."""

import functools
import importlib
import sys
from collections.abc import Mapping
from typing import Any

from torch.utils.data import default_collate

from batchmove._core import object_state
from batchmove._core.integration import library_of
from batchmove._loaders.dataset.fetching import collate_reported
from batchmove._loaders.dataset.pinning import collate_to_pin
from batchmove._loaders.dataset.tables import Collated
from batchmove._pickles import lasting
from batchmove._workers.collate import PackedCollate, WorkerCollate


def chosen_collate(given: Any) -> Any:
    if type(given) is PackedCollate and given.collate_fn is None:
        return PackedCollate(collate_samples, pin=given.pin)
    return collate_samples if given is None else given


def is_default(given: Any) -> bool:
    inner = given.collate_fn if type(given) is PackedCollate else given
    return inner is None or inner is default_collate or inner is collate_samples


def dataloaders_collate(given: Any, *, has_workers: bool, pack: bool, reports: bool, pins: bool) -> Any:
    """What torch's DataLoader calls. Packing comes last, so it goes around the report of skipped samples."""
    chosen = chosen_collate(given)
    is_packed = type(chosen) is PackedCollate
    collate_fn, pin = (chosen.collate_fn, chosen.pin) if is_packed else (chosen, False)
    if is_default(given):
        collate_fn = collate_samples  # torch's own would not take a table's whole batch
    if reports:
        collate_fn = functools.partial(collate_reported, collate_fn)
    if pins:
        collate_fn = functools.partial(collate_to_pin, collate_fn)
    if is_packed or (pack and has_workers):
        return PackedCollate(collate_fn, pin=pin)
    return WorkerCollate(collate_fn) if has_workers else collate_fn


@lasting("collate_samples")
def collate_samples(samples: Any) -> Any:
    if type(samples) is Collated:
        return samples.batch
    if type(samples) is not list and library_of(type(samples)) == "tensordict":
        return samples  # its `__getitems__` gave the whole batch, which older releases do not tell torch
    if "torch_geometric" in sys.modules and isinstance(samples, list) and _holds_a_graph(samples[0]):
        return importlib.import_module("batchmove._loaders.dataset.graph_collate").GraphCollater(None)(samples)
    return default_collate(samples)


def _holds_a_graph(sample: Any) -> bool:
    """As in `graph`, `(graph, label)` or `{"pair": (graph, graph)}`."""
    kind = _kind(type(sample))
    if kind is None or kind == "graph":
        return kind is not None
    members = sample.values() if kind == "mapping" else sample
    return any(map(_kind, map(type, members))) and any(map(_holds_a_graph, members))


@object_state.per_class
def _kind(cls: type) -> str | None:
    if any(library_of(base) == "torch_geometric" for base in cls.__mro__):
        return "graph"
    return "mapping" if issubclass(cls, Mapping) else "sequence" if issubclass(cls, list | tuple) else None
