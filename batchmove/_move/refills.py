"""A source may write each batch into the buffers and containers of the last. Whoever reads ahead must not see that.

    ids = []
    for rows in sampler:
        ids[:] = rows
        yield {"x": data[rows], "ids": ids}

Two things keep a waiting batch as it was:

- `HostCopy` gives it tensors and arrays of its own at once, since the source may refill those from another thread.
- `RefillGuard` notes all else before each draw, and gives it copies of just what the draw has changed. So a vocabulary
  or a configuration that all batches share stays the one object, and what the loop does to it is not undone.
"""

import array
import collections
import contextlib
import copy
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from batchmove._core import object_state
from batchmove._core.integration import library_of
from batchmove._core.patterns import Rule
from batchmove._core.routes import Route, Routes
from batchmove._core.walk import HUGE, Walk
from batchmove._handlers.tensor_subclasses import with_state_of
from batchmove._move.own_to.layouts import LAYOUTS
from batchmove._torch_compat import is_wrapper

_LONGEST = 1024
"""Items in a container, above which `HostCopy` leaves it to the guard. It may be a vocabulary."""
_DEEPEST = 16


class _TooLarge(Exception):
    pass


def copy_of(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A clone with the same type and attributes. A Parameter is the model's, and no buffer of the source's."""
    if isinstance(tensor, torch.nn.Parameter):
        return tensor
    clone: torch.Tensor = with_state_of(tensor, tensor.clone())
    if type(tensor) is torch.Tensor:
        vars(clone).update(vars(tensor))
    return clone


def _copy_of_array(values: Any) -> Any:
    """A file that is mapped for reading cannot be refilled, and may be larger than memory."""
    if isinstance(values, np.memmap) and values.mode == "r":
        return values
    new = values.copy(order="K")
    if new.dtype == object:  # as ragged rows are held
        for place, item in np.ndenumerate(new):
            if isinstance(item, list | dict | np.ndarray):
                new[place] = copy.copy(item)
    return new


class HostCopy(Walk):
    """One for each batch, so that a tensor which appears in two parts has one copy."""

    verb = "copy"

    def __init__(self, routes: Routes) -> None:
        super().__init__(routes.opening, copy_of)
        self._parts: list[Any] = []  # so that no other object takes an id that the walk remembers

    def of(self, part: Any) -> Any:
        """`part` around copies of its tensors and arrays. One that leads to a whole corpus is returned as it is."""
        self._parts.append(part)
        self.items_seen = 0
        try:
            return self.run(part, None)
        except _TooLarge:
            self._trail.clear()
            return part

    def open(self, obj: Any, route: Route, rule: Rule | None, ident: int) -> Any:
        if isinstance(obj, dict | list | tuple | set) and len(obj) > _LONGEST:
            return obj
        if self.items_seen > HUGE or len(self._trail) > _DEEPEST:
            raise _TooLarge
        return super().open(obj, route, rule, ident)

    def leave(self, obj: Any) -> Any:
        """An array, or what a type's own rule keeps, such as the `batch_sizes` of a `PackedSequence`."""
        return _copy_of_array(obj) if isinstance(obj, np.ndarray) else self.visit(obj, self.routes[type(obj)], None)

    def left_behind(self, reason: str) -> None:
        """It was meant to stay."""


class _Buffer(NamedTuple):
    """How to watch a kind of object that holds its values in memory of its own."""

    nbytes: Callable[[Any], int]
    copy: Callable[[Any], Any]
    """It gives the object itself if that is not to be watched."""
    equals: Callable[[Any, Any], bool]


def _is_dense_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_nested or is_wrapper(tensor))


_TENSOR = _Buffer(
    lambda tensor: tensor.nbytes if _is_dense_on_host(tensor) else 0,
    lambda tensor: copy_of(tensor) if _is_dense_on_host(tensor) else tensor,
    torch.equal,
)
_ARRAY = _Buffer(operator.attrgetter("nbytes"), _copy_of_array, lambda a, b: a.tobytes() == b.tobytes())
_BYTES = _Buffer(len, copy.copy, lambda a, b: bytes(a) == bytes(b))
_VIEW = _ARRAY._replace(copy=lambda view: np.array(view).data)
_TABLE = _Buffer(lambda table: table.size * 8, lambda table: table.copy(), lambda a, b: a.equals(b))
# A record of a structured array, an `np.void`, is a view of that array.
_BUFFERS = {torch.Tensor: _TENSOR, np.ndarray: _ARRAY, np.void: _ARRAY, memoryview: _VIEW}
_BUFFERS |= {bytearray: _BYTES, array.array: _BYTES}


@object_state.per_class
def _buffer_of(cls: type) -> _Buffer | None:
    if any(library_of(base) == "pandas" and base.__name__ == "NDFrame" for base in cls.__mro__):
        return _TABLE
    return next((buffer for base, buffer in _BUFFERS.items() if issubclass(cls, base)), None)


@object_state.per_class
def _can_change(cls: type) -> bool:
    return _buffer_of(cls) is not None or not (LAYOUTS[cls].is_leaf or LAYOUTS[cls].is_pointer)


