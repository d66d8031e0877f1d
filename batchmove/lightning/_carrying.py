"""Carry a batch through a wrapper's `forward` untouched.

DDP, FSDP and DeepSpeed move and cast their inputs, but only inside containers that they know. So `pack` hides the
batch in a plain object on the way in, and `unpack` takes it out on the other side. An empty tensor travels in the
open beside it. If that arrives with another dtype, the wrapper casts, and `unpack` does the same, subject to the rules.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from batchmove._core.inspect import places_in, tensors_in
from batchmove._core.walk import Walk
from batchmove._mover import Mover, move_rules, mover_for, options_of, routes_of
from batchmove.lightning._ruled import ruled_tensors
from batchmove.lightning._run import Run

Call = tuple[tuple[Any, ...], dict[str, Any]]

_PACKED = object()  # the first argument of a packed call. The second is the probe.
_PROBE_DTYPE = torch.float64  # no wrapper casts to it
_NO_BATCH = (type(None), int, float, str, Iterator)  # what a step takes besides: indices, and `dataloader_iter`


class _Hidden:
    def __init__(self, value: Any, is_batch: bool) -> None:
        self.value, self.is_batch = value, is_batch


class _Record(_Hidden):
    """One that the step built around a ruled tensor. It leads a list of its activations, which FSDP must see."""

    def __init__(self, value: Any, activations: list[torch.Tensor]) -> None:
        super().__init__(value, is_batch=False)
        self.activations = activations


class Carrier:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._probe = torch.empty(0, dtype=_PROBE_DTYPE, device=run.trainer.strategy.root_device)
        self._ruled = WeakIdKeyDictionary()
        self._hooks_add_tensors = False

    def remember_ruled_tensors(self) -> None:
        """From now on, know them by identity: a hook or the step may put one where its pattern no longer fits."""
        run = self._run

        def remember(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            batch = original(*args, **kwargs)
            self._ruled.update((place.obj, True) for place in ruled_tensors(batch, run.rules().mover))
            return batch

        self._hooks_add_tensors = run.has_transfer_hooks()
        run.wrap(run, "transfer", remember)
        if self._hooks_add_tensors:
            run.wrap(run.trainer.strategy, "batch_to_device", remember)

    def pack_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """For a wrapper around the whole step, whose arguments are the batch and its indices."""
        return self._pack(args, kwargs, lambda value: value if isinstance(value, _NO_BATCH) else _Hidden(value, True))

    def pack_parts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """For a module that the step calls. Only what comes from the batch is hidden: FSDP must see activations."""
        batch = None if self._run.step is None else self._run.step.batch
        hidden = []

        def hide(value: Any) -> Any:
            if isinstance(value, _NO_BATCH):
                return value
            if self._belongs_to(batch, value):
                hidden.append(_Hidden(value, value is batch))
                return hidden[-1]
            tensors = self._tensors_in(value) if _is_record(value) else []
            if any(tensor in self._ruled for tensor in tensors):
                hidden.append(record := _Record(value, [tensor for tensor in tensors if tensor.requires_grad]))
                return [record, *record.activations]
            return _map_members(hide, value)

        packed = self._pack(args, kwargs, hide)
        return packed if hidden else (args, kwargs)

    def _belongs_to(self, batch: Any, value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return value in self._ruled
        if value is batch or type(value) in (tuple, list, dict):
            return value is batch
        places = places_in(batch, routes_of(self._run.mover()), enter=lambda place: len(place.path) < 3)
        return any(place.obj is value for place in places)

    def _tensors_in(self, value: Any) -> list[torch.Tensor]:
        return [place.obj for place in tensors_in(value, routes_of(self._run.mover()))]

    def _pack(self, args: tuple[Any, ...], kwargs: dict[str, Any], hide: Callable[[Any], Any]) -> Call:
        return (_PACKED, self._probe, *map(hide, args)), {name: hide(value) for name, value in kwargs.items()}

    def unpack(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if not args or args[0] is not _PACKED:
            return args, kwargs
        dtype = args[1].dtype
        is_done = dtype is _PROBE_DTYPE or (dtype is self._run.dtype and not self._hooks_add_tensors)

        def reveal(value: Any) -> Any:
            if type(value) is list and value and isinstance(value[0], _Record):
                value = self._refilled(*value)
            if not isinstance(value, _Hidden):
                return _map_members(reveal, value)
            if is_done:
                return value.value
            mover = self._run.mover(dtype=dtype) if value.is_batch else self._for_parts(dtype)
            rules = move_rules(mover)
            return Walk(rules.routes.opening, self._cast).run(value.value, rules.rule)

        return tuple(map(reveal, args[2:])), {name: reveal(value) for name, value in kwargs.items()}

    def _refilled(self, record: _Record, *activations: torch.Tensor) -> _Hidden:
        """The record, with what the wrapper has made of its activations."""
        new: Any = {id(old): tensor for old, tensor in zip(record.activations, activations, strict=True)}
        walk = Walk(routes_of(self._run.mover()).opening, lambda old, dtype=None: new.get(id(old), old))
        return _Hidden(walk.run(record.value, None), is_batch=False)

    def _for_parts(self, dtype: torch.dtype) -> Mover:
        """Patterns start at the batch, so they do not fit a part. Its ruled tensors are known by identity."""
        return mover_for({"dtype": dtype, "registry": options_of(self._run.mover())["registry"]})

    def _cast(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        return tensor if dtype is None or tensor in self._ruled else tensor.to(dtype)


def _is_record(value: Any) -> bool:
    """Whether FSDP opens it though `_map_members` does not, as with `dataclasses.replace(batch, x=noisy)`."""
    is_container = isinstance(value, tuple | list | dict) or dataclasses.is_dataclass(value)
    return is_container and type(value) not in (tuple, list, dict)


def _map_members(function: Callable[[Any], Any], value: Any) -> Any:
    """For the containers that a step builds in a call, as in `self.encoder((batch.ids, batch.lengths))`."""
    if type(value) is dict:
        return {key: function(member) for key, member in value.items()}
    return type(value)(map(function, value)) if type(value) in (tuple, list) else value
