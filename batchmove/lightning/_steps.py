"""Keep `run.step` up to date: the batch in hand, until the last hook of its step."""

from collections.abc import Callable, Mapping
from typing import Any

from batchmove.lightning import _compat
from batchmove.lightning._run import Run, Step, overrides

_STAGES = ("train", "validation", "test", "predict")
_STARTS = [f"on_{stage}_batch_start" for stage in _STAGES]
_ENDS = [f"on_{stage}_batch_end" for stage in _STAGES]


def attach(run: Run) -> None:
    def transfer(original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        if run.in_step() or batch is None:  # a step may transfer something of its own
            return original(batch, *args, **kwargs)
        run.step = step = Step(batch, None, kwargs.get("dataloader_idx", 0))
        step.batch = original(batch, *args, **kwargs)
        return step.batch

    def start(trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        run.step = Step(batch, batch_idx, dataloader_idx)

    def end(*arguments: Any) -> None:
        run.step = None

    def end_after(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        run.step = None

    # Otherwise no code of the user's runs between the transfer and our callback, and each step is spared the cost.
    if run.has_transfer_hooks() or any(_starts_steps(callback) for callback in run.trainer.callbacks):
        run.wrap(run.trainer.strategy, "batch_to_device", transfer)
    # Lightning calls a module's hook after all the callbacks'. If the module has one, the step ends with that.
    modules_own = [hook for hook in _ENDS if overrides(run.module, hook)]
    for hook in modules_own:
        run.wrap(run.module, hook, end_after)
    # A step that `on_train_batch_start` cancels has no end of its own, and is the last of its epoch.
    ends = [hook for hook in _ENDS if hook not in modules_own] + ["on_train_epoch_end"]
    _add_callback(run, dict.fromkeys(_STARTS, start) | dict.fromkeys(ends, end))


def _starts_steps(callback: Any) -> bool:
    return any(overrides(callback, hook) for hook in _STARTS)


def _add_callback(run: Run, hooks: Mapping[str, Callable[..., None]]) -> None:
    """It goes where `configure_callbacks` would put it: after the others, but before those that save checkpoints."""
    trainer, package = run.trainer, _compat.package_of(run.trainer)
    ours, others = _callback(package.Callback, hooks), trainer.callbacks
    place = next((n for n, other in enumerate(others) if isinstance(other, package.callbacks.Checkpoint)), len(others))
    trainer.callbacks = [*others[:place], ours, *others[place:]]

    def remove() -> None:
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not ours]

    run.on_end(remove)


def _callback(base: type, hooks: Mapping[str, Callable[..., None]]) -> Any:
    """An instance of `base`, which is one Lightning package's Callback. A copy of it is a plain one."""
    # Lightning skips a hook that is `None`, which is several times as quick as calling an empty one.
    each_step = [name for name in vars(base) if name.startswith(("on_before_", "on_after_")) or "_batch_" in name]
    members = dict.fromkeys(each_step) | {name: staticmethod(hook) for name, hook in hooks.items()}
    return type("BatchInHand", (base,), members | {"state_key": "BatchInHand", "__reduce__": lambda _: (base, ())})()
