"""Find the order in which a collate function puts a batch's samples. Those for RNNs and speech often sort by length.

The function is a black box, so we try it: on some samples together, and on each alone. If `lengths` is `[2]`, `[5]` and
`[3]` for the samples alone and `[5, 3, 2]` for the batch, then the batch holds samples 1, 2 and 0.

Most functions keep the order, which a few such trials show. For any other, each batch is loaded and looked at again.
A dataset's `__getitems__` may sort too, as HDF5 wants its rows in order. It is tried as a collate function of rows.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from batchmove._core.errors import BatchMoveError, UsageError
from batchmove._core.inspect import places_in
from batchmove._core.paths import Path
from batchmove._core.routes import Kind
from batchmove._loaders.dataset import DatasetLoader
from batchmove._loaders.dataset.default_collate import is_default
from batchmove._loaders.dataset.fetching import has_users_getitems
from batchmove._loaders.dataset.in_worker import in_a_worker
from batchmove._loaders.dataset.loader import row_loader_of
from batchmove._loaders.infer import evenly, fetch, good_samples
from batchmove._mover import PLAIN, routes_of
from batchmove._split.layout import array_shape
from batchmove._split.probes import GROUP, Collator, Probe, seeded
from batchmove._workers.collate import without_packing

Fits = NDArray[np.bool_]
"""`fits[sample, place]` says whether that sample may be at that place in the batch."""
Load = Callable[[list[int]], list[Any]]
"""Gives what a `Collator` takes for these rows."""


def as_collated(loader: DatasetLoader, steps: list[list[int]]) -> list[list[int]]:
    """Each step's rows, in the order in which its batch held them.

    Raises:
        BatchMoveError: If their order is changed in a way that cannot be followed.
    """
    collate_fn = without_packing(loader.collate_fn)
    is_known_to_keep_it = is_default(collate_fn) and not has_users_getitems(loader.dataset)
    if is_known_to_keep_it or all(len(rows) < 2 for rows in steps):
        return steps
    row_loader, question = row_loader_of(loader), hash(tuple(map(tuple, steps)))
    if row_loader.found_in_order == question:  # each validation asks again, and a worker may be slow to start
        return steps
    found = in_a_worker(loader, functools.partial(_by_trials, collate_fn, steps))
    if found == steps:
        row_loader.found_in_order = question
    return found


def _by_trials(collate_fn: Any, steps: list[list[int]], dataset: Any) -> list[list[int]]:
    with seeded(0):  # the dataset may draw
        if has_users_getitems(dataset):
            of_rows = Collator(lambda rows: collate_fn(dataset.__getitems__(rows)), routes_of(PLAIN))
            do_rows_ascend = all(rows == sorted(rows) for rows in steps)  # then sorting by row changes nothing
            shows_it = _moves_them_as_given if do_rows_ascend else _reorders
            if any(shows_it(of_rows, sorted(rows)) for rows in _rows_to_try(steps)):
                return [_followed(of_rows, list, rows) or _refuse() for rows in steps]
        return steps if is_default(collate_fn) else _through_collate_fn(collate_fn, dataset, steps)


def _through_collate_fn(collate_fn: Any, dataset: Any, steps: list[list[int]]) -> list[list[int]]:
    collator, load = Collator(collate_fn, routes_of(PLAIN)), functools.partial(fetch, dataset)
    groups = _samples_to_try(dataset, steps)
    if any(_reorders(collator, samples) for samples in groups):
        return [_followed(collator, load, rows) or _refuse() for rows in steps]
    if not any(_would_sort_by_length(collator, samples) for samples in groups[:1]):
        return steps
    found = []
    for rows in steps:
        followed = _followed(collator, load, rows)
        if followed is None and _reorders(collator, load(rows)):  # most are of one length, and so stay as they are
            _refuse()
        found.append(followed or rows)
    return found


def _samples_to_try(dataset: Any, steps: list[list[int]]) -> list[list[Any]]:
    """A read may fail now and then. But if all do, that must not be taken to show that the order is kept."""
    try:
        groups = [samples for rows in _rows_to_try(steps) if len(samples := good_samples(dataset, rows)) > 1]
        return groups or [fetch(dataset, max(steps, key=len)[:GROUP])]
    except UsageError:  # its `__getitems__` makes whole batches
        return []
    except Exception as error:
        error.add_note("batchmove: raised while collect loaded samples again, to see if the collate_fn sorts.")
        raise


def _refuse() -> NoReturn:
    raise BatchMoveError(
        "collect cannot tell which row each output is for: the collate_fn or the dataset's __getitems__ changes the "
        "order of a batch's samples, and loading them again does not show how. Have it keep their order. To pack "
        "sequences that are not sorted, pass enforce_sorted=False."
    )


def _rows_to_try(steps: list[list[int]]) -> list[list[int]]:
    """Rows from all over, since those of one batch are often of one length. But perhaps only those can be collated."""
    rows = [row for step in steps for row in step]
    spread = [rows[place] for place in evenly(len(rows), 2 * GROUP)]
    groups = [spread[::2], spread[1::2], steps[0][:GROUP], steps[-1][:GROUP]]
    return [group for group in groups if len(group) > 1]


def _would_sort_by_length(collator: Collator, samples: list[Any]) -> bool:
    """Where nearly all samples are cut to one length, the trials miss the few short ones. So we make some."""
    first, other = samples[0], samples[-1]
    with contextlib.suppress(Exception):  # a type may refuse to be opened, or to be made shorter
        in_all = set.intersection(*(set(_sizes_in(sample)) for sample in samples))
        longest = [] if collator.same(first, other) else sorted(in_all - {0, 1})[-3:]
        return any(_reorders(collator, [first, _halved(other, length)]) for length in longest)
    return False


def _sizes_in(sample: Any) -> list[int]:
    parts = (place.obj for place in places_in(sample, routes_of(PLAIN)))
    shapes = ((len(part),) if isinstance(part, list | tuple | str) else array_shape(part) for part in parts)
    return [size for shape in shapes for size in shape or ()]


def _halved(part: Any, length: int) -> Any:
    """As it would be with half that length: in each axis, list or text that has it, and each number that states it."""

    def halve(size: int) -> int:
        return size // 2 if size == length else size

    if type(part) is int:
        return halve(part)
    if shape := array_shape(part):
        return part[tuple(slice(halve(size)) for size in shape)]
    if isinstance(part, list | str) and len(part) == length:
        return part[: halve(length)]
    route = routes_of(PLAIN).opening[type(part)]
    if route.kind is not Kind.OPEN:
        return part
    children = route.handler.flatten(part)
    return route.handler.rebuild(part, {key: _halved(child, length) for key, child in children.items()})


def _reorders(collator: Collator, samples: list[Any]) -> bool:
    with contextlib.suppress(Exception):  # samples that were never in one batch need not go together
        if _forgets_the_order(collator, samples):
            return True
    return _moves_them_as_given(collator, samples) or _moves_them_as_given(collator, samples[::-1])


def _forgets_the_order(collator: Collator, samples: list[Any]) -> bool:
    """Whether two samples that differ give the same batch either way round. This holds for any layout."""
    first, *others = samples

    def collated(*pair: Any) -> Any:
        return collator.collate(pair, seed=0).batch

    firsts = collated(first, first)
    for other in others:
        both = collated(first, other)
        if not collator.same(both, collated(other, first)):
            continue
        # If one sample is all padding, or is cropped to the other, the batch does not show that there are two.
        if not collator.same(both, firsts) and not collator.same(both, collated(other, other)):
            return True
    return False


def _moves_them_as_given(collator: Collator, samples: list[Any]) -> bool:
    """Whether no part that tells the samples apart has them in order. Some parts, such as negatives, need not."""
    with contextlib.suppress(Exception):
        alone = [collator.collate([sample], seed=0) for sample in samples]
        by_part = _fits_by_part(collator, collator.collate(samples, seed=0), alone)
        telling = [fits for _, fits in by_part if not fits.all()]
        return bool(telling) and not any(fits.diagonal().all() for fits in telling)
    return False


def _followed(collator: Collator, load: Load, rows: list[int]) -> list[int] | None:
    """The rows in their batch's order, or `None` if that cannot be found."""
    if len(rows) < 2:
        return rows
    samples = load(rows)
    whole, alone = collator.try_to_collate(samples), [collator.try_to_collate([sample]) for sample in samples]
    order = _order_in(collator, whole, alone) if whole and all(alone) else None
    if whole and order:
        followed = [rows[sample] for sample in order]
        resorted = collator.try_to_collate(load(followed))
        if resorted and collator.same(whole.batch, resorted.batch):
            return followed
        # A sort that is not stable has now swapped some ties. Any other change means that the batch is random, or that
        # it tells the step how to undo the sorting.
        again = collator.try_to_collate(load(rows))
        is_repeatable = again is not None and collator.same(whole.batch, again.batch)
        if resorted and is_repeatable and _differ_only_in_order(collator, whole, resorted, alone):
            return followed
    return None


