"""`Gather`: merge a model's outputs. They need not agree on a size: one may have a row per graph, one per node."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from batchmove._core.errors import Refusal
from batchmove._core.paths import Path
from batchmove._core.patterns import Rule
from batchmove._core.routes import SHARED
from batchmove._split import list_rules, receipts
from batchmove._split.join import Join, different_things
from batchmove._split.list_facts import collated_size, holds_records, is_alike, is_strings
from batchmove._split.samples import SampleFinder
from batchmove._split.tree import MIXED, Container, List, Part, Tree, descend

_RULES_FOR_INPUTS = (list_rules.records_with_plain_values.__name__, list_rules.varied_shapes.__name__)


class Scattered(NamedTuple):
    """What a wrapper knows of the inputs that the outputs came from."""

    sizes: list[int]
    lists: Mapping[int, tuple[Any, bool]]
    """The shards' lists by their ids, each with whether it is per sample, since a model may pass one on."""


class Gather(Join):
    verb = "gather"

    def __init__(
        self, finder: SampleFinder, pad: Rule | None, device: torch.device, axis: int, inputs: Scattered | None
    ) -> None:
        super().__init__(finder, pad, axis)
        self._device, self._inputs = device, inputs
        self._known: dict[Path, bool] = {}
        self._read_per_sample: set[Path] = set()

    def read(self, trees: list[Tree]) -> None:
        sizes = []
        for number, tree in enumerate(trees):
            receipt = receipts.find(tree) if self._inputs is None else None
            size = self._inputs.sizes[number] if self._inputs else receipt and receipt.size
            self._known |= receipt.lists if receipt else {}
            is_readable = tree.root is not None and (tree.root.rows is not None or bool(tree.groups))
            reading = self.finder.read(tree, self._known, size) if is_readable else None
            for part, verdict in reading.verdicts.items() if reading else ():
                # Outputs by level, such as `[{"logits": ..., "stride": 8}, ...]`, may only look like samples.
                if verdict.per_sample and (size is not None or verdict.reason not in _RULES_FOR_INPUTS):
                    self._read_per_sample.add(part.path)
            sizes.append(reading.size if reading and size is None else size)
        self.sizes = sizes

    def is_shared(self, parts: Sequence[Part]) -> bool:
        return False

    def is_per_sample(self, lists: list[List]) -> bool:
        first, lengths = lists[0], [len(part.items) for part in lists]
        if len(set(lengths)) > 1:
            if (
                isinstance(first.obj, tuple)
                and first.rows is not None
                and lengths != list(self.sizes)
                and not first.by_rule
            ):
                raise Refusal(f"the shards' tuples have the lengths {lengths}. If they are per sample, return lists.")
            return True
        passed_on = self._inputs.lists.get(id(first.obj), (None, None))[1] if self._inputs else None
        for answer in (first.by_rule, passed_on, self._known.get(first.path)):
            if answer is not None:
                return answer
        has_tensors = any(part.rows is not None for part in lists)
        return self._has_tensors_per_sample(lists) if has_tensors else self._has_values_per_sample(lists)

    def _has_tensors_per_sample(self, lists: list[List]) -> bool:
        first = lists[0]
        if isinstance(first.obj, tuple):  # as in torch, a model's tuple is its several outputs
            return False
        fits = self._inputs is None or self.fit_sizes([len(part.items) for part in lists])
        if not first.path and type(first.obj) is list and all(map(holds_records, lists)):  # detections
            return fits
        is_ragged = any(part.rows == MIXED for part in lists) and all(map(is_alike, lists))
        if first.path not in self._read_per_sample and not (is_ragged and self._inputs and fits):
            return False
        # A list of one shape is the several outputs too, if it is the whole output or holds losses of shape [1].
        shapes = {inner.shape for part in lists for inner in descend(part) if inner.shape is not None}
        return holds_records(first) or len(shapes) > 1 or (bool(first.path) and shapes != {(1,)})

    def _has_values_per_sample(self, lists: list[List]) -> bool:
        first = lists[0]
        if all(is_strings(part) or not part.items for part in lists):
            return True
        if any(isinstance(item, torch.Tensor) for item in first.items):
            return False
        are_as_long = None not in self.sizes and self.fit_sizes([len(part.items) for part in lists])
        if isinstance(first.obj, tuple):
            return bool(first.path) and are_as_long
        return are_as_long or [collated_size(part) or -1 for part in lists] != list(self.sizes)

    def join_values(self, values: Sequence[Any], path: Path, owner: Container | None) -> Any:
        first = values[0]
        if all(value is None for value in values) or self._is_a_setting(first, owner):
            return first
        if any(isinstance(value, torch.Tensor) for value in values):
            if not all(isinstance(value, torch.Tensor | numbers.Number) for value in values):
                raise different_things(values)
            return torch.stack([torch.as_tensor(value, device=self._device) for value in values])
        if all(isinstance(value, int | float | complex | np.number | np.bool_) for value in values):
            return torch.tensor([v.item() if isinstance(v, np.generic) else v for v in values], device=self._device)
        return np.stack(values) if all(isinstance(value, np.ndarray) for value in values) else list(values)

    def _is_a_setting(self, value: Any, owner: Container | None) -> bool:
        """Whether a value describes its owner, and is no result."""
        if self.finder.routes.opening[type(value)] is SHARED:
            return True
        is_a_flag = type(value) is bool and owner is not None and owner.handler.traits.is_guess
        return is_a_flag or (owner is not None and isinstance(value, torch.Size | torch.dtype | torch.device))
