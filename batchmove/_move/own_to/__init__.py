"""Call a class's own `.to` so that it cannot change the caller's object, even if it works in place.

Many a `.to` does `self.x = self.x.to(device)` and returns `self`, which would change the batch that the caller still
holds. So it runs on a copy (`shield.py`), and what it did not change is put back (`restore.py`).

An object may link to a whole corpus, which is too much to copy for each move. So the copy starts small, and grows only
if the `.to` touches a part that was left out (`tripwire.py`).
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError
from batchmove._core.inspect import Place, places_in
from batchmove._core.paths import Path
from batchmove._core.patterns import Rule
from batchmove._core.routes import Kind, Routes
from batchmove._core.walk import Walk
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
            rejects_a_tripwire = shield.left_out and Tripwire.__name__ in str(error)
            if not (shield.went_off or rejects_a_tripwire):
                raise
        finally:
            shield.is_armed = False
        budget.objects *= 4
    return restore(result, obj, shield), _locate_huge(obj, shield) if shield.huge else []


def _locate_huge(obj: Any, shield: Shield) -> list[Large]:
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


def run_within_reach(make_walk: Callable[[], Walk], batch: Any, rule: Rule | None, routes: Routes) -> Any:
    """Run a walk that opens objects without calling their `.to`, as pinning and casting do.

    Samples may link to their whole corpus. If that leads the walk too deep, it goes only as far as their `.to` would.
    """
    try:
        return make_walk().run(batch, rule)
    except BatchMoveError:
        if not (far := _out_of_reach(batch, routes)):
            raise
    walk = make_walk()
    walk.skipped = far
    return walk.run(batch, rule)


def _out_of_reach(batch: Any, routes: Routes) -> set[int]:
    """The ids of the nearest parts that a trial shows no sample's `.to` to use."""
    near: set[int] = set()
    far: set[int] = set()
    for place in places_in(batch, routes, enter=lambda place: routes[type(place.obj)].kind is not Kind.OWN_TO):
        route = routes[type(place.obj)]
        near.add(id(place.obj))
        if route.kind is Kind.OWN_TO and route.call and moved_in_a_trial(route.call, place.obj) is not None:
            copied, left_out = reach_of(place.obj)
            near |= copied
            far |= left_out
    return far - near
