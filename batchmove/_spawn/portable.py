"""`Portable`: a base class whose instances survive `pickle`, spawning and `deepcopy`, whatever they hold.

Spawning pickles a loader or a module with a pickler that we do not choose, and that fails on a lambda. So the object
itself wraps such attributes in `Sealed`.
"""

from typing import Any, Self, SupportsIndex

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError
from batchmove._core.paths import type_name
from batchmove._pickles import lasting
from batchmove._spawn.pickler import set_state
from batchmove._spawn.sealed import Sealed, SealsItself

State = dict[str, Any]


class Portable(SealsItself):
    """Seals the attributes that the standard pickler would fail on, such as a lambda, and leaves the rest to it.

    The two hooks have a prefix because users' own classes inherit them, through the Lightning mixin.
    """

    def _batchmove_on_unpicklable(self, state: State) -> None:
        """Called with the attributes that not even sealing can pickle. If it returns, they go on as they are."""
        Sealed(state, f"this {type_name(self)}").check()

    def _batchmove_loaded_first(self) -> Any:
        """An object that is pickled ahead of the attributes, for what loading it does."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        reduced = super().__reduce_ex__(max(2, int(protocol)))
        if isinstance(reduced, str) or len(reduced) < 3 or not isinstance(reduced[2], dict):
            return reduced
        owner = f"this {type_name(self)}"
        plain, to_seal, unpicklable = _sort(reduced[2], owner)
        if unpicklable:
            self._batchmove_on_unpicklable(unpicklable)
        first = self._batchmove_loaded_first()
        if not to_seal and first is None:
            return reduced
        # If `self.log = []` and a sealed lambda appends to that list, the two must still share it afterwards.
        mutable = [value for value in plain.values() if type(value) in (list, dict) or hasattr(value, "__dict__")]
        state = _MergedState(first, plain | unpicklable, Sealed(to_seal, owner, mutable))
        return (*reduced[:2], state, *reduced[3:])

    def __copy__(self) -> Self:
        new = object_state.blank(type(self), {})
        set_state(new, self.__getstate__())
        return new  # type: ignore[no-any-return]


def _sort(state: State, owner: str) -> tuple[State, State, State]:
    """The attributes that any pickler can carry, those that need sealing, and those that nothing can pickle."""
    plain: State = {}
    to_seal: State = {}
    unpicklable: State = {}
    for name, value in state.items():
        try:
            (to_seal if Sealed(value, owner).is_needed() else plain)[name] = value
        except BatchMoveError:
            unpicklable[name] = value
    return plain, to_seal, unpicklable


class _MergedState:
    """Turns into one dict of the plain and the sealed attributes."""

    def __init__(self, loaded_first: Any, plain: State, sealed: Sealed) -> None:
        self._parts = loaded_first, plain, sealed

    def __reduce__(self) -> tuple[Any, ...]:
        return _merge, self._parts


@lasting("merge")
def _merge(loaded_first: Any, plain: State, sealed: State) -> State:
    return plain | sealed
