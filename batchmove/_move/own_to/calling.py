"""Run a `.to` on a shield, and on a larger one if it turns out to use more of the object.

An object may link to a whole corpus, which is too much to copy for each move. So the copy starts small, and grows only
if the `.to` touches a part that was left out.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.inspect import Place, places_in
from batchmove._core.paths import Path
from batchmove._handlers.storage import STORAGE_ROUTES
from batchmove._handlers.user import Call
from batchmove._move.own_to.layouts import LAYOUTS
from batchmove._move.own_to.restore import restore
from batchmove._move.own_to.shield import Shield
from batchmove._move.own_to.tripwire import Tripped, Tripwire

Large = tuple[Path, Any, int]
"""A container that was copied for nothing: where it is in the object, the container, and its length."""

_META = torch.device("meta")


@dataclasses.dataclass
class _Budget:
    """How many objects to copy for an instance of one class. It grows until the class's `.to` has enough."""

    objects: int = 64


@object_state.per_class
def _budget_of(cls: type) -> _Budget:
    return _Budget()


def call_shielded(
    call: Call, obj: Any, device: torch.device, non_blocking: bool, check: Callable[[Shield], None] | None = None
) -> tuple[Any, list[Large]]:
    """What `call` makes of a copy of `obj`, and the large parts that had to be copied."""
    budget = _budget_of(type(obj))
    while True:
        shield = Shield(budget.objects)
        try:
            copy = shield.make(obj)
            if check is not None:
                check(shield)
            result = call(copy, device, non_blocking)
            if not shield.went_off:
                break
        except (Tripped, Exception) as error:
            # Code in C may reject a tripwire by its type alone, as in "expected Tensor, but got Tripwire".
            if not shield.went_off and not (shield.left_out and Tripwire.__name__ in str(error)):
                raise
        finally:
            shield.is_armed = False
        budget.objects *= 4
    return restore(result, obj, shield), locate_huge(obj, shield) if shield.huge else []


def locate_huge(obj: Any, shield: Shield) -> list[Large]:
    huge = set(map(id, shield.huge))

    def enter(place: Place) -> bool:
        is_copied = type(shield.copies.get(id(place.obj))) is type(place.obj)
        return is_copied and id(place.obj) not in huge and len(place.path) < 16

    return [(p.path, p.obj, len(p.obj)) for p in places_in(obj, STORAGE_ROUTES, enter=enter) if id(p.obj) in huge]


def moved_in_a_trial(call: Call, obj: Any) -> Any:
    """What `call` makes of `obj` on the meta device; `None` if that fails, or could change the caller's object."""
    try:
        return call_shielded(call, obj, _META, False, _refuse_what_moves_in_place)[0]
    except Exception:
        return None


def _refuse_what_moves_in_place(shield: Shield) -> None:
    for cls in {type(part) for copy in shield.copies.values() for part in LAYOUTS[type(copy)].parts(copy)}:
        owns_resource = object_state.definer(cls, "__del__") and object_state.has_attributes(cls)
        if owns_resource or issubclass(cls, torch.nn.Module):
            raise ValueError(f"the copy shares a {cls.__name__} with the original")


def reach_of(obj: Any) -> tuple[set[int], set[int]]:
    """The ids of the parts that would be copied for the `.to` of `obj`, and of the first ones that would not."""
    shield = Shield(_budget_of(type(obj)).objects)
    shield.is_armed = False
    shield.make(obj)
    far = set(map(id, shield.left_out))
    return shield.copies.keys() - far, far
