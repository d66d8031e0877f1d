"""The way of a batch from its loader to the step, with everything that the mixin does on that way, in order.

Lightning casts the batch first, and then passes it through hooks that a user may override. So by the time that it
reaches the mixin, `dtype={"times": None}` would come too late, and a hook may have renamed what a rule was for.

| Lightning calls                       | `Transfer`                                                            |
|---------------------------------------|-----------------------------------------------------------------------|
| 1. `precision_plugin.convert_input`   | leaves a stock cast to step 4, and undoes a user's where a rule says  |
| 2. `on_before_batch_transfer`         | checks that the hook hides no tensor from its rule                    |
| 3. `strategy.batch_to_device`         | casts before a user's own transfer hook, and checks what that does    |
| 4. the mixin's transfer hook          | moves and casts what has not been prefetched                          |

The first three are wrapped only where there is something to do, so a usual step takes just the fourth. The checks
themselves are in `_rule_checks`.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from batchmove._core.inspect import tensors_in
from batchmove._core.paths import type_name
from batchmove._loaders.prefetch import Prefetcher
from batchmove._move.move import results_are_final
from batchmove._mover import Mover, move_rules, routes_of
from batchmove.lightning import _compat, _prefetch, _rule_checks
from batchmove.lightning._rule_checks import EarlyCasts, HookCall, has_rules, ruled_tensors, tensor_places
from batchmove.lightning._run import HOOK, Run, Step

_BEFORE = "on_before_batch_transfer"


class Transfer:
    def __init__(self, run: Run) -> None:
        self.ruled: WeakIdKeyDictionary | None = None
        """If `_wrappers` puts one here, it gets each moved tensor that has a rule, as a key."""
        self.host_batch = _HostBatch()
        """What the running step's batch was before the transfer, if a failed batch is to be saved."""
        self._run = run
        self._early_casts = EarlyCasts()
        self._own_hook_call: HookCall | None = None
        self._has_own_hook, self._has_hooks = run.has_own_transfer(), run.has_transfer_hooks()
        self._may_cast_early = self._has_own_hook or run.has_own_cast()
        self._hides_the_module = _rule_checks.datamodule_hides_module(run)
        self._holds_host_batch = self._has_users_prefetcher = False

        plugin = run.trainer.precision_plugin
        convert_input = _compat.method(run.trainer, plugin, "convert_input")
        if run.has_own_cast():
            run.wrap(plugin, "convert_input", self._cast_by_own_plugin)
        elif (dtype := _dtype_cast_to(convert_input)) is not None:
            run.dtype = dtype
            run.wrap(plugin, "convert_input", functools.partial(self._cast_by_stock_plugin, dtype))
        for owner in run.overriding(_BEFORE):
            run.wrap(owner, _BEFORE, functools.partial(self._before_transfer, f"{type_name(owner)}.{_BEFORE}"))
        run.after_setup(self._read_settings)
        run.loader_watchers.append(self._note_loader)
        run.on_end(self.host_batch.clear)

    def _read_settings(self) -> None:
        """This waits for the user's `setup`, which may still change them."""
        run = self._run
        if self._hides_the_module:
            _rule_checks.refuse_hidden_rules(run)
            _rule_checks.warn_of_idle_mixin(run)
        leaves_host = run.trainer.strategy.root_device.type != "cpu" or self._has_own_hook
        self._holds_host_batch = leaves_host and run.setting("failed_batch_dir") is not None
        if self._has_hooks or self._hides_the_module or self._holds_host_batch:
            run.wrap(run.trainer.strategy, "batch_to_device", self._batch_to_device)

    def _note_loader(self, loader: Any) -> None:
        self._has_users_prefetcher |= isinstance(loader, Prefetcher)

    # 1. The precision plugin.

    def _cast_by_stock_plugin(self, dtype: torch.dtype, original: Callable[[Any], Any], batch: Any) -> Any:
        """Lightning's call comes before the step. One within it is the user's, and no transfer may follow."""
        return batch if self._run.step is None else move_rules(self._run.mover(dtype=dtype)).cast(batch)

    def _cast_by_own_plugin(self, original: Callable[[Any], Any], batch: Any) -> Any:
        """A user's `convert_input` may do anything, so it runs as it would without us."""
        mover = self._run.rules().mover
        if not has_rules(mover):
            return original(batch)
        before = tensor_places(batch, mover)  # now, since it may change the batch in place
        converted = original(batch)
        self._early_casts.note(before, tensor_places(converted, mover))
        culprit = f"{type_name(self._run.trainer.precision_plugin)}.convert_input"
        return self._early_casts.undone(converted, mover, culprit, "Leave that part alone there, or remove the rule.")

    # 2. The user's hook before the transfer.

    def _before_transfer(self, hook: str, original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        call = HookCall(self._run, hook, batch)
        result = original(batch, *args, **kwargs)
        call.check_passed_on(result)
        return result

    # 3. The strategy, which calls the transfer hook and then `on_after_batch_transfer`.

    def _batch_to_device(self, original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        run = self._run
        step = Step(batch, None, kwargs.get("dataloader_idx", 0))
        if self._has_hooks and batch is not None and not run.in_step():  # a step may transfer something of its own
            run.step = step
        if self._hides_the_module:
            _rule_checks.refuse_hidden_rules(run)  # they may have been set since the last batch
        if self._has_own_hook:
            step.batch = self._through_own_hook(lambda cast: original(cast, *args, **kwargs), batch)
        else:
            step.batch = original(batch, *args, **kwargs)
        if self.ruled is not None and self._has_hooks:
            self._note_ruled(self.ruled, step.batch)
        if self._holds_host_batch and step.batch is not batch:
            self.host_batch.hold(batch, step.batch, run.mover())
        return step.batch

    def _through_own_hook(self, call_hook: Callable[[Any], Any], batch: Any) -> Any:
        """A user's transfer hook may never call ours. So the cast comes before it, as it does in Lightning."""
        run, mover = self._run, self._run.rules().mover
        cast = batch if run.dtype is None else move_rules(run.mover()).cast(batch)
        if not has_rules(mover):
            return call_hook(cast)
        if run.dtype is not None:
            before = tensor_places(batch, mover)
            self._early_casts.note(before, tensor_places(cast, mover))
            if run.setting("prefetch_depth"):
                self._early_casts.note_prefetched([place for place in before if not place.obj.is_cpu], run.dtype)

        call = HookCall(run, f"{type_name(run.overriding(HOOK)[0])}.{HOOK}", cast)
        outer_call, self._own_hook_call = self._own_hook_call, call
        try:
            moved = call_hook(cast)
        finally:
            self._own_hook_call = outer_call
        if call.has_passed_on:
            return moved
        call.check_moved_alone(moved)
        return move_rules(mover).cast(moved)

    # 4. The mixin's hook.

    def move(self, owner: Any, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Move a batch for `owner`, which is the module or the DataModule whose hook was called."""
        run = self._run
        if self._own_hook_call is not None:
            self._own_hook_call.check_passed_on(batch)
        if is_example(run.module, batch):
            return move_example(run.mover(owner), batch, device)
        if self._may_cast_early and not run.in_step():
            # A hook may pass on another structure, in which a pattern finds a tensor that it did not find before.
            cure = f"Give a rule to the part that it is made from too, or make it in the collate_fn and not in {HOOK}."
            batch = self._early_casts.undone(batch, run.rules(owner).mover, f"the hooks of {type_name(owner)}", cure)
        try:
            if self._has_users_prefetcher:  # it has called the registered functions, and they must not run twice
                with results_are_final():
                    moved = self._copy(run.mover(owner), batch, device)
            else:
                moved = self._copy(run.mover(owner), batch, device)
        except Exception:
            run.step = run.step or Step(batch, None, dataloader_idx)  # for the note on the error
            raise
        if self.ruled is not None:
            self._note_ruled(self.ruled, moved)
        return moved

    def _copy(self, mover: Mover, batch: Any, device: torch.device) -> Any:
        if self._run.prefetchers:
            return _prefetch.move_the_rest(self._run.prefetchers, mover, batch, device)
        return mover.move(batch, device)

    def _note_ruled(self, ruled: WeakIdKeyDictionary, batch: Any) -> None:
        ruled.update((place.obj, True) for place in ruled_tensors(batch, self._run.rules().mover))


def _dtype_cast_to(convert_input: Callable[[torch.Tensor], torch.Tensor]) -> torch.dtype | None:
    """Ask the plugin itself, since its name does not tell: DeepSpeed's "bf16-mixed" casts, and the usual one not."""
    first, second = (convert_input(torch.empty(0, dtype=dtype)).dtype for dtype in (torch.half, torch.double))
    return first if first is second else None


def is_example(owner: Any, batch: Any) -> bool:
    """Whether it is `example_input_array`, which goes through the hook for the model summary and for exports."""
    return batch is not None and batch is getattr(owner, "example_input_array", None)


def move_example(mover: Mover, example: Any, device: torch.device) -> Any:
    """It is what `forward` takes, which need not be a whole batch. So a pattern that matches nothing is no typo."""
    rules = move_rules(mover)
    return rules.walk_to(device).run(example, rules.rule)


class _HostBatch:
    """The batch from before its transfer, in case the device fails so that the copy cannot be read."""

    def __init__(self) -> None:
        self._held: list[Any] = []
        self.clear = self._held.clear

    def hold(self, batch: Any, moved: Any, mover: Mover) -> None:
        """For as long as its copy lives."""
        self.clear()
        with contextlib.suppress(Exception):  # a handler's fault is for the move to report
            places = tensors_in(moved, routes_of(mover))
            if (place := next((place for place in places if not place.obj.is_cpu), None)) is not None:
                self._held += [batch, weakref.ref(place.obj, lambda _: self.clear())]

    def get(self) -> Any:
        return self._held[0] if self._held else None
