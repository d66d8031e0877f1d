"""`describe`: a batch as a readable tree. It reads no tensor's values, so it never waits for a device."""

import collections
import dataclasses
from typing import Any, Unpack

import numpy as np
import torch

from batchmove import _torch_compat
from batchmove._core import object_state
from batchmove._core.inspect import Place, places_in, tensors_in
from batchmove._core.paths import Path, dotted, escape, type_name
from batchmove._core.routes import Kind, Routes
from batchmove._handlers.plain_objects import Resource
from batchmove._handlers.user import UserHandler
from batchmove._move import devices
from batchmove._move.own_to import Shield, can_shield
from batchmove._mover import PLAIN, Mover, Options, engine_of, mover_for
from batchmove._pickles import lasting, public

_LIST_ITEMS = 3
_DICT_ITEMS = 40
_LINES = 400


@lasting("Description")
class Description(str):
    """Text that shows as itself in a REPL."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


@dataclasses.dataclass
class _Node:
    place: Place
    remark: str
    children: list["_Node"] = dataclasses.field(default_factory=list)
    kinds: set[Any] = dataclasses.field(default_factory=set)
    """The devices, dtypes and remarks below here. An item with new ones is not folded away."""


@public
def describe(batch: Any, **options: Unpack[Options]) -> str:
    """A tree of the batch: each part's path, type, shape, dtype, device, size and handler, and what stays.

    >>> describe({"x": torch.ones(4, 8), "lengths": torch.ones(4).long()}, keep=["lengths"])
    batch      dict     2 items  handler: dict
      x        Tensor   [4, 8] float32 cpu  128 B
      lengths  Tensor   [4] int64 cpu  32 B  stays: a keep rule
    2 tensors: 160 B on cpu
    """
    return Description(describe_with(batch, mover_for(options) if options else PLAIN))


def describe_with(batch: Any, mover: Mover) -> str:
    routes = engine_of(mover).routes
    nodes: dict[Path, _Node] = {}
    stays: dict[Path, str] = {}
    totals: collections.Counter[str] = collections.Counter()
    counted: dict[int, torch.Tensor] = {}

    def enter(place: Place) -> bool:
        obj = place.obj
        is_values = type(obj) in (list, tuple) and routes.opening.holds_only_values(obj)
        return not is_values and not (place.kept and len(place.route.handler.flatten(obj)) > 1000)

    def add(place: Place, remark: str) -> None:
        node = nodes[place.path] = _Node(place, remark)
        if place.path:
            nodes[place.path[:-1]].children.append(node)
        if isinstance(place.obj, torch.Tensor):
            for depth in range(len(place.path) + 1):
                nodes[place.path[:depth]].kinds.add((place.obj.device, place.obj.dtype, remark))
            if id(place.obj) not in counted:
                counted[id(place.obj)] = place.obj
                totals[str(place.obj.device)] += nbytes(place.obj)

    for place in places_in(batch, routes, engine_of(mover).moving.rule, enter=enter, verb="describe"):
        if not place.kept and place.first_seen is None:
            stays |= _left_behind(place, routes)
        add(place, _remark(place, routes, stays))
        for name, value in _unshown(place, routes).items():
            hidden = Place((*place.path, name), value, routes.opening[type(value)], None, False, None)
            add(hidden, f"stays: not named by its {place.route.name}")

    rows = _rows(nodes[()])
    widths = [min(40, max(len(row[column]) for row in rows)) for column in (0, 1)]
    lines = [f"{name:<{widths[0]}}  {kind:<{widths[1]}}   {rest}".rstrip() for name, kind, rest in rows]
    if len(lines) > _LINES:
        lines[_LINES:] = [f"... {len(lines) - _LINES:,} more lines"]
    sizes = ", ".join(f"{size(count)} on {device}" for device, count in totals.items())
    return "\n".join([*lines, f"{len(counted)} tensor{'s' * (len(counted) != 1)}{sizes and ': '}{sizes}"])


def nbytes(tensor: torch.Tensor) -> int:
    if tensor.layout is torch.sparse_coo:
        return sum(part.nbytes for part in _torch_compat.coo_parts(tensor))
    return (tensor if tensor.layout is torch.strided or tensor.is_mkldnn else tensor.values()).numel() * tensor.itemsize


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def _left_behind(place: Place, routes: Routes) -> dict[Path, str]:
    """The tensors inside this object that moving would not touch, with the reason."""
    route = routes[type(place.obj)]
    if isinstance(route.handler, Resource):
        reason = f"stays: {type_name(place.obj)} has __del__, so it is not copied; register a function for it"
        return {(*place.path, *inner.path): reason for inner in tensors_in(place.obj, routes)}
    if route.kind is not Kind.OWN_TO or route.call is None:
        return {}
    obj = place.obj
    if all(inner.obj.is_cpu for inner in tensors_in(obj, routes)):
        if not can_shield(obj):
            return {}
        try:  # only a trial shows what it chooses
            obj = route.call(Shield(obj).copy, torch.device("meta"), False)
        except Exception:
            return {}
    reason = f"stays: {type_name(obj)}.to leaves it on the host"
    return {(*place.path, *inner.path): reason for inner in tensors_in(obj, routes) if inner.obj.is_cpu}


def _unshown(place: Place, routes: Routes) -> dict[str, Any]:
    """Attributes that hold tensors, but that the user's handler does not show."""
    if not isinstance(place.route.handler, UserHandler) or place.first_seen is not None or place.kept:
        return {}
    children = place.route.handler.flatten(place.obj)
    shown = {id(inner.obj) for inner in tensors_in(dict(children), routes)}
    others = {name: value for name, value in object_state.attributes(place.obj).items() if name not in children}
    return {n: v for n, v in others.items() if any(id(inner.obj) not in shown for inner in tensors_in(v, routes))}


