"""One run of a Trainer, and the hooks that are on its objects for that long.

Lightning has no hook for most of this, and those it has are often overridden without `super()`. So the
methods are replaced on the instances, never on a class, and put back when the run ends.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from batchmove import _torch_compat
from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError, require_int, warn
from batchmove._core.inspect import tensors_in
from batchmove._core.paths import type_name
from batchmove._integrations.torchtext.classes import stock_class
from batchmove._loaders.base import Loader
from batchmove._loaders.iterable import IterableLoader
from batchmove._loaders.prefetch import Prefetcher, gives_all_to_all, innermost, stop
from batchmove._move import devices
from batchmove._mover import Mover, checked_mover, engine_of, with_options
from batchmove._parallel.distributed import without_input_move
from batchmove.lightning import _failure, _internals, _logging, _prefetch, _resume

HOOK = "transfer_batch_to_device"
_TRUE_PRECISIONS = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}
_STEP_METHODS = {"train": "training_step", "test": "test_step", "predict": "predict_step"}


def overrides(obj: Any, hook: str) -> bool:
    return hook in vars(obj) or not _internals.is_lightnings(object_state.definer(type(obj), hook))


class Run:
    def __init__(self, trainer: Any, owners: list[Any]) -> None:
        """`owners` are the DataModule and the module, in that order, as far as they have the mixin."""
        self.trainer, self._owners = trainer, owners
        self._module, self._datamodule = trainer.lightning_module, _internals.datamodule_in_use(trainer)
        self._undo = contextlib.ExitStack()
        self._movers: dict[Mover, Mover] = {}
        self._prefetchers: list[weakref.ref[_prefetch.Ahead]] = []
        self._host_batch: list[Any] = []
        plugin = trainer.precision_plugin
        stock = _internals.is_lightnings(object_state.definer(type(plugin), "convert_input"))
        self._dtype = _TRUE_PRECISIONS.get(plugin.precision) if stock else None

    def setting(self, name: str) -> Any:
        return getattr(self._owners[0], name) or getattr(self._owners[-1], name)

    def mover(self, given: Mover | None = None) -> Mover:
        """The user's rules, followed by the cast that the precision asks for."""
        mover = checked_mover("batch_mover", given or self.setting("batch_mover"))
        if self._dtype is None:
            return mover
        if mover not in self._movers:
            own = engine_of(mover).options["dtype"]
            rules = dict(own) if isinstance(own, Mapping) else {} if own is None else {"**": own}
            self._movers[mover] = with_options(mover, dtype=rules | {"**": rules.get("**", self._dtype)})
        return self._movers[mover]

    def __call__(self, loop: Callable[[], Any]) -> Any:
        with self._undo:
            self._install()
            try:
                return loop()
            except Exception as error:
                with contextlib.suppress(Exception):
                    host_batch = self._host_batch[0] if self._host_batch else None
                    _failure.annotate(error, self.trainer, self.mover(), self.setting("failed_batch_dir"), host_batch)
                raise

    def _wrap(self, obj: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Until the run ends, `obj.name(...)` calls `wrapper(original, ...)`."""
        original = getattr(obj, name)
        # Not through `vars`, which would slow every attribute of the object.
        inherited = getattr(original, "__func__", None) is getattr(type(obj), name)
        if inherited:
            self._undo.callback(delattr, obj, name)
        else:
            self._undo.callback(setattr, obj, name, original)
        setattr(obj, name, _Wrapped(obj, name, wrapper))

    def _install(self) -> None:
        trainer, strategy = self.trainer, self.trainer.strategy
        self.mover()
        self._report_shadowing()
        self._undo.callback(self._release)
        self._wrap(strategy, "setup", self._setup)
        self._wrap(trainer.fit_loop, "run", self._fit)
        self._wrap(strategy, "process_dataloader", self._process_dataloader)
        self._wrap(strategy, "on_train_start", self._on_train_start)
        for results in _internals.result_collections(trainer):
            self._wrap(results, _internals.WEIGH, functools.partial(_logging.weigh, trainer, self.mover, results))
        if self._dtype is not None:
            self._wrap(trainer.precision_plugin, "convert_input", lambda original, batch: batch)
            if not self._hook_is_ours():
                self._wrap(
                    strategy,
                    "batch_to_device",
                    lambda original, batch, *a, **k: original(engine_of(self.mover()).moving.cast(batch), *a, **k),
                )

    def _setup(self, original: Callable[[Any], None], trainer: Any) -> None:
        original(trainer)
        self._stop_second_move()

    def _stop_second_move(self) -> None:
        ddp = self.trainer.strategy.model
        is_ddp = isinstance(ddp, torch.nn.parallel.DistributedDataParallel)
        if is_ddp and ddp.device_ids and _torch_compat.PRE_FORWARD not in vars(ddp):
            self._wrap(
                ddp,
                _torch_compat.PRE_FORWARD,
                lambda original, *a, **k: without_input_move(ddp, original, (a, k)),
            )

    def _fit(self, original: Callable[[], None]) -> None:
        combined = _internals.combined_loader(self.trainer)
        if combined is not None and self.trainer.ckpt_path is not None:
            # Reading `estimated_stepping_batches` started the loaders before the checkpoint was restored.
            ours = _resume.ours_among(combined.flattened)
            for loader in ours:
                self._take_charge(loader)
            if ours:
                _internals.start_train_loaders_again(self.trainer)
        original()

    def _take_charge(self, loader: Loader) -> None:
        _resume.prepare(self.trainer, loader, self._hands_over_iterator())
        self._undo.callback(_resume.release, weakref.ref(loader))

    def _release(self) -> None:
        self._host_batch.clear()
        for prefetcher in filter(None, [ref() for ref in self._prefetchers]):
            stop(prefetcher)
            prefetcher.handed.clear()

    def _hook_is_ours(self) -> bool:
        """Whether the batch goes to `move` with no code of the user's in between."""
        return all(getattr(obj, HOOK).__module__.startswith("batchmove.") for obj in self._overriding(HOOK))

    def _overriding(self, hook: str) -> list[Any]:
        return [obj for obj in (self._datamodule, self._module) if obj is not None and overrides(obj, hook)]

    def _report_shadowing(self) -> None:
        module, datamodule = self._module, self._datamodule
        if datamodule is None or not overrides(datamodule, HOOK) or not any(owner is module for owner in self._owners):
            return
        ignored = "batch_mover" if module.batch_mover else "BatchMoveMixin"
        lost = f"Lightning calls only the DataModule's {HOOK}, so the {ignored} of {type_name(module)} is ignored"
        if len(self._owners) == 1:
            warn(
                f"{type_name(datamodule)} has its own hook. {lost}. Add BatchMoveMixin to it and "
                "call super() in that hook, or remove the hook."
            )
        elif datamodule.batch_mover and module.batch_mover and repr(datamodule.batch_mover) != repr(module.batch_mover):
            warn(f"{type_name(datamodule)} has its own batch_mover. {lost}. Set batch_mover on only one of them.")

    def transfer(self, mover: Mover | None, batch: Any, device: torch.device) -> Any:
        chosen = self.mover(mover)
        if self._prefetchers:
            moved = _prefetch.transfer(self.trainer, chosen, batch, device)
        else:
            moved = chosen.move(batch, device)
        if moved is not batch and self.setting("failed_batch_dir") is not None:
            self._keep_for_this_step(batch, moved, chosen)
        return moved

    def _keep_for_this_step(self, batch: Any, moved: Any, mover: Mover) -> None:
        """Hold the host batch while its copy lives, in case the device fails so that the copy cannot be read."""
        self._host_batch.clear()
        place = next((place for place in tensors_in(moved, engine_of(mover).routes) if not place.obj.is_cpu), None)
        if place is not None:
            slot = self._host_batch
            slot += [batch, weakref.ref(place.obj, lambda _: slot.clear())]

    def _hands_over_iterator(self) -> bool:
        step = getattr(self._module, _STEP_METHODS.get(self.trainer.state.stage.value, "validation_step"))
        return "dataloader_iter" in inspect.signature(step).parameters

    def _process_dataloader(self, original: Callable[[Any], Any], loader: Any) -> Any:
        trainer, loader = self.trainer, original(loader.loader if isinstance(loader, _prefetch.Ahead) else loader)
        inner = innermost(loader)
        if trainer.world_size > 1:
            _check_sharding(trainer, loader, inner)
        if isinstance(inner, Loader) and trainer.training:
            self._take_charge(inner)
        depth = require_int("prefetch_depth", self.setting("prefetch_depth") or 0, 0)
        device = trainer.strategy.root_device
        if (
            not depth
            or isinstance(loader, Prefetcher)
            or not devices.target(device).streams
            or self._hands_over_iterator()
        ):
            return loader
        if self._overriding("on_before_batch_transfer"):
            warn(
                "prefetch_depth is ignored, because on_before_batch_transfer must see each batch before it is "
                "copied. Move that work to the collate_fn, or to on_after_batch_transfer."
            )
            return loader
        self._prefetchers.append(weakref.ref(ahead := _prefetch.wrap(loader, trainer, depth, self.mover())))
        return ahead

    def _on_train_start(self, original: Callable[[], None]) -> None:
        self._stop_second_move()
        _resume.align(self.trainer, _internals.combined_loader(self.trainer).flattened)
        original()


def _check_sharding(trainer: Any, loader: Any, inner: Any) -> None:
    ranks = trainer.world_size
    if stock_class(inner, "Iterator"):
        warn(
            f"a raw torchtext {type_name(inner)} gives each of the {ranks} ranks all the data. "
            "Wrap it: batchmove.TorchtextLoader(iterator)."
        )
    elif inner is not loader and gives_all_to_all(inner) and _internals.adds_distributed_samplers(trainer):
        raise BatchMoveError(
            f"a Prefetcher hides its DataLoader from Lightning, which adds no DistributedSampler, so each of the "
            f"{ranks} ranks would get all the data. Return the plain DataLoader and set prefetch_depth = 2."
        )
    elif isinstance(inner, IterableLoader) and inner._uneven == "allow" and trainer.training:
        warn('training with uneven="allow" hangs if the ranks take different numbers of steps. Use "drop" or "pad".')


class _Wrapped:
    """A replaced method. A copy of its owner, such as a deep copy of a module's Trainer, gets the real one."""

    def __init__(self, obj: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._obj, self._name, self._wrapper = obj, name, wrapper
        self._original = getattr(obj, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (getattr(type(self._obj), self._name), self._obj)