def _work_for(obj: Any) -> int:
    """What it costs to note `obj` and to compare it, in the time that one item of a list takes."""
    if buffer := _buffer_of(type(obj)):
        return _WORK_FOR_AN_OBJECT + buffer.nbytes(obj) // 64
    layout = LAYOUTS[type(obj)]
    return _WORK_FOR_AN_OBJECT + (len(layout.parts(obj)) if layout.base is None else int(layout.base.__len__(obj)))


class _Noted(NamedTuple):
    """An object as it was before a draw."""

    obj: Any
    copy: Any
    """A shallow one. It is `obj` itself if there is no need or no way to make one."""
    parts: Sequence[Any]

    @classmethod
    def of(cls, obj: Any) -> "_Noted":
        if buffer := _buffer_of(type(obj)):
            return cls(obj, buffer.copy(obj), ())
        layout = LAYOUTS[type(obj)]
        return cls(obj, layout.copy(obj), tuple(layout.parts(obj)))

    def has_changed(self) -> bool:
        if self.copy is self.obj:
            return False
        if buffer := _buffer_of(type(self.obj)):
            return not buffer.equals(self.obj, self.copy)
        parts = LAYOUTS[type(self.obj)].parts(self.obj)
        return len(parts) != len(self.parts) or not all(map(operator.is_, parts, self.parts))


_WORK_FOR_AN_OBJECT = 100
_NEAR = 20_000
"""Work for each waiting batch that is always done. It takes about a millisecond."""
_FAR = 3_000_000
"""The most work for each. No source refills more than this, but a batch may point at a corpus that is larger."""


class RefillGuard:
    """Keeps waiting batches as they are while one source makes the next.

    Watching a whole vocabulary would slow every step. So if the first few draws have left the far parts of the batches
    alone, only the near ones are watched from then on.

    Args:
        source: A batch may point at it, and should go on doing so however it changes.
        depth: For how many draws a batch may wait.
    """

    def __init__(self, source: object, depth: int = 1) -> None:
        self._source = id(source)
        self._wary_draws: float = depth + 2  # enough to go round any ring of buffers that is too short

    @contextlib.contextmanager
    def around_draw(self, waiting: list[Any], private: Iterable[int] = ()) -> Iterator[None]:
        """After the block, `waiting` has a copy in place of each batch that changed. `private` ids cannot change."""
        noted: dict[int, _Noted] = {}
        passed_over = {self._source, *private}
        too_far = _note(_changeable(waiting), _NEAR * len(waiting), noted, passed_over)
        near = set(noted)
        if waiting and self._wary_draws > 0:
            self._wary_draws -= 1
            _note(too_far, _FAR * len(waiting), noted, passed_over)
        try:
            yield
        finally:
            changed = [ident for ident, note in noted.items() if note.has_changed()]
            if not near.issuperset(changed):
                self._wary_draws = math.inf
            if changed:
                copies = _Copies({ident: noted[ident].copy for ident in _with_their_holders(changed, noted)})
                copies.link()
                waiting[:] = map(copies.in_place_of, waiting)


def _note(objects: list[Any], allowed: int, noted: dict[int, _Noted], passed_over: set[int]) -> list[Any]:
    """Add all that `objects` lead to, nearest first. It returns those that the allowed work was too little for."""
    too_far = []
    for obj in objects:  # it grows meanwhile
        if id(obj) in noted or id(obj) in passed_over:
            continue
        if allowed < _WORK_FOR_AN_OBJECT or (work := _work_for(obj)) > allowed:
            too_far.append(obj)
            continue
        allowed -= work
        noted[id(obj)] = note = _Noted.of(obj)
        objects += _changeable(note.parts)
    return too_far


def _changeable(parts: Sequence[Any]) -> list[Any]:
    classes = set(filter(_can_change, set(map(type, parts))))
    return [part for part in parts if type(part) in classes] if classes else []


def _with_their_holders(changed: list[int], noted: dict[int, _Noted]) -> set[int]:
    """The ids of the changed objects, and of all that lead to one, as far as they can be copied."""
    holders = collections.defaultdict(list)
    for ident, note in noted.items():
        for part in noted.keys() & map(id, note.parts):
            holders[part].append(ident)
    for ident in changed:  # it grows meanwhile
        changed += holders.pop(ident, ())
    return {ident for ident in changed if noted[ident].copy is not noted[ident].obj or _is_frozen(noted[ident].obj)}


def _is_frozen(obj: Any) -> bool:
    return LAYOUTS[type(obj)].is_frozen


class _Copies(dict[int, Any]):
    """Shallow copies by their originals' ids. `link` makes them point at each other."""

    def link(self) -> None:
        self._frozen = {ident for ident, new in self.items() if _is_frozen(new)}
        for ident in list(self):
            new = self._finished(ident)
            if _buffer_of(type(new)) is None:
                LAYOUTS[type(new)].swap_in_place(new, self.in_place_of, fixed=())

    def in_place_of(self, part: Any) -> Any:
        if LAYOUTS[type(part)].is_pointer:
            return LAYOUTS[type(part)].remade(part, self.in_place_of)
        return self._finished(id(part)) if id(part) in self else part

    def _finished(self, ident: int) -> Any:
        if ident in self._frozen:  # such as a tuple, which can only be made anew
            self._frozen.remove(ident)
            self[ident] = LAYOUTS[type(self[ident])].remade(self[ident], self.in_place_of, fixed=())
        return self[ident]
