"""See to it that a rule of `batch_mover` holds, or that an error says why it cannot.

Three things can set a rule aside on a batch's way to the step, which `_transfer` describes:

- A cast that comes early. With `dtype={"times": None}` and a hook that renames "t" to "times", the timestamps are
  rounded by the time that the rule finds them. `EarlyCasts` puts the originals back.
- A user's hook that renames a part so that its rule misses it, or that moves the batch without calling ours.
  `HookCall` compares what a hook was given with what it passes on.
- A DataModule's transfer hook. Lightning then never calls the module's, and `refuse_hidden_rules` raises.
"""

import functools
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from batchmove._core.errors import BatchMoveError, warn
from batchmove._core.inspect import Place, places_in
from batchmove._core.paths import Path, as_pattern, show, type_name
from batchmove._core.walk import Walk
from batchmove._move.own_to import run_within_reach
from batchmove._mover import PLAIN, Mover, move_rules, options_of, routes_of
from batchmove.lightning._run import HOOK, Run, overrides
from batchmove.lightning._settings import rules_of


def tensor_places(batch: Any, mover: Mover) -> list[Place]:
    rules = move_rules(mover)
    places = places_in(batch, rules.routes, rules.rule, enter=lambda place: not place.is_large_and_kept)
    return [place for place in places if isinstance(place.obj, torch.Tensor)]


def ruled_tensors(batch: Any, mover: Mover) -> list[Place]:
    return [place for place in tensor_places(batch, mover) if place.is_ruled] if has_rules(mover) else []


def has_rules(mover: Mover) -> bool:
    return move_rules(mover).rule is not None


