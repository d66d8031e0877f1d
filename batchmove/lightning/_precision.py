"""Have the precision plugin's cast of the batch yield to the rules, whatever hooks come between it and the transfer.

Lightning casts the batch before it calls any transfer hook, so `dtype={"times": None}` would come too late. A stock
plugin's cast is therefore left to our transfer, where it also reaches every type. A cast that must come early, for a
user's hook or in a user's plugin, is undone for the tensors that turn out to have a rule.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.paths import type_name
from batchmove._mover import move_rules
from batchmove.lightning import _compat
from batchmove.lightning._ruled import EarlyCasts, has_rules, tensor_places
from batchmove.lightning._run import HOOK, Run


def attach(run: Run) -> None:
    plugin, casts = run.trainer.precision_plugin, EarlyCasts()
    _compat.method(run.trainer, plugin, "convert_input")
    if has_own_cast(plugin):
        run.wrap(plugin, "convert_input", functools.partial(_cast_by_own_plugin, run, casts))
    else:
        run.dtype = _cast_of(plugin)
        if run.dtype is not None:
            run.wrap(plugin, "convert_input", functools.partial(_leave_to_transfer, run, run.dtype))
    if run.has_own_transfer():
        run.wrap(run.trainer.strategy, "batch_to_device", functools.partial(_cast_before_own_hook, run, casts))
    if run.has_own_transfer() or has_own_cast(plugin):
        run.wrap(run, "transfer", functools.partial(_transfer_with_casts_undone, run, casts))


def has_own_cast(plugin: Any) -> bool:
    return not _compat.is_lightnings(object_state.definer(type(plugin), "convert_input"))


def _cast_of(plugin: Any) -> torch.dtype | None:
    """Ask the plugin itself, since its name does not tell: DeepSpeed's "bf16-mixed" casts, and the usual one not."""
    first, second = (plugin.convert_input(torch.empty(0, dtype=dtype)).dtype for dtype in (torch.half, torch.double))
    return first if first is second else None


def _leave_to_transfer(run: Run, dtype: torch.dtype, original: Callable[[Any], Any], batch: Any) -> Any:
    """Lightning's call comes before the step. One within it is the user's, and no transfer may follow."""
    return batch if run.step is None else move_rules(run.mover(dtype=dtype)).cast(batch)


def _cast_by_own_plugin(run: Run, casts: EarlyCasts, original: Callable[[Any], Any], batch: Any) -> Any:
    """A user's `convert_input` may do anything, so it runs as it would without us."""
    mover = run.rules().mover
    if not has_rules(mover):
        return original(batch)
    before = tensor_places(batch, mover)  # now, since it may change the batch in place
    converted = original(batch)
    casts.note(before, tensor_places(converted, mover))
    culprit = f"{type_name(run.trainer.precision_plugin)}.convert_input"
    return casts.undone(converted, mover, culprit, "Leave that part alone there, or remove the rule.")


def _cast_before_own_hook(
    run: Run, casts: EarlyCasts, original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any
) -> Any:
    """A user's transfer hook may never call ours, so the cast comes before it, as it does in Lightning."""
    if run.dtype is None:
        return original(batch, *args, **kwargs)
    cast, mover = move_rules(run.mover()).cast(batch), run.rules().mover
    if has_rules(mover):
        before = tensor_places(batch, mover)
        casts.note(before, tensor_places(cast, mover))
        if run.setting("prefetch_depth"):
            casts.note_prefetched([place for place in before if not place.obj.is_cpu], run.dtype)
    return original(cast, *args, **kwargs)


def _transfer_with_casts_undone(
    run: Run, casts: EarlyCasts, original: Callable[..., Any], owner: Any, batch: Any, *args: Any
) -> Any:
    """A hook may pass on another structure, in which a pattern finds a tensor that it did not find before."""
    mover = run.rules(owner).mover
    if has_rules(mover) and not run.in_step():
        cure = f"Give a rule to the part that it is made from too, or make it in the collate_fn and not in {HOOK}."
        batch = casts.undone(batch, mover, f"the hooks of {type_name(owner)}", cure)
    return original(owner, batch, *args)
