"""DGL's batches of graphs. They move by their own `.to`."""

import importlib
import itertools
from collections.abc import Sequence
from typing import Any

from batchmove._core.errors import Refusal
from batchmove._core.handler import FIRST_AXIS, Along, Bounds
from batchmove._core.integration import Integration
from batchmove._handlers.splitter import Splitter, refuse_rules_inside


class Graphs(Splitter):
    def size(self, obj: Any, along: Along = FIRST_AXIS) -> int:
        _refuse_block(obj)
        return int(obj.batch_size)

    def is_one_sample(self, obj: Any) -> bool:
        return bool(obj.batch_size == 1)

    def take_each(self, obj: Any, bounds: Bounds, along: Along) -> Sequence[Any]:
        refuse_rules_inside(obj, along)
        dgl = importlib.import_module("dgl")
        graphs = dgl.unbatch(obj)
        return [dgl.batch(graphs[start:stop]) for start, stop in itertools.pairwise(bounds)]

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        return importlib.import_module("dgl").batch(list(shards))


def _refuse_block(graph: Any) -> None:
    if graph.is_block:
        raise Refusal(
            "it is a sampled block, whose seeds share their neighbours. To count the seeds, set it to None in dims."
        )


INTEGRATION = Integration(splitters={"dgl.heterograph.DGLGraph": Graphs})
