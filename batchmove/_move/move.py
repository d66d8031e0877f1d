"""Give a batch's tensors another device, another dtype or pinned memory.

`_core/walk.py` knows how to get through a batch and rebuild it. The walks here say what becomes of each tensor, and of
an object that moves itself. `{"x": x, "y": y}` needs no walk, and takes `move_flat`. Any other batch takes `Move`,
which may first send `Collect` ahead to find many small tensors that can go in one copy. `Cast` and `Pin` leave
every tensor on its device.
"""

import contextlib
import contextvars
import operator
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch

from batchmove._core.errors import BatchMoveError, Refusal
from batchmove._core.inspect import moved_places, places_in, tensors_in
from batchmove._core.paths import Path, as_pattern, reraise, show, type_name
from batchmove._core.patterns import Rule
from batchmove._core.routes import Kind, Route, Routes
from batchmove._core.walk import Walk
from batchmove._move import packing, pinned, upload
from batchmove._move.devices import Target
from batchmove._move.own_to import call_shielded, run_within_reach
from batchmove._torch_compat import is_wrapper


def move_flat(batch: Any, routes: Routes, target: Target, non_blocking: bool, pack: bool | None) -> Any:
    """The moved batch, if it is a tensor or a dict, list or tuple of nothing but tensors; or else `None`.

    With no rule, it gives what the walk gives. For a few tensors, setting a walk up takes as long as the copies.
    """
    inline = routes[type(batch)].inline
    if inline is None or inline is object:
        if type(batch) is not routes.plain_tensor or pack:
            return None
        try:
            return batch.to(target.device, None, non_blocking and target.streams)
        except RuntimeError:
            return None
    tensors = batch.values() if inline is dict else batch
    plain, ids = routes.plain_tensor, set()
    for tensor in tensors:
        if type(tensor) is not plain:
            return None
        ids.add(id(tensor))
    if len(ids) != len(tensors):  # the walk keeps a tensor that appears twice as one
        return None

    device, non_blocking = target.device, non_blocking and target.streams
    moved = [*tensors]
    direct: Iterable[int] = range(len(moved))
    try:
        if target.streams and (len(moved) >= upload.FEW if pack is None else pack):
            direct = upload.upload(moved, None, device, bool(pack), non_blocking)
        for index in direct:
            moved[index] = moved[index].to(device, None, non_blocking)
    except RuntimeError:
        return None  # the walk meets the same error, and can say where
    if not moved or (moved[-1] is tensor and all(map(operator.is_, moved, tensors))):
        return batch
    return dict(zip(batch, moved)) if inline is dict else inline(moved)  # noqa: B905 - the keyword costs time


LARGE = 1 << 20
"""Bytes in a tensor, from which uploading it needlessly on every step is worth a warning."""

_OPEN = Kind.OPEN  # looking a member up in an enum is slow