def _remark(place: Place, routes: Routes, stays: dict[Path, str]) -> str:
    obj, route = place.obj, routes[type(place.obj)]
    if place.kept and route.kind is not Kind.VALUE:
        return "stays: a keep rule"
    if place.path in stays:
        return stays[place.path]
    if place.first_seen is not None:
        return f"the same object as {dotted(place.first_seen) or 'batch'}"
    if route.kind is Kind.SHARED:
        return "stays: shared state, which is never entered"
    if route.kind is Kind.ARRAY:
        return "stays: NumPy arrays are left on the host"
    if route.kind is Kind.TENSOR:
        dtype = place.rule and place.rule.dtype
        casts = dtype and obj.is_floating_point() and dtype is not obj.dtype
        return f"cast to {str(dtype).removeprefix('torch.')}" if casts else ""
    return "" if route.kind is Kind.VALUE else f"handler: {route.name}"


def summary(obj: Any) -> str:
    """One line on a tensor, an array or a plain value."""
    if isinstance(obj, np.ndarray):
        return f"{list(obj.shape)} {escape(str(obj.dtype))}  {size(obj.nbytes)}"
    if isinstance(obj, torch.Tensor):
        shape = f"[{obj.size(0)}, ...] nested" if obj.is_nested else str(list(obj.shape))
        dense = obj.layout is torch.strided and not obj.is_nested
        pinned = dense and obj.is_cpu and devices.streaming_accelerator() is not None and obj.is_pinned()
        words = [shape, str(obj.dtype), str(obj.device), "" if dense else str(obj.layout), "pinned" * pinned]
        words.append("requires_grad" * obj.requires_grad)
        return f"{' '.join(word.removeprefix('torch.') for word in words if word)}  {size(nbytes(obj))}"
    if type(obj) in (str, bytes):
        return escape(repr(obj[:60])) + "..." * (len(obj) > 60)
    return (
        f"{obj!r:.60}"
        if obj is None or type(obj) in (bool, float) or (type(obj) is int and obj.bit_length() < 200)
        else ""
    )


def _rows(root: _Node) -> list[tuple[str, str, str]]:
    rows: list[tuple[str, str, str]] = []
    stack: list[_Node | tuple[str, str, str]] = [root]
    while stack:
        node = stack.pop()
        if isinstance(node, tuple):
            rows.append(node)
            continue
        path, obj = node.place.path, node.place.obj
        indent = "  " * min(len(path), 12)
        facts = summary(obj)
        if object_state.container_base(type(obj)) is not None:
            facts = f"{len(obj):,} item{'s' * (len(obj) != 1)}"
            if obj and not node.children and type(obj) in (list, tuple) and node.place.first_seen is None:
                facts += (
                    f": {', '.join(summary(item) or type_name(item) for item in obj[:3])}{', ...' * (len(obj) > 3)}"
                )
        rows.append((indent + (dotted(path) or "batch"), type_name(obj), "  ".join(filter(None, (facts, node.remark)))))

        is_list = all(type(child.place.path[-1]) is int for child in node.children)
        limit = (
            _DICT_ITEMS if not is_list else _LIST_ITEMS if len(node.children) > 2 * _LIST_ITEMS else len(node.children)
        )
        shown: list[_Node | tuple[str, str, str]] = []
        kinds: set[Any] = set()
        for child in node.children:
            if len(shown) < limit or not child.kinds <= kinds:
                shown.append(child)
                kinds |= child.kinds
        if folded := len(node.children) - len(shown):
            shown.append((f"{indent}  ...", "", f"{folded:,} more, with no other device or dtype"))
        stack += reversed(shown)
    return rows
