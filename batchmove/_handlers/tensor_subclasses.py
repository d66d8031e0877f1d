"""Cut and join subclasses of `Tensor`, so that they keep their type and their attributes.

The subclass's own slicing and `torch.cat` go first. What those drop is put back: torchvision's `BoundingBoxes`,
for one, come back as a plain tensor with no `canvas_size`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from batchmove._core import object_state
from batchmove._core.errors import Refusal
from batchmove._core.object_state import all_equal
from batchmove._core.paths import Path, dotted, type_name


def has_state(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that slicing or `torch.cat` may lose something of."""
    return type(tensor) not in (torch.Tensor, torch.nn.Parameter)


def take(tensor: Any, start: int, stop: int, axis: int) -> Any:
    """The rows from `start` to `stop`. An attribute with an entry for each row is cut too."""
    axis %= tensor.ndim
    piece = tensor[(slice(None),) * axis + (slice(start, stop),)] if axis else tensor[start:stop]
    if _wraps_other_tensors(tensor):
        return piece
    piece = _as_type_of(tensor, piece)
    for name, value in vars(tensor).items():
        if vars(piece).get(name, value) is value:  # its own slicing dropped it, or only passed it on
            vars(piece)[name] = _take_attribute(value, tensor.size(axis), start, stop)
    return piece


def concat(shards: Sequence[Any], axis: int) -> Any:
    """Undo `take`. An attribute that is not per sample must be the same in every shard."""
    first, joined = shards[0], torch.cat(list(shards), axis)
    if _wraps_other_tensors(first):
        return joined
    if odd := {name for shard in shards for name in vars(shard).keys() ^ vars(first).keys()}:
        raise Refusal(f"only some shards have the attribute {min(odd)!r}. Give each the same ones.")
    joined = _as_type_of(first, joined)
    sizes = [shard.size(axis) for shard in shards]
    for name, value in vars(first).items():
        if all_equal([vars(joined).get(name, value), value]):  # its own `cat` did not join it
            values = [vars(shard)[name] for shard in shards]
            vars(joined)[name] = _join_attribute(values, sizes, (type_name(first), name))
    return joined


def with_state_of(original: Any, result: Any) -> Any:
    """`result`, with the type and the attributes of `original`."""
    if not has_state(original) or _wraps_other_tensors(original):
        return result
    result = _as_type_of(original, result)
    vars(result).update(vars(original))
    return result


def _wraps_other_tensors(tensor: Any) -> bool:
    """Such a subclass, as `DTensor` is, sees every operator and so looks after its own state."""
    return object_state.definer(type(tensor), "__torch_dispatch__") not in torch.Tensor.__mro__


def _as_type_of(original: Any, result: Any) -> Any:
    return result.as_subclass(type(original)) if type(result) is torch.Tensor else result


def _is_per_sample(value: Any, size: int) -> bool:
    """Tuples do not count: they hold such things as a height and a width."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim > 0 and len(value) == size
    return isinstance(value, list) and len(value) == size


def _is_collated_texts(value: Any, size: int) -> bool:
    """`default_collate` turns each sample's list of strings into a tuple for each position."""
    return bool(value) and all(type(c) is tuple and len(c) == size and set(map(type, c)) == {str} for c in value)


def _take_attribute(value: Any, size: int, start: int, stop: int) -> Any:
    if type(value) is dict:
        return {key: _take_attribute(item, size, start, stop) for key, item in value.items()}
    if type(value) is list and _is_collated_texts(value, size):
        return [column[start:stop] for column in value]
    return value[start:stop] if _is_per_sample(value, size) else value


def _join_attribute(values: list[Any], sizes: list[int], path: Path) -> Any:
    first = values[0]
    if type(first) is dict and all(isinstance(value, Mapping) and value.keys() == first.keys() for value in values):
        return {key: _join_attribute([value[key] for value in values], sizes, (*path, key)) for key in first}
    if type(first) is list and all(map(_is_collated_texts, values, sizes)) and len(set(map(len, values))) == 1:
        return [sum(columns, ()) for columns in zip(*values, strict=True)]
    is_one_object = all(value is first for value in values)
    if not is_one_object and all(map(_is_per_sample, values, sizes)):
        if isinstance(first, list):
            return [item for value in values for item in value]
        return torch.cat(values) if isinstance(first, torch.Tensor) else np.concatenate(values)
    if not all_equal(values):
        raise Refusal(
            f"the shards differ in {dotted(path)}, which is not one value for each sample. Give each the same one, "
            f"or register a Handler with size, take and concat for {path[0]}."
        )
    return first