class EarlyCasts:
    """The casts that were made before the transfer, for the batches that are still alive."""

    def __init__(self) -> None:
        self._originals = WeakIdKeyDictionary()
        self._uncast = WeakIdKeyDictionary()  # used as a set
        self._ruled_paths: set[Path] = set()
        self._lossy_dtypes: set[torch.dtype] = set()

    def note(self, before: list[Place], after: list[Place]) -> None:
        """Hear of a batch's tensors, as they were before and after a cast."""
        by_path = {place.path: place.obj for place in before}
        self._ruled_paths = {place.path for place in before if place.is_ruled}
        self._uncast.update((tensor, True) for tensor in by_path.values() if tensor not in self._originals)
        for place in after:
            original = by_path.get(place.path)
            if original is not None and original.dtype is not place.obj.dtype:
                self._originals[place.obj] = original
            if place.obj not in self._uncast and place.obj.is_floating_point():
                self._lossy_dtypes |= {place.obj.dtype} - {torch.float64}

    def note_prefetched(self, places: list[Place], dtype: torch.dtype) -> None:
        """Hear of tensors that were cast to `dtype` on their way to the device, and whose originals are gone."""
        for place in places:
            if not place.is_ruled and place.obj.dtype is dtype and dtype is not torch.float64:
                self._uncast.pop(place.obj, None)
                self._lossy_dtypes.add(dtype)

    def undone(self, batch: Any, mover: Mover, culprit: str, cure: str) -> Any:
        """The batch with the original of each cast tensor that a rule now speaks for.

        Raises:
            BatchMoveError: If such a tensor has been changed or computed from a cast one, so there is no original.
        """
        originals: dict[int, torch.Tensor] = {}
        for place in ruled_tensors(batch, mover):
            if place.asked_dtype is place.obj.dtype or not self._may_be_cast(place):
                continue
            original = self._originals.get(place.obj)
            if original is None or not _is_plain_cast(original, place.obj):
                raise BatchMoveError(
                    f"the rule for {show(place.path)} in batch_mover cannot be obeyed: it is {place.obj.dtype} "
                    f"already when it comes from {culprit}, and its values from before that cast are gone.\n{cure}"
                )
            originals[id(place.obj)] = original
        if not originals:
            return batch
        routes = routes_of(mover)

        def put_back(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
            return originals.get(id(tensor), tensor)

        return run_within_reach(lambda: Walk(routes.opening, put_back), batch, None, routes)

    def _may_be_cast(self, place: Place) -> bool:
        if place.obj in self._originals:
            return True
        is_of_unknown_origin = place.obj not in self._uncast and place.path not in self._ruled_paths
        return is_of_unknown_origin and place.obj.dtype in self._lossy_dtypes


def _is_plain_cast(original: torch.Tensor, cast: torch.Tensor) -> bool:
    """Whether nothing but the cast has happened to the values."""
    if (original.shape, original.device, original.layout) != (cast.shape, cast.device, torch.strided):
        return False
    return torch.allclose(original.to(cast.dtype), cast, rtol=0, atol=0, equal_nan=True)


class HookCall:
    """One call of a user's hook, which knows the tensors that the hook was given."""

    def __init__(self, run: Run, hook: str, batch: Any) -> None:
        self._run, self._hook, self._mover = run, hook, run.rules().mover
        self._given = tensor_places(batch, self._mover) if has_rules(self._mover) else []
        self._ruled = [place for place in self._given if place.is_ruled]
        self.has_passed_on = False

    def check_passed_on(self, batch: Any) -> None:
        """Raise if a tensor is now where its rule does not find it, and the transfer would treat it otherwise."""
        self.has_passed_on = True
        if not self._ruled:
            return
        places = tensor_places(batch, self._mover)
        still_ruled = [place for place in places if place.is_ruled]
        ruled_ids, given_ids = {id(place.obj) for place in still_ruled}, {id(place.obj) for place in self._given}
        unruled = [place for place in places if id(place.obj) not in ruled_ids]
        made = [place for place in unruled if id(place.obj) not in given_ids]
        for old in filter(self._needs_its_rule, self._ruled):
            is_gone = id(old.obj) not in ruled_ids and all(place.path != old.path for place in still_ruled)
            heirs = [new for new in unruled if new.obj is old.obj]
            heirs += [new for new in made if is_gone and _may_be_made_from(new.obj, old.obj)]
            if heirs:
                path = heirs[0].path
                new_rule = f"Give the rule the pattern {as_pattern(path)}"
                cure = new_rule if path else "Pass the whole batch on, in one call"
                raise BatchMoveError(
                    f"the rule for {show(old.path)} in batch_mover cannot be obeyed: {self._hook} passes that tensor "
                    f"on as {show(path)}, which has no rule.\n{cure}."
                )

    def _needs_its_rule(self, place: Place) -> bool:
        tensor = place.obj
        if place.kept and tensor.device != self._run.trainer.strategy.root_device:
            return True
        without_rule = self._run.dtype or tensor.dtype
        return tensor.is_floating_point() and place.dtype_after_move is not without_rule

    def check_moved_alone(self, moved: Any) -> None:
        """For a transfer hook that has not called ours. It may have obeyed the rules in a way of its own."""
        after: dict[Any, torch.Tensor] = {place.path: place.obj for place in tensor_places(moved, self._mover)}
        for place in self._ruled:
            old, new = place.obj, after.get(place.path, place.obj)
            was_moved = place.kept and new.device != old.device
            was_cast = old.is_floating_point() and new.dtype not in (old.dtype, place.asked_dtype)
            if was_moved or was_cast:
                raise BatchMoveError(
                    f"the rule for {show(place.path)} in batch_mover is not obeyed: {self._hook} gives it as "
                    f"{new.dtype} on {new.device}.\nHave that hook call super().{HOOK}(...) to move the batch, or "
                    "remove the rule."
                )


def _may_be_made_from(new: torch.Tensor, old: torch.Tensor) -> bool:
    """As by `unsqueeze`, `clone` or a change of unit. A kept one that reaches the device raises at its first use."""
    return new.is_floating_point() and new.dtype is old.dtype and new.numel() == old.numel()


_ONLY_ONE_HOOK = f"Lightning calls only the DataModule's {HOOK}"
_USE_THE_MIXIN = "Add BatchMoveMixin to it and call super() in that hook, or remove the hook."


def datamodule_hides_module(run: Run) -> bool:
    """Whether the module has the mixin, and Lightning calls the DataModule's transfer hook in place of its own."""
    return run.datamodule is not None and overrides(run.datamodule, HOOK) and run.owners[-1] is run.module


def warn_of_idle_mixin(run: Run) -> None:
    if run.owners[0] is not run.datamodule:
        warn(f"{_ONLY_ONE_HOOK}, so the BatchMoveMixin of {type_name(run.module)} moves nothing. {_USE_THE_MIXIN}")


def refuse_hidden_rules(run: Run) -> None:
    """Raise if the module has a rule that the DataModule's hook will not obey."""
    module, datamodule = run.module, run.datamodule
    has_mixin = run.owners[0] is datamodule
    defers_to_module = has_mixin and datamodule.batch_mover is None
    if module.batch_mover is None or defers_to_module:
        return
    if lost := _lost_option(rules_of(module).mover, rules_of(datamodule).mover if has_mixin else PLAIN):
        what, cure = ("batch_mover", "Set batch_mover on only one of them.") if has_mixin else ("hook", _USE_THE_MIXIN)
        raise BatchMoveError(
            f"the option {lost!r} in the batch_mover of {type_name(module)} cannot be obeyed: {_ONLY_ONE_HOOK}, and "
            f"{type_name(datamodule)} has its own {what}.\n{cure}"
        )


@functools.lru_cache(maxsize=16)
def _lost_option(hidden: Mover, used: Mover) -> str | None:
    """An option of `hidden` that `used` does not have. Those that only affect the speed do not count."""
    ours, theirs, default = (options_of(mover) for mover in (hidden, used, PLAIN))
    if any(pattern not in theirs["keep"] for pattern in ours["keep"]):
        return "keep"
    # A DataModule with no rules leaves counting, and so `dims` and `pad`, to the module.
    for name in ("dtype", "registry") if used is PLAIN else ("dtype", "dims", "pad", "registry"):
        if _in_order(ours[name]) not in (_in_order(default[name]), _in_order(theirs[name]), []):
            return name
    return None


def _in_order(option: Any) -> Any:
    """Of several patterns the first wins, so two dicts of them are equal only in the same order."""
    return list(option.items()) if isinstance(option, dict) else option
