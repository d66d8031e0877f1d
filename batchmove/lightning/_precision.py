"""Take over the precision plugin's cast of the batch, so that it reaches every type and yields to the rules."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.errors import warn
from batchmove._core.inspect import Place, places_in, tensors_in
from batchmove._core.paths import show, type_name
from batchmove._mover import Mover, engine_of
from batchmove.lightning import _compat
from batchmove.lightning._replacing import Replacement
from batchmove.lightning._run import HOOK, Run

_LONG = 1024  # a kept part with more items than this, such as a vocabulary, was kept so as not to be walked


def attach(run: Run) -> None:
    plugin = run.trainer.precision_plugin
    _compat.method(run.trainer, plugin, "convert_input")
    if not has_own_cast(plugin):
        run.dtype = _cast_of(plugin)
        if run.dtype is not None:
            run.wrap(plugin, "convert_input", functools.partial(_leave_to_transfer, run, run.dtype))
    else:
        _watch_own_cast(run, plugin)
    if run.has_own_transfer():
        run.wrap(run.trainer.strategy, "batch_to_device", _CastFirst(run).transfer)


class _CastFirst:
    """A user's transfer hook may never call ours, so the cast comes before it, as it does in Lightning."""

    def __init__(self, run: Run) -> None:
        self._run, self._is_checked = run, False

    def transfer(self, original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self._run.dtype is None:
            return original(batch, *args, **kwargs)
        engine = engine_of(self._run.mover())
        cast = engine.moving.cast(batch)
        if self._is_checked:
            return original(cast, *args, **kwargs)
        self._is_checked = True
        before, after = ({id(p.obj): p.obj for p in tensors_in(each, engine.routes)} for each in (batch, cast))
        watch = Replacement(self._run, "transfer", functools.partial(self._check, after.keys() - before.keys()))
        try:
            return original(cast, *args, **kwargs)
        finally:
            watch.undo()

    def _check(self, were_cast: set[int], original: Callable[..., Any], owner: Any, batch: Any, *args: Any) -> Any:
        """The hook may pass on another structure, in which a pattern finds a tensor that it did not find before."""
        for place in ruled_tensors(batch, self._run.rules(owner).mover):
            if id(place.obj) in were_cast and _asked(place) is not place.obj.dtype:
                warn(
                    f"{show(place.path)} was cast to {place.obj.dtype} before {type_name(owner)}.{HOOK} put it where "
                    "the rule in batch_mover finds it. Rearrange the batch in on_before_batch_transfer instead."
                )
                break
        return original(owner, batch, *args)


def has_own_cast(plugin: Any) -> bool:
    return not _compat.is_lightnings(object_state.definer(type(plugin), "convert_input"))


def _cast_of(plugin: Any) -> torch.dtype | None:
    """Ask the plugin itself, since its name does not tell: DeepSpeed's "bf16-mixed" casts, and the usual one not."""
    first, second = (plugin.convert_input(torch.empty(0, dtype=dtype)).dtype for dtype in (torch.half, torch.double))
    return first if first is second else None


def _leave_to_transfer(run: Run, dtype: torch.dtype, original: Callable[[Any], Any], batch: Any) -> Any:
    """Lightning's call comes before the step. One within it is the user's, and no transfer may follow."""
    return batch if run.step is None else engine_of(run.mover(dtype=dtype)).moving.cast(batch)


def _watch_own_cast(run: Run, plugin: Any) -> None:
    """A user's `convert_input` may do anything, so it stays. Warn if it breaks a rule in a stage's first batch."""
    checked: set[str] = set()
    warned = False

    def convert(original: Callable[[Any], Any], batch: Any) -> Any:
        nonlocal warned
        converted = original(batch)
        if not warned and (stage := run.trainer.state.stage) not in checked:
            checked.add(stage)
            mover = run.rules().mover
            after = {place.path: place.obj.dtype for place in tensors_in(converted, engine_of(mover).routes)}
            cast = [p for p in ruled_tensors(batch, mover) if after.get(p.path) not in (None, p.obj.dtype, _asked(p))]
            if cast:
                warned = True
                warn(
                    f"{type_name(plugin)}.convert_input casts {show(cast[0].path)} to {after[cast[0].path]} before "
                    "the rule for it in batch_mover can apply. Leave that part alone there, or remove convert_input."
                )
        return converted

    run.wrap(plugin, "convert_input", convert)


def _asked(place: Place) -> torch.dtype | None:
    return None if place.kept or place.rule is None else place.rule.dtype


def ruled_tensors(batch: Any, mover: Mover) -> list[Place]:
    """The tensors that a `keep` or a `dtype` rule speaks for."""

    def enter(place: Place) -> bool:
        return not (place.kept and isinstance(place.obj, list | tuple | dict) and len(place.obj) > _LONG)

    engine = engine_of(mover)
    return [
        place
        for place in places_in(batch, engine.routes, engine.moving.rule, enter=enter)
        if isinstance(place.obj, torch.Tensor) and (place.kept or (place.rule is not None and place.rule.matched))
    ]
