"""Keep `run.step` up to date: the batch in hand, from the first hook of its step to the last."""

from collections.abc import Callable, Mapping
from typing import Any

from batchmove.lightning import _compat
from batchmove.lightning._run import Run, Step, overrides

_STAGES = ("train", "validation", "test", "predict")
_STARTS = [f"on_{stage}_batch_start" for stage in _STAGES]
_ENDS = [f"on_{stage}_batch_end" for stage in _STAGES]


def attach(run: Run) -> None:
    trainer = run.trainer

    def start(trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        run.step = Step(batch, batch_idx, dataloader_idx)

    def end(*arguments: Any) -> None:
        run.step = None

    def end_after(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        run.step = None

    # Lightning calls a module's hook after all the callbacks'. If the module has one, the step ends with that.
    modules_own = [hook for hook in _ENDS if overrides(run.module, hook)]
    for hook in modules_own:
        run.wrap(run.module, hook, end_after)
    # A step that `on_train_batch_start` cancels has no end of its own, and is the last of its epoch.
    first = _callback(trainer, dict.fromkeys(_STARTS, start) | {"on_train_epoch_end": end})
    last = _callback(trainer, {hook: end for hook in _ENDS if hook not in modules_own})
    trainer.callbacks = [first, *trainer.callbacks, last]

    def remove() -> None:
        trainer.callbacks = [
            callback for callback in trainer.callbacks if callback is not first and callback is not last
        ]

    run.on_end(remove)


def _callback(trainer: Any, hooks: Mapping[str, Callable[..., None]]) -> Any:
    """A Callback of the Trainer's own Lightning package. A copy of it is a plain Callback, which does nothing."""
    base = _compat.package_of(trainer).Callback
    # Lightning skips a hook that is `None`, which is several times as quick as calling an empty one.
    each_step = [name for name in vars(base) if name.startswith(("on_before_", "on_after_")) or "_batch_" in name]
    members = dict.fromkeys(each_step) | {name: staticmethod(hook) for name, hook in hooks.items()}
    return type("BatchInHand", (base,), members | {"state_key": "BatchInHand", "__reduce__": lambda _: (base, ())})()
