"""After a `.to`, put the caller's own objects back in place of the copies that it did nothing to.

So `moved.config is batch.config`, as it would be without the shield, and no tripwire gets into the result.
"""

from operator import is_
from typing import Any

from batchmove._move.own_to.layouts import LAYOUTS, LEAVES, PLAIN_OBJECT, only_leaves
from batchmove._move.own_to.shield import Shield


def restore(result: Any, obj: Any, shield: Shield) -> Any:
    """`result` is what the `.to` made of the shield's copy of `obj`."""
    top = [result]
    result = top[0] if _restore_quickly(top, shield.originals) else _restore_fully(result, shield)
    is_alike = type(result) is type(obj) and LAYOUTS[type(obj)] is PLAIN_OBJECT
    return obj if is_alike and _is_shallow_copy(result.__dict__, obj.__dict__) else result


def _is_shallow_copy(new: Any, old: Any) -> bool:
    """For two lists or two dicts."""
    if len(new) != len(old) or (type(new) is dict and not all(map(is_, new.values(), old.values()))):
        return False
    return all(map(is_, new, old))


def _restore_quickly(top: list[Any], originals: dict[int, Any]) -> bool:
    """The usual case: the `.to` built new objects, and gave them some untouched flat lists and dicts of the copy.

    Returns false on meeting anything else. What it has done by then does no harm.
    """
    stores: list[Any] = [top]
    seen = set()
    for store in stores:  # it grows meanwhile
        for key, part in store.items() if type(store) is dict else enumerate(store):
            cls = type(part)
            if cls in LEAVES:
                continue
            ident, is_store = id(part), cls is list or cls is dict
            if ident in originals:
                if not is_store or not _is_shallow_copy(part, originals[ident]):
                    return False
                store[key] = originals[ident]
                continue
            is_flat = cls in (list, tuple, set) and only_leaves(map(type, part))
            if is_flat or ident in seen:
                continue
            has_plain_keys = cls is dict and only_leaves(map(type, part))
            if not (cls is list or has_plain_keys or LAYOUTS[cls] is PLAIN_OBJECT):
                return False
            seen.add(ident)
            stores.append(part if is_store else part.__dict__)
    return True


class _Swap:
    """Gives what stands for a part in the result. A closure that calls itself would be a cycle, and hold the batch."""

    def __init__(self, changed: dict[int, Any], swaps: dict[int, Any]) -> None:
        self._changed, self._swaps = changed, swaps

    def __call__(self, part: Any) -> Any:
        is_still_to_do = id(part) not in self._swaps and id(part) in self._changed
        if is_still_to_do and (layout := LAYOUTS[type(part)]).is_frozen:
            self._swaps[id(part)] = new = layout.remade(part, self)
            layout.swap_in_place(new, self)
        return self._swaps.get(id(part), part)


def _restore_fully(result: Any, shield: Shield) -> Any:
    changed, swaps = _sort(result, shield)
    swap = _Swap(changed, swaps)
    for part in changed.values() if swaps else ():
        if not (layout := LAYOUTS[type(part)]).is_frozen:
            layout.swap_in_place(part, swap)
    return swap(result)


def _sort(result: Any, shield: Shield) -> tuple[dict[int, Any], dict[int, Any]]:
    """Go through what `result` holds. By id: the parts that are new or changed, and the originals of the rest."""
    holders: dict[int, list[Any]] = {id(result): []}
    reached = [] if id(result) in shield.copies else [result]
    differing, unchanged = [], {}
    for obj in reached:  # it grows meanwhile
        parts = LAYOUTS[type(obj)].parts(obj)
        if _is_untouched(obj, parts, shield.originals):
            unchanged[id(obj)] = shield.originals[id(obj)]
        else:
            differing.append(obj)
        for part in parts:
            if type(part) in LEAVES or id(part) in shield.copies or LAYOUTS[type(part)].is_leaf:
                continue
            if id(part) not in holders:
                holders[id(part)] = []
                reached.append(part)
            holders[id(part)].append(obj)
    changed = {}
    for obj in differing:  # it grows too: whatever holds a changed part has changed
        if id(obj) not in changed:
            changed[id(obj)] = obj
            unchanged.pop(id(obj), None)
            differing += holders[id(obj)]
    return changed, unchanged


def _is_untouched(obj: Any, parts: Any, originals: dict[int, Any]) -> bool:
    """Whether `obj` is a tripwire, or a copy that still holds its original's parts or copies of them."""
    layout = LAYOUTS[type(obj)]
    if id(obj) not in originals or layout.may_move_unseen:
        return False
    before = layout.parts(originals[id(obj)])
    return len(parts) == len(before) and all(map(is_, map(originals.get, map(id, parts), parts), before))
