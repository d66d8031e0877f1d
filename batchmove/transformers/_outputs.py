"""Put the outputs of an evaluation's steps into the form that the Trainer gives them, and into dataset order.

That form is NumPy arrays with one row for each sample, in the tuples and dicts that the model returned. Logits of
`(2, 7, 50)` and `(3, 4, 50)` become one array of `(5, 7, 50)`, padded with -100.

Both functions take the name of the output for messages, its value at each step, the number of samples at each step,
and for each sample of the result its place among all the steps' samples.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from transformers.trainer_pt_utils import nested_numpify

from batchmove._core.errors import BatchMoveError
from batchmove._core.paths import type_name

_PADDING = -100


def concatenated(name: str, steps: list[Any], sizes: list[int], order: list[int]) -> Any:
    """All samples in one array for each tensor. As for the Trainer, a list or a tuple holds fields."""
    first = steps[0]
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {key: concatenated(f"{name}[{key!r}]", [step[key] for step in steps], sizes, order) for key in first}
    if isinstance(first, list | tuple):
        if any(len(step) != len(first) for step in steps):
            raise BatchMoveError(
                f"cannot join the steps' {name}: their lengths differ. If such a list has an entry for each sample, "
                "pass eval_do_concat_batches=False to TrainingArguments."
            )
        fields = enumerate(zip(*steps, strict=True))
        joined = [concatenated(f"{name}[{index}]", list(field), sizes, order) for index, field in fields]
        return tuple(joined) if isinstance(first, tuple) else joined
    arrays = [_rows_of(name, step, size) for step, size in zip(_unsqueezed(steps, sizes), sizes, strict=True)]
    if len(axes := {array.ndim for array in arrays}) > 1:
        raise BatchMoveError(
            f"cannot join the steps' {name}: some have {min(axes)} axes and some {max(axes)}. If the model calls "
            "squeeze(), name the axis."
        )
    return _padded_together(arrays)[order]


def one_by_one(name: str, steps: list[Any], sizes: list[int], order: list[int]) -> Any:
    """For `eval_do_concat_batches=False`: a list of batches, each of one sample, since a step's may lie far apart."""
    if steps[0] is None:
        return None
    samples = [_samples_of(name, step, size) for step, size in zip(_unsqueezed(steps, sizes), sizes, strict=True)]
    flat = list(itertools.chain.from_iterable(samples))
    return [flat[place] for place in order]


def _unsqueezed(steps: list[Any], sizes: list[int]) -> list[Any]:
    """A batch of one sample loses its first axis to a model's `squeeze()`, and to the Trainer if it is a bare tensor.

    Under a token budget such batches are common. The other steps show how many axes there should be.
    """
    if not all(isinstance(step, torch.Tensor) for step in steps):
        return steps
    axes = max(step.ndim for step in steps)
    if set(sizes) == {1} and any(step.ndim and len(step) != 1 for step in steps):
        axes += 1  # every step has lost it
    return [step[None] if size == 1 and step.ndim < axes else step for step, size in zip(steps, sizes, strict=True)]


def _samples_of(name: str, output: Any, size: int) -> list[Any]:
    """A list of the batch's length has an entry for each sample, as the labels of object detection do."""
    if output is None:
        return [None] * size
    if isinstance(output, list) and len(output) == size:
        return [[recursively_apply(nested_numpify, sample)] for sample in output]
    if isinstance(output, Mapping):
        by_key = {key: _samples_of(f"{name}[{key!r}]", field, size) for key, field in output.items()}
        return [{key: samples[row] for key, samples in by_key.items()} for row in range(size)]
    if isinstance(output, list | tuple):
        fields = [_samples_of(f"{name}[{index}]", field, size) for index, field in enumerate(output)]
        return [tuple(samples[row] for samples in fields) for row in range(size)]
    return np.split(_rows_of(name, output, size), size)


def _rows_of(name: str, output: Any, size: int) -> Any:
    """A single number, such as a second loss, is repeated for each sample of its batch."""
    array = nested_numpify(output) if isinstance(output, torch.Tensor) else output
    if isinstance(array, np.ndarray) and array.shape[:1] in ((), (size,)):
        return array if array.ndim else array.repeat(size)
    found = f"has the shape {array.shape}" if isinstance(array, np.ndarray) else f"is a {type_name(array)}"
    raise BatchMoveError(
        f"cannot put {name} in dataset order: for a batch of {size} samples it {found}, and has no row for each. Drop "
        "it with ignore_keys, reshape it in preprocess_logits_for_metrics, or measure with batch_eval_metrics=True."
    )


def _padded_together(arrays: list[Any]) -> Any:
    shapes = {array.shape[1:] for array in arrays}
    if len(shapes) == 1:
        return np.concatenate(arrays)
    widest = [max(axis) for axis in zip(*shapes, strict=True)]
    joined = np.full((sum(map(len, arrays)), *widest), np.array(_PADDING).astype(arrays[0].dtype))
    start = 0
    for array in arrays:
        joined[start : start + len(array), *map(slice, array.shape[1:])] = array
        start += len(array)
    return joined
