"""Run a user's collate function on chosen samples, and leave no trace: the experiments behind `infer_dims`.

The function may pad, sort and augment, so its batches cannot simply be compared with their samples. A `Trial` copes:
it collates `a b c d`, and then `d c b a a a`. Both have the same padding, so if a rule is right, the two batches
fall apart into the same pieces, in whatever order. `a a`, `b b` and so on show what each sample gives with no others.
"""

import contextlib
import copy
import functools
import itertools
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from batchmove._core.errors import BatchMoveError
from batchmove._core.handler import Along, Samples
from batchmove._core.inspect import places_in
from batchmove._core.object_state import all_equal
from batchmove._core.paths import Path
from batchmove._core.routes import ARRAY, SHARED, TENSOR, Kind, Routes
from batchmove._handlers.tensors import TENSOR_ROWS
from batchmove._split.layout import Part, array_shape

GROUP = 8
"""The most different samples that are collated together."""


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the host's global generators, and afterwards put them back, with those of any CUDA device in use."""
    pythons, numpys = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(pythons)
            np.random.set_state(numpys)


class Probe:
    """One batch, with the samples that it was made of."""

    def __init__(self, batch: Any, samples: Sequence[Any], routes: Routes) -> None:
        self.batch, self.samples, self.size, self._routes = batch, samples, len(samples), routes
        self._children: dict[Path, dict[Any, Any]] = {}

    def part(self, path: Path, along: Along | None = None) -> Part:
        """What is at `path`. Its `obj` is `None` if nothing is."""
        obj = self.children(path[:-1]).get(path[-1]) if path else self.batch
        route = self._routes[type(obj)]
        return Part(obj, path, TENSOR_ROWS if route is TENSOR or route is ARRAY else route.handler, along or Along())

    def children(self, path: Path) -> dict[Any, Any]:
        if path not in self._children:
            self._children[path] = self._open(path)
        return self._children[path]

    def _open(self, path: Path) -> dict[Any, Any]:
        part = self.part(path)
        is_open = self._routes[type(part.obj)].kind is Kind.OPEN
        has_children = is_open and part.handler.samples(part.obj, part.along) is Samples.IN_CHILDREN
        return dict(part.handler.flatten(part.obj)) if has_children else {}

    @functools.cached_property
    def sizes(self) -> dict[tuple[Path, int], int]:
        """The length of every axis and every list, by path and axis."""
        sizes: dict[tuple[Path, int], int] = {}
        for place in places_in(self.batch, self._routes):
            shape = (len(place.obj),) if isinstance(place.obj, list | tuple) else array_shape(place.obj)
            sizes |= {(place.path, axis): size for axis, size in enumerate(shape or ())}
        return sizes


class Trial(NamedTuple):
    """The batches that are collated from one group of samples. `base` has each of them once."""

    base: Probe
    again: Probe
    """The same samples in reverse, and then the first one twice more."""
    twins: list[Probe]
    """Each of the samples, twice."""
    padding: set[tuple[tuple[Path, int], int]]
    """Those of the `sizes` of `base` that do not depend on the number of samples."""


class Collator:
    """Runs a collate function on copies of samples, under a seed of its own, and compares what it gives."""

    def __init__(self, collate_fn: Callable[[Any], Any], routes: Routes) -> None:
        self._collate_fn, self.routes, self._seeds = collate_fn, routes.opening, itertools.count(1)

    def collate(self, samples: Sequence[Any], seed: int | None = None) -> Probe:
        with seeded(next(self._seeds) if seed is None else seed):
            try:
                return Probe(self._collate_fn(list(map(self.copy, samples))), samples, self.routes)
            except Exception as error:
                error.add_note(f"batchmove: raised while infer_dims collated copies of {len(samples)} of the samples.")
                raise

    def try_to_collate(self, samples: Sequence[Any], seed: int | None = None) -> Probe | None:
        try:
            return self.collate(samples, seed)
        except Exception:  # some functions take only an even number of samples, or only different ones
            return None

    def copy(self, sample: Any, mirrored: bool = False) -> Any:
        """A copy that the function may change. A `mirrored` one has the same shapes, with its values in reverse."""
        copies: dict[int, Any] = {}
        for place in places_in(sample, self.routes):
            obj = place.obj
            if type(obj) is torch.Tensor:  # `deepcopy` would copy the whole dataset that it is a view of
                copies[id(obj)] = obj.flip(list(range(obj.ndim))) if mirrored else obj.detach().clone()
            elif type(obj) is np.ndarray and mirrored:
                copies[id(obj)] = np.flip(obj).copy()
            elif place.route is SHARED or place.route.kind is Kind.VALUE:
                copies[id(obj)] = obj
        return copy.deepcopy(sample, copies)

    def same(self, a: Any, b: Any) -> bool:
        """Whether two pieces hold the same, but for the rounding of batched arithmetic."""
        ours, theirs = (list(places_in(piece, self.routes)) for piece in (a, b))
        if [(p.path, type(p.obj)) for p in ours] != [(p.path, type(p.obj)) for p in theirs]:
            return False
        return all(_close(x.obj, y.obj) for x, y in zip(ours, theirs, strict=True) if x.route.kind is not Kind.OPEN)