class Move(Walk):
    """One move of one batch. It notes what it came across, for the warnings of `MoveRules.run`."""

    large: list[tuple[Path, torch.Tensor]] | None = None
    """Large tensors that were found by opening plain objects, and copied."""
    modules: list[tuple[Path, Any]] | None = None
    kept: list[tuple[Path, Any]] | None = None
    """Kept parts that may be on an accelerator."""
    moved_before: Container[int] = ()
    """The ids of what functions and `.to` methods gave in an earlier move. They are not called on those again."""

    def __init__(
        self, routes: Routes, target: Target, non_blocking: bool, pack: bool | None, prefix: Path = ()
    ) -> None:
        self.target, self.pack = target, pack
        non_blocking = non_blocking and target.streams
        convert = target.non_blocking if non_blocking else target.blocking
        Walk.__init__(self, routes, convert, prefix, target.device, non_blocking)

    def send_ahead(self, batch: Any, rule: Rule | None) -> None:
        """Before the walk, send the tensors that are best sent together. The walk then finds them converted."""
        if not self._may_hold_many(batch):
            return
        collect = Collect(self.routes, self._prefix)
        collect.flattened = self.flattened  # so that both walks see the same computed children
        collect.run(batch, rule)
        found = collect.converted
        if not self.pack and len(found) < upload.FEW:
            return
        keys, tensors = list(found), list(found.values())
        try:
            others = self.send(tensors, casts_of(found))
        except Exception as error:
            reraise(error, self.verb, self._prefix)
        self.converted = dict(zip(keys, tensors, strict=True))
        for index in others:
            del self.converted[keys[index]]

    def _may_hold_many(self, batch: Any) -> bool:
        """A quick count of the items in plain containers, which saves a small batch the search for its tensors."""
        if self.pack:
            return True
        items, routes = [batch], self.routes
        for item in items:  # which grows
            route = routes[type(item)]
            if route.kind is _OPEN:
                children = vars(item) if route.inline is object else item
                if route.inline is None or len(items) + len(children) > upload.FEW:
                    return True
                items += children.values() if type(children) is dict else children
        return False

    def send(self, tensors: list[torch.Tensor], casts: upload.Casts) -> Sequence[int]:
        return upload.upload(tensors, casts, self.target.device, bool(self.pack), self._non_blocking)

    def share(self, obj: Any) -> None:
        if isinstance(obj, torch.nn.Module):
            self.modules = self.modules or []
            self.modules.append((self.path, obj))

    def leave(self, obj: Any) -> Any:
        kind = self.routes.opening[type(obj)].kind
        if kind is Kind.OPEN or (kind is Kind.TENSOR and not obj.is_cpu):
            self.kept = self.kept or []
            self.kept.append((self.path, obj))
        return obj

    def guessed_at(self, tensor: torch.Tensor) -> None:
        count = 0 if tensor.is_nested else tensor.numel()  # a tracer's is no int, and comparing it would bind the trace
        if type(count) is int and count * tensor.itemsize >= LARGE and tensor.is_cpu:
            self.large = self.large or []
            self.large.append((self.path, tensor))

    def call(self, obj: Any, route: Route, rule: Rule | None) -> Any:
        assert route.call is not None
        if id(obj) in self.moved_before:
            return obj
        if rule is not None:
            self._refuse_keep_inside(obj, route, rule)
        is_own = route.kind is Kind.OWN_TO
        if is_own:
            moved = self._call_own_to(obj, route.call)
        elif _is_final(obj, self.target.device, self.routes):
            moved = obj
        else:
            moved = route.call(obj, self.target.device, self._non_blocking)
        if rule is not None:
            moved = run_within_reach(lambda: Cast(self.routes, self.path), moved, rule, self.routes)
        if not is_own and moved is not obj:
            remember_result(moved, self.target.device, self.routes)
        return moved

    def _call_own_to(self, obj: Any, call: Callable[..., Any]) -> Any:
        try:
            moved, large = call_shielded(call, obj, self.target.device, self._non_blocking)
        except TypeError as error:
            if not (self._non_blocking and "non_blocking" in str(error)):
                raise
            # Its **kwargs go to a `.to` that has no such flag.
            moved, large = call_shielded(call, obj, self.target.device, False)
        if large:
            self.huge += [((*self.path, *path), part, items) for path, part, items in large]
        return moved

    def _refuse_keep_inside(self, obj: Any, route: Route, rule: Rule) -> None:
        keeps = [(pattern, used) for pattern, used in rule.cursors if pattern.option == "keep"]
        if not keeps:
            return
        # A wildcard is at fault only if it really matches something in there.
        inside = [pattern.steps[used:] for pattern, used in keeps if not {"*", "**"} & {*pattern.steps[: used + 1]}]
        places = places_in(obj, self.routes, rule, enter=lambda place: place.rule is not None)
        inside += [p.path for p in places if p.rule and p.rule.keep and not _is_own_rule(p.rule, rule)][:1]
        if inside:
            raise Refusal(
                f"a keep pattern points inside it, at {show((*self.path, *inside[0]))}, but a {type_name(obj)} "
                f"is moved by {route.name}, which decides what stays.\nLeave that part on the host there, or "
                f"register a handler: batchmove.register({type_name(obj)}, batchmove.Fields(...))."
            )


def _is_own_rule(found: Rule, given: Rule) -> bool:
    """Whether a `keep` match comes from a handler inside the object, and not from the caller."""
    return {pattern for pattern, _ in given.cursors}.isdisjoint(p for p in found.matched if p.option == "keep")


