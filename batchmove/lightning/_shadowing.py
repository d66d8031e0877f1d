"""Refuse the set-ups in which a rule of `batch_mover` would be set aside.

Lightning calls one transfer hook, the DataModule's if it has one, so the module's rules may never be read. And a
user's hook may rename a part so that its rule misses it, or move the batch without calling ours at all.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from batchmove._core.errors import BatchMoveError, warn
from batchmove._core.inspect import Place
from batchmove._core.paths import as_pattern, show, type_name
from batchmove._loaders.prefetch import Prefetcher
from batchmove._move.results import results_are_final
from batchmove._mover import PLAIN, Mover, move_rules, options_of
from batchmove.lightning._replacing import Replacement
from batchmove.lightning._ruled import asked_dtype, has_rules, is_ruled, ruled_tensors, tensor_places
from batchmove.lightning._run import HOOK, Run, overrides
from batchmove.lightning._settings import rules_of

_BEFORE = "on_before_batch_transfer"


def attach(run: Run) -> None:
    if run.datamodule is not None and overrides(run.datamodule, HOOK) and run.owners[-1] is run.module:
        _watch_datamodule(run, run.module, run.datamodule)
    for owner in run.overriding(_BEFORE):
        run.wrap(owner, _BEFORE, functools.partial(_before_transfer, run, f"{type_name(owner)}.{_BEFORE}"))
    if run.has_own_transfer():
        run.wrap(run.trainer.strategy, "batch_to_device", functools.partial(_own_transfer, run))
    _spare_what_was_prefetched(run)


def _watch_datamodule(run: Run, module: Any, datamodule: Any) -> None:
    """The rules may be set in `setup`, or later still, so they are checked on each transfer too."""
    has_mixin = len(run.owners) == 2
    hidden = f"Lightning calls only the DataModule's {HOOK}"
    use_mixin = "Add BatchMoveMixin to it and call super() in that hook, or remove the hook."

    def check() -> None:
        if module.batch_mover is None or (has_mixin and datamodule.batch_mover is None):
            return
        if lost := _lost_option(rules_of(module).mover, rules_of(datamodule).mover if has_mixin else PLAIN):
            what, cure = ("batch_mover", "Set batch_mover on only one of them.") if has_mixin else ("hook", use_mixin)
            raise BatchMoveError(
                f"the option {lost!r} in the batch_mover of {type_name(module)} cannot be obeyed: {hidden}, and "
                f"{type_name(datamodule)} has its own {what}.\n{cure}"
            )

    def check_first() -> None:
        check()
        if not has_mixin:
            warn(f"{hidden}, so the BatchMoveMixin of {type_name(module)} moves nothing. {use_mixin}")

    run.after_setup(check_first)
    run.before(run.trainer.strategy, "batch_to_device", check)


@functools.lru_cache(maxsize=16)
def _lost_option(hidden: Mover, used: Mover) -> str | None:
    """An option of `hidden` that `used` does not have. Those that only affect the speed do not count."""
    ours, theirs, default = (options_of(mover) for mover in (hidden, used, PLAIN))
    if any(pattern not in theirs["keep"] for pattern in ours["keep"]):
        return "keep"
    for name in ("dtype", "dims", "pad", "registry"):
        is_hidden = name in ("dtype", "registry") or used is not PLAIN  # a plain hook leaves counting to the module
        if is_hidden and _in_order(ours[name]) not in (_in_order(default[name]), _in_order(theirs[name]), []):
            return name
    return None


def _in_order(option: Any) -> Any:
    """Of several patterns the first wins, so two dicts of them are equal only in the same order."""
    return list(option.items()) if isinstance(option, dict) else option


def _before_transfer(run: Run, hook: str, original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
    mover = run.rules().mover
    ruled = ruled_tensors(batch, mover) if has_rules(mover) else []
    given = tensor_places(batch, mover) if ruled else []
    result = original(batch, *args, **kwargs)
    _refuse_escapes(run, hook, given, result)
    return result


def _own_transfer(run: Run, original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
    mover = run.rules().mover
    if not has_rules(mover):
        return original(batch, *args, **kwargs)
    ruled, hook = ruled_tensors(batch, mover), f"{type_name(run.overriding(HOOK)[0])}.{HOOK}"
    given, calls = tensor_places(batch, mover) if ruled else [], []

    def transfer(ours: Callable[..., Any], owner: Any, passed_on: Any, *arguments: Any) -> Any:
        calls.append(owner)
        _refuse_escapes(run, hook, given, passed_on)
        return ours(owner, passed_on, *arguments)

    watch = Replacement(run, "transfer", transfer)
    try:
        moved = original(batch, *args, **kwargs)
    finally:
        watch.undo()
    if calls:
        return moved
    _refuse_broken_rules(hook, ruled, moved, mover)
    return move_rules(mover).cast(moved)


def _refuse_escapes(run: Run, hook: str, given: list[Place], batch: Any) -> None:
    """Raise if a hook has put a tensor where its rule no longer finds it, and the transfer would treat it otherwise.

    Args:
        given: The tensors that the hook was given.
        batch: What it passes on.
    """
    if not given:
        return
    places = tensor_places(batch, run.rules().mover)
    still_ruled = [place for place in places if is_ruled(place)]
    ruled_ids, given_ids = {id(place.obj) for place in still_ruled}, {id(place.obj) for place in given}
    unruled = [place for place in places if id(place.obj) not in ruled_ids]
    made = [place for place in unruled if id(place.obj) not in given_ids]
    for old in (place for place in given if is_ruled(place) and _needs_its_rule(run, place)):
        is_gone = id(old.obj) not in ruled_ids and all(place.path != old.path for place in still_ruled)
        heirs = [new for new in unruled if new.obj is old.obj]
        heirs += [new for new in made if is_gone and _may_be_made_from(new.obj, old)]
        if heirs:
            path = heirs[0].path
            cure = f"Give the rule the pattern {as_pattern(path)}." if path else "Pass the whole batch on, in one call."
            raise BatchMoveError(
                f"the rule for {show(old.path)} in batch_mover cannot be obeyed: {hook} passes that tensor on as "
                f"{show(path)}, which has no rule.\n{cure}"
            )


def _may_be_made_from(new: torch.Tensor, old: Place) -> bool:
    """As by `unsqueeze`, `clone` or a change of unit. A kept one that reaches the device raises at its first use."""
    return new.is_floating_point() and new.dtype is old.obj.dtype and new.numel() == old.obj.numel()


def _needs_its_rule(run: Run, place: Place) -> bool:
    tensor = place.obj
    if place.kept and tensor.device != run.trainer.strategy.root_device:
        return True
    with_rule, without = asked_dtype(place) or tensor.dtype, run.dtype or tensor.dtype
    return tensor.is_floating_point() and with_rule is not without


def _refuse_broken_rules(hook: str, ruled: list[Place], moved: Any, mover: Mover) -> None:
    """For a hook that has not called ours. It may have obeyed the rules in a way of its own."""
    after: dict[Any, torch.Tensor] = {place.path: place.obj for place in tensor_places(moved, mover)}
    for place in ruled:
        old, new = place.obj, after.get(place.path, place.obj)
        was_moved = place.kept and new.device != old.device
        was_cast = old.is_floating_point() and new.dtype not in (old.dtype, asked_dtype(place))
        if was_moved or was_cast:
            raise BatchMoveError(
                f"the rule for {show(place.path)} in batch_mover is not obeyed: {hook} gives it as {new.dtype} on "
                f"{new.device}.\nHave that hook call super().{HOOK}(...) to move the batch, or remove the rule."
            )


def _spare_what_was_prefetched(run: Run) -> None:
    """A user's own `Prefetcher` has moved the batch, and a registered function must not run on it a second time."""

    def move(original: Callable[..., Any], mover: Mover, batch: Any, device: torch.device) -> Any:
        with results_are_final():
            return original(mover, batch, device)

    wrap_once = functools.cache(lambda: run.wrap(run, "move", move))
    run.on_loader(lambda loader: wrap_once() if isinstance(loader, Prefetcher) else None)
