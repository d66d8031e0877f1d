"""A handler's `rebuild` may compute tensors, as a constructor does with `self.mask = ids != 0`.

They are new at each load, so a graph that captured one would read the first batch's values for ever. Each therefore
gets a fixed tensor too, which takes its place in the rebuilt object.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from batchmove._core.handler import Children
from batchmove._core.inspect import Place, places_in
from batchmove._core.paths import Path
from batchmove._core.routes import Kind
from batchmove._core.walk import Walk
from batchmove._handlers.storage import STORAGE_ROUTES
from batchmove._move.devices import Target
from batchmove._move.own_to.layouts import LAYOUTS
from batchmove._static_batch.fixed_tensors import FixedTensors
from batchmove._static_batch.outline import FixedSlot, refuse


class ComputedTensors:
    """The fixed tensors for what handlers compute from `inputs`."""

    def __init__(self, inputs: FixedTensors, target: Target) -> None:
        self._inputs, self._target = inputs, target
        self._input_ids = set(map(id, inputs.tensors))
        self._by_object: dict[Path, tuple[list[Path], FixedTensors]] = {}

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """A `rebuild` runs after the tensors are filled. If it raises, they all get their old values back."""
        with contextlib.ExitStack() as stack:
            for fixed in (self._inputs, *(fixed for _, fixed in self._by_object.values())):
                stack.enter_context(fixed.undone_on_error())
            yield

    def fix(self, path: Path, old: Any, children: Children, rebuilt: Any) -> Any:
        """`rebuilt`, which a handler has made of `old` and `children`, with fixed tensors for those it computed."""
        given = set(map(id, [*LAYOUTS[type(old)].parts(old), *children.values()])) - {id(rebuilt)}
        places = places_in(rebuilt, STORAGE_ROUTES, prefix=path, enter=lambda place: id(place.obj) not in given)
        computed = {place.path: place.obj for place in places if self._is_computed(place, given)}
        if path not in self._by_object:  # this is the example
            slots = [FixedSlot(place, tensor, tensor.dtype) for place, tensor in computed.items()]
            self._by_object[path] = list(computed), FixedTensors(slots, self._target)
        paths, fixed = self._by_object[path]
        for odd in sorted(computed.keys() ^ paths, key=str):
            refuse(odd, "is computed by a handler for only one of this batch and the example")
        if not computed:
            return rebuilt
        sources = [computed[place] for place in paths]
        fixed.fill(sources)
        in_place_of: dict[int, Any] = dict(zip(map(id, sources), fixed.tensors, strict=True))
        swap = Walk(STORAGE_ROUTES, lambda tensor, dtype=None: in_place_of.setdefault(id(tensor), tensor), path)
        swap.skipped = given
        return swap.run(rebuilt, None)

    def _is_computed(self, place: Place, given: set[int]) -> bool:
        is_new = id(place.obj) not in given and id(place.obj) not in self._input_ids
        is_tensor = place.route.kind is Kind.TENSOR and not isinstance(place.obj, torch.nn.Parameter)
        return is_new and is_tensor and place.obj.device.type == self._target.device.type