def _itself(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    return tensor


class Collect(Walk):
    """Finds the tensors that a move will copy. It changes nothing: `converted` holds the tensors themselves."""

    def __init__(self, routes: Routes, prefix: Path = ()) -> None:
        super().__init__(routes, _itself, prefix)

    def visit(self, obj: Any, route: Route, rule: Rule | None) -> Any:
        return super().visit(obj, route, rule) if route.kind in (Kind.OPEN, Kind.TENSOR) else obj


def casts_of(found: dict[Hashable, Any]) -> list[torch.dtype | None] | None:
    """The dtype that a rule gives each of the collected tensors, or `None` if no rule gives any."""
    return [key[1] if type(key) is tuple else None for key in found] if tuple in map(type, found) else None


def cast_tensor(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    return tensor if dtype is None else tensor.to(dtype)


class Cast(Walk):
    """Applies `dtype` rules, and leaves every tensor on its device."""

    verb = "cast"

    def __init__(self, routes: Routes, prefix: Path = ()) -> None:
        super().__init__(routes.opening, cast_tensor, prefix)


def _pin(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    if not tensor.is_cpu:
        return cast_tensor(tensor, dtype)
    if tensor.is_quantized or tensor.is_mkldnn:
        return tensor  # torch cannot pin these
    if not packing.is_packable(tensor):
        is_expanded = tensor.layout is torch.strided and not tensor.is_nested and 0 in tensor.stride()
        tensor = cast_tensor(tensor.contiguous() if is_expanded else tensor, dtype)
        try:
            return tensor.pin_memory()
        except Exception as error:
            # A wrapper may lack the operator, as DTensor does, and each says so in its own way.
            if is_wrapper(tensor) or pinned.is_exhausted(error):
                return tensor
            raise
    if dtype is None and (not tensor.numel() or tensor.is_pinned()):
        return tensor
    return pinned.if_possible(torch.empty_like, tensor, dtype=dtype).copy_(tensor)  # pin_memory() fails if expanded


class Pin(Walk):
    """Puts the host tensors in pinned memory."""

    verb = "pin"

    def __init__(self, routes: Routes, modules: list[tuple[Path, Any]]) -> None:
        """The Modules that it meets are added to `modules`."""
        super().__init__(routes.opening, _pin)
        self._modules = modules

    def share(self, obj: Any) -> None:
        if isinstance(obj, torch.nn.Module):
            self._modules.append((self.path, obj))

    def call(self, obj: Any, route: Route, rule: Rule | None) -> Any:
        raise Refusal(
            f"nothing can open a {type_name(obj)}. Register a Handler for it, "
            f"or skip it with keep=[{as_pattern(self.path)}]."
        )


def refuse_float64(batch: Any, routes: Routes, rule: Rule | None, cause: Exception) -> None:
    """Explain a failed move to MPS, if a float64 tensor is the reason."""
    for place in moved_places(batch, routes, rule):
        if isinstance(place.obj, torch.Tensor) and place.dtype_after_move is torch.float64:
            pattern = as_pattern(place.path)
            raise BatchMoveError(
                f"cannot move {show(place.path)} to MPS, which has no float64.\n"
                f"Cast it with dtype={{{pattern}: torch.float32}}, or leave it with keep=[{pattern}]."
            ) from cause


# What registered functions have returned
#
# A function such as `lambda pixels, device: Pixels(pixels.x.to(device) / 255)` must run once. But a trainer moves every
# batch that it is given, also one that the user's `Prefetcher` has moved already.


_RESULTS: weakref.WeakValueDictionary[tuple[int, torch.device], Any] = weakref.WeakValueDictionary()
_ARE_FINAL = contextvars.ContextVar("results_are_final", default=False)


@contextlib.contextmanager
def results_are_final() -> Iterator[None]:
    """In the block, a move does not call a function on what a function has returned for the same device."""
    token = _ARE_FINAL.set(True)
    try:
        yield
    finally:
        _ARE_FINAL.reset(token)


def remember_result(result: Any, device: torch.device, routes: Routes) -> None:
    """Note that a function or a `.to` has made `result` for `device`, for as long as `result` lives."""
    would_be_called_again = routes[type(result)].call is not None
    if would_be_called_again and (token := _token_of(result, routes)) is not None:
        _RESULTS[id(result), device] = token


def _is_final(obj: Any, device: torch.device, routes: Routes) -> bool:
    if not _ARE_FINAL.get() or (token := _RESULTS.get((id(obj), device))) is None:
        return False
    return token is _token_of(obj, routes)


def _token_of(obj: Any, routes: Routes) -> Any:
    """What to hold weakly: the object itself, or its first tensor if, like a tuple, it does not allow that."""
    if type(obj).__weakrefoffset__:
        return obj
    return next((place.obj for place in tensors_in(obj, routes)), None)
