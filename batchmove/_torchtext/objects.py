"""Recognise, copy and pickle torchtext's other objects: Datasets, Fields, vocabularies and iterators.

None of them survives a pickle as it is. A Dataset answers to every attribute, `__setstate__` included, and an iterator
that has begun holds a generator. That is why a legacy program cannot be spawned.
"""

import copy
import inspect
import random
from collections.abc import Iterator, KeysView
from typing import Any

import numpy as np

from batchmove._core import object_state
from batchmove._core.integration import PicklingHelp, Resumption
from batchmove._pickles import lasting
from batchmove._torchtext.batch import DatasetView, is_bookkeeping


def torchtext_kind(cls: type) -> set[str]:
    """The names of the legacy torchtext classes that `cls` is or inherits from."""
    homes = ("torchtext.data.", "torchtext.legacy.", "torchtext.vocab")
    return {base.__name__ for base in cls.__mro__ if str(base.__module__).startswith(homes)}


def stock_class(obj: Any, name: str) -> Any:
    """torchtext's own class of that name among the bases of `obj`, if any."""
    bases = type(obj).__mro__
    return next((b for b in bases if b.__name__ == name and b.__module__.startswith("torchtext.")), None)


def is_stock(obj: Any, *methods: str) -> bool:
    owners = (object_state.definer(type(obj), method) for method in methods)
    return vars(obj).keys().isdisjoint(methods) and all(o and o.__module__.startswith("torchtext.") for o in owners)


def is_torchtext_iterator(obj: object) -> bool:
    return stock_class(obj, "Iterator") is not None


def has_own_shuffler(iterator: Any) -> bool:
    """Whether the user has put something else in the place of torchtext's `random_shuffler`."""
    return not is_stock(iterator.random_shuffler, "__call__")


def reseeded(iterator: Any, seed: int, **changes: Any) -> Any:
    """An unstarted copy of a torchtext iterator whose own randomness follows `seed`."""
    state: dict[str, Any] = dict(state_of(iterator), _restored_from_state=False, repeat=False, **changes)
    for name, value in state.items():
        if isinstance(value, random.Random | np.random.RandomState):
            state[name] = type(value)(seed % 2**32)
        elif isinstance(value, np.random.Generator):
            state[name] = np.random.default_rng(seed)
    state["random_shuffler"] = copy.copy(iterator.random_shuffler)
    state["random_shuffler"].random_state = random.Random(seed).getstate()
    return object_state.assign(object_state.shell(iterator), state)


def state_of(obj: Any) -> Any:
    """The attributes, without an Iterator's running generator, and with a view in place of a Batch's Dataset."""
    state = obj.__getstate__() or {}
    if not isinstance(state, dict):
        return state
    if stock_class(obj, "Iterator") and isinstance(state.get("batches"), Iterator):
        return {name: value for name, value in state.items() if name != "batches"}
    if stock_class(obj, "Batch"):
        state = dict(state)
        if isinstance(state.get("fields"), KeysView):
            state["fields"] = list(state["fields"])
        dataset = state.get("dataset")
        if dataset is not None and is_bookkeeping("dataset", dataset) and not isinstance(dataset, DatasetView):
            state["dataset"] = DatasetView(dataset)
    return state


def _resumption(generator: Any) -> Resumption | None:
    """For what `iter(iterator)` returned: the iterator, and how many batches to skip in a copy of it.

    That number is `None` where the iterator's own state says where it is, which a BPTTIterator's does not.
    """
    frame = generator.gi_frame
    if frame is None or frame.f_code.co_name != "__iter__":
        return None
    iterator = frame.f_locals.get("self")
    if stock_class(iterator, "Iterator") is None:
        return None
    if inspect.getgeneratorstate(generator) != inspect.GEN_SUSPENDED:
        return _resume, (iterator, 0)
    if stock_class(iterator, "BPTTIterator"):
        return _resume, (iterator, frame.f_locals["i"] // iterator.bptt_len + 1 if "i" in frame.f_locals else 0)
    return _resume, (iterator, None)


@lasting("resume_pass")
def _resume(place: tuple[Any, int | None]) -> Iterator[Any]:
    iterator, skip = place
    if skip is None:
        iterator.load_state_dict(iterator.state_dict())  # torchtext's own way to go on where it was
    generator: Iterator[Any] = iter(iterator)
    for _ in range(skip or 0):
        next(generator)
    return generator


PICKLING = PicklingHelp(
    needs_help=lambda cls: bool(torchtext_kind(cls) & {"Dataset", "RawField", "Iterator", "Batch"}),
    state_of=state_of,
    is_shared=lambda cls: "Vocab" in torchtext_kind(cls),
    resumption=_resumption,
)