class Prober(Collator):
    """Runs the experiments on one collate function, and answers questions about a part of its batches."""

    def __init__(self, collate_fn: Callable[[Any], Any], groups: Sequence[Sequence[Any]], routes: Routes) -> None:
        """The samples in each of `groups` can be collated together."""
        super().__init__(collate_fn, routes)
        self.trials = [self._trial(kept) for group in groups if len(kept := self._kept(list(group))) > 1]
        if not self.trials:
            raise BatchMoveError(
                "cannot infer dims: the collate function keeps fewer than two of these samples, or gives a batch that "
                "does not grow with them. Give it more samples that it keeps."
            )
        self.probes = [probe for trial in self.trials for probe in (trial.base, trial.again, *trial.twins)]

    def _kept(self, group: list[Any]) -> list[Any]:
        """Without the samples that the function drops: those whose absence changes no size."""
        whole = self.collate(group, seed=0)
        withouts = (self.try_to_collate(group[:n] + group[n + 1 :], seed=0) for n in range(len(group)))
        return [sample for sample, rest in zip(group, withouts, strict=True) if not rest or rest.sizes != whole.sizes]

    def _trial(self, samples: list[Any]) -> Trial:
        twins = [twin for sample in samples if (twin := self.try_to_collate([sample] * 2))]
        samples = samples + samples[: len(samples) % 2]  # mixup may insist on an even number
        base, again = self.collate(samples), self.collate(samples[::-1] + samples[:1] * 2)
        return Trial(base, again, twins, base.sizes.items() & again.sizes.items())

    def cuts_alike(self, cut: Callable[[Probe], list[Any]]) -> bool:
        """Whether `cut`, which gives one piece for each sample, gives the same pieces in every probe."""

        def are_among(pieces: list[Any], others: list[Any]) -> bool:
            return all(any(self.same(piece, other) for other in others) for piece in pieces)

        for trial in self.trials:
            base, again = cut(trial.base), cut(trial.again)
            if not are_among(base, again) or not are_among(again, base):
                return False
            for twin in trial.twins:
                pieces = cut(twin)
                is_comparable = bool(base) and all(twin.sizes.get(place, size) == size for place, size in trial.padding)
                if not are_among(pieces[:1], pieces[1:]) or (is_comparable and not are_among(pieces[:1], base)):
                    return False
        return True

    def is_shared(self, path: Path) -> bool:
        """Whether every shard may have all of a part, which may also be drawn once for each batch."""
        if self.follows_the_padding(path):
            return True
        return self.is_random(path) and not self._grows(path, _number_of_values) and not self.points_at_rows(path)

    def follows_the_padding(self, path: Path) -> bool:
        """Whether a part is a setting, or depends only on the longest sample, as a causal mask does."""
        for trial in self.trials:
            whole, again, *alone = (probe.part(path).obj for probe in (trial.base, trial.again, *trial.twins))
            is_a_setting = all(self.same(whole, one) for one in alone)
            widths = {size for (other, _), size in trial.padding if other != path}
            if not self.same(whole, again) or not (is_a_setting or _is_a_width(whole, alone, widths)):
                return False
        return True

    @functools.cached_property
    def _reruns(self) -> list[Probe]:
        return [self.collate(probe.samples) for probe in self.probes]

    def is_random(self, path: Path) -> bool:
        pairs = zip(self.probes, self._reruns, strict=True)
        return not all(self.same(probe.part(path).obj, rerun.part(path).obj) for probe, rerun in pairs)

    def points_at_rows(self, path: Path) -> bool:
        """Whether a random part holds integers that grow with the batch, as the positions of mixup's partners do."""
        return self._grows(path, _largest_integer)

    @functools.cached_property
    def _small_and_large(self) -> list[list[Probe]]:
        samples = list(itertools.islice(itertools.cycle(self.trials[0].base.samples), GROUP))
        return [[probe for one in samples if (probe := self.try_to_collate([one] * times))] for times in (2, 16)]

    def _grows(self, path: Path, measure: Callable[[Any], int]) -> bool:
        """Whether the `measure` of a random part is far larger for sixteen copies of a sample than for two."""
        small, large = (max([1, *(measure(probe.part(path).obj) for probe in some)]) for some in self._small_and_large)
        return large > 3 * small


def _close(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and a.is_nested:
        return a.size(0) == b.size(0) and all(map(_close, a.unbind(), b.unbind()))
    if array_shape(a) is None:
        return all_equal([one.state_dict() if isinstance(one, torch.nn.Module) else one for one in (a, b)])
    if a.shape != b.shape:
        return 0 in a.shape and 0 in b.shape  # no rows may be `zeros(0)` in one batch and `zeros(0, 4)` in another
    is_inexact_tensor = isinstance(a, torch.Tensor) and (a.is_floating_point() or a.is_complex())
    if is_inexact_tensor and a.dtype == b.dtype:
        return torch.allclose(a.to_dense(), b.to_dense(), rtol=1e-4, atol=1e-6, equal_nan=True)
    is_inexact = isinstance(a, np.ndarray) and a.dtype.kind in "fc"
    return np.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True) if is_inexact else all_equal([a, b])


def _is_a_width(whole: Any, alone: list[Any], widths: set[int]) -> bool:
    """Whether a number, a few, or a shape is the largest that the samples have `alone`, or is another part's width."""
    with contextlib.suppress(RuntimeError, TypeError, ValueError):
        if len(set(shapes := [np.shape(one) for one in alone])) > 1:
            whole, alone = np.shape(whole), shapes
        are_widths = (np.ravel(whole) == np.max(alone, 0)) | np.isin(whole, [*widths])
        return _largest_integer(whole) > 0 and len(are_widths) <= 4 and all(are_widths)
    return False


def _number_of_values(obj: Any) -> int:
    return int(np.prod(array_shape(obj) or operator.length_hint(obj, 1)))


def _largest_integer(obj: Any) -> int:
    """0 for anything but integers."""
    with contextlib.suppress(RuntimeError, TypeError, ValueError):
        numbers = torch.as_tensor(obj)
        if not numbers.is_floating_point() and numbers.dtype is not torch.bool:
            return int(numbers.max())
    return 0
