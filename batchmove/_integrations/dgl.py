"""DGL's batches of graphs. They move by their own `.to`, so only cutting needs help.

A batch is one large graph whose edges point at its nodes, and cutting its tensors by rows would break them. DGL's own
`unbatch` and `batch` renumber them.
"""

import importlib
import itertools
from collections.abc import Sequence
from typing import Any

from batchmove._core.errors import Refusal
from batchmove._core.handler import FIRST_AXIS, Along, Bounds
from batchmove._core.integration import Integration
from batchmove._handlers.splitter import Splitter, refuse_empty_shards, refuse_rules_inside


class Graphs(Splitter):
    def size(self, obj: Any, along: Along = FIRST_AXIS) -> int:
        _refuse_block(obj)
        return int(obj.batch_size)

    def is_one_sample(self, obj: Any) -> bool:
        return bool(obj.batch_size == 1)

    def take_each(self, obj: Any, bounds: Bounds, along: Along) -> Sequence[Any]:
        refuse_rules_inside(obj, along)
        refuse_empty_shards(bounds, "a batch of graphs")
        dgl = importlib.import_module("dgl")
        graphs = dgl.unbatch(obj)
        shards = [dgl.batch(graphs[start:stop]) for start, stop in itertools.pairwise(bounds)]
        _refuse_attributes(obj, shards[0])
        return shards

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        joined = importlib.import_module("dgl").batch(list(shards))
        _refuse_attributes(shards[0], joined)
        return joined


def _refuse_attributes(original: Any, new: Any) -> None:
    if lost := sorted(name for name in vars(original).keys() - vars(new).keys() if not name.startswith("_")):
        raise Refusal(f"DGL's batching would drop its attribute {lost[0]!r}. Put that beside the graph, in the batch.")


def _refuse_block(graph: Any) -> None:
    if graph.is_block:
        raise Refusal(
            "it is a sampled block, whose seeds share their neighbours. To count the seeds, set it to None in dims."
        )


INTEGRATION = Integration(splitters={"dgl.heterograph.DGLGraph": Graphs})