def _differ_only_in_order(collator: Collator, one: Probe, other: Probe, alone: Sequence[Any]) -> bool:
    """Whether the batches are the same, apart from the parts in which each sample can be found."""
    by_sample = {path for path, _ in _fits_by_part(collator, one, alone)}

    def the_rest(probe: Probe) -> list[Any]:
        places = places_in(probe.batch, routes_of(PLAIN), enter=lambda place: place.path not in by_sample)
        return [place.obj for place in places if place.path not in by_sample and place.route.kind is not Kind.OPEN]

    return collator.same(the_rest(one), the_rest(other))


def _order_in(collator: Collator, whole: Probe, alone: Sequence[Any]) -> list[int] | None:
    """The sample at each place of the batch, if there is no doubt."""
    fits = np.ones((whole.size, whole.size), bool)
    for _, part_fits in _fits_by_part(collator, whole, alone):
        fits &= part_fits
    order, left = [0] * whole.size, set(range(whole.size))
    while left:  # "a b" also fits where "a b c" is, so the samples with the fewest places go first
        first = min(left, key=lambda sample: fits[sample].sum())
        places = np.flatnonzero(fits[first])
        rivals = (sample for sample in sorted(left) if np.array_equal(fits[sample], fits[first]))
        equals = [sample for sample in rivals if collator.same(alone[sample].batch, alone[first].batch)]
        if not equals or len(equals) != len(places):
            return None
        for sample, place in zip(equals, places, strict=True):
            order[place] = sample
        fits[:, places] = False
        left -= set(equals)
    return order


def _fits_by_part(collator: Collator, whole: Probe, alone: Sequence[Probe]) -> Iterator[tuple[Path, Fits]]:
    """For each list or axis that has an entry for each sample, and in which every sample can be found."""
    together, *each_alone = (_parts(probe) for probe in (whole, *alone))
    for (path, axis), size in whole.sizes.items():
        if size != whole.size or any(probe.sizes.get((path, axis)) != 1 for probe in alone):
            continue
        part, singles = together[path], [parts[path] for parts in each_alone]
        if isinstance(part, list | tuple):
            fits = np.array([[collator.same(single[0], entry) for entry in part] for single in singles])
        elif _is_dense(part):
            fits = np.array([_holds(part.swapaxes(0, axis), single.swapaxes(0, axis)) for single in singles])
        else:
            continue
        if fits.any(0).all() and fits.any(1).all():
            yield path, fits


def _parts(probe: Probe) -> dict[Path, Any]:
    return {place.path: place.obj for place in places_in(probe.batch, routes_of(PLAIN))}


def _is_dense(part: Any) -> bool:
    is_dense_tensor = isinstance(part, torch.Tensor) and part.layout is torch.strided and not part.is_nested
    return is_dense_tensor or isinstance(part, np.ndarray)


def _holds(rows: Any, single: Any) -> list[bool]:
    """For each of the rows, whether it is the one row of `single`, with padding after it or before it."""
    found = np.zeros(len(rows), bool)
    sizes = single.shape[1:]
    for window in ([slice(size) for size in sizes], [slice(-size, None) for size in sizes]):
        unpadded = rows[(slice(None), *window)]
        if unpadded.shape[1:] == sizes:
            found |= (unpadded == single).reshape(len(rows), -1).all(1).tolist()
    return found.tolist()
