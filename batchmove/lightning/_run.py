"""`Run`: one call of `fit`, `validate`, `test` or `predict`, and the tools with which a feature takes part in it.

Lightning has no hook for much of what the mixin does, and users often override the hooks that it has without calling
`super()`. So a feature wraps methods of the Trainer's own objects:

    run.wrap(trainer.strategy, "process_dataloader", process)  # now it calls `process(original, loader)`

Only instances are changed, never a class, and the run puts each method back when it ends.
"""

import contextlib
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError, Seen, warn
from batchmove._mover import PLAIN, Mover, options_of, with_options
from batchmove.lightning import _compat
from batchmove.lightning._settings import Rules, rules_of

HOOK = "transfer_batch_to_device"
_STEP_METHODS = {"train": "training_step", "test": "test_step", "predict": "predict_step"}


@dataclass(slots=True)
class Step:
    """The batch in hand. `_steps` keeps it up to date."""

    batch: Any
    batch_idx: int | None
    """`None` from the transfer until the step starts, when Lightning tells it."""
    dataloader_idx: int
    stage: str | None = None
    """One of "train", "validation", "test" and "predict", once it has started. Asking the Trainer takes longer."""
    size: int | None = None
    """The number of samples, once a logged value has needed it."""
    is_filler: bool | None = None
    """Whether the batch only repeats an earlier one, once that has been asked."""
    drawn: int | None = None
    """If the step takes `dataloader_iter`, how many batches the loop had drawn when the fields above were set."""
    batches: int = 1
    """How many it has in hand: `batch`, and those that it drew along with that one."""


class Replacement:
    """Until `undo`, `obj.name(...)` calls `wrapper(original, ...)`."""

    def __init__(self, obj: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._obj, self._name, self._wrapper = obj, name, wrapper
        self._original = getattr(obj, name)
        self.__wrapped__ = inspect.unwrap(self._original)  # Lightning reads the code and the signature from there
        # Not through `vars(obj)`, which would slow every attribute of the object.
        self._inherited = getattr(self._original, "__func__", self) is getattr(type(obj), name, None)
        setattr(obj, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._original, *args, **kwargs)

    def undo(self) -> None:
        if getattr(self._obj, self._name) is not self:  # someone has replaced it in turn, and may go on calling us
            self._wrapper = lambda original, *args, **kwargs: original(*args, **kwargs)
        elif self._inherited:
            delattr(self._obj, self._name)
        else:
            setattr(self._obj, self._name, self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the object, such as the Trainer in a deep copy of a DataModule, gets the real method."""
        if self._inherited:
            return functools.partial, (getattr(type(self._obj), self._name), self._obj)
        return functools.partial, (self._original,)


def overrides(obj: Any, hook: str) -> bool:
    """Whether `obj` has another `hook` than Lightning's own."""
    return hook in vars(obj) or not _compat.is_lightnings(object_state.definer(type(obj), hook))


class Run:
    """What the features share for the length of a run. `_mixin` begins one when the Trainer starts."""

    def __init__(self, trainer: Any, mixin: type) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self.step: Step | None = None
        """The step that is running."""
        self.at_step_start: list[Callable[[Step], None]] = []
        """What features do before any of the user's hooks sees a step."""
        self.at_step_end: list[Callable[[], None]] = []
        self.loader_watchers: list[Callable[[Any], object]] = []
        """They are shown each loader that Lightning sets up, once it has its ranks and before it is drawn from."""
        self.prefetchers: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those that `prefetch_depth` has put around the loaders."""
        self.has_fillers = False
        """Whether one of our loaders is shared by several ranks or skips samples, so that some step may be a filler."""
        self.dtype: torch.dtype | None = None
        """What floating tensors are cast to, where no rule says otherwise."""
        self._undo = contextlib.ExitStack()
        self._scopes = WeakIdKeyDictionary()
        self._casting_movers: dict[tuple[Mover, torch.dtype], Mover] = {}
        self._usable: dict[_compat.Needs, bool] = {}
        self._reported = Seen()
        has_datamodule = trainer.datamodule is not None and self.can(_compat.DATAMODULE)
        self.datamodule: Any = _compat.datamodule_in_use(trainer) if has_datamodule else None
        self.owners: list[Any] = [obj for obj in (self.datamodule, self.module) if isinstance(obj, mixin)]
        """The DataModule and the module, in that order, as far as they have the mixin."""

    def can(self, needs: _compat.Needs) -> bool:
        """Whether this Lightning has a feature's private names. If not, it raises, or warns once for each name."""
        if needs not in self._usable:
            if missing := _compat.missing_names(self.trainer, needs):
                self._report(needs, missing)
            self._usable[needs] = not missing
        return self._usable[needs]

    def require(self, needs: _compat.Needs) -> None:
        """Raise unless this Lightning has a feature's private names. It is for when a result depends on them."""
        self.can(needs._replace(essential=True))

    def _report(self, needs: _compat.Needs, missing: list[str]) -> None:
        if needs.essential:
            raise BatchMoveError(_compat.complaint(self.trainer, missing[0], needs.feature))
        if all(name in self._reported for name in missing):
            return
        lacking = {other.feature: _compat.missing_names(self.trainer, other) for other in _compat.all_needs()}
        lost = {feature: names for feature, names in lacking.items() if set(missing) & set(names)}
        warn(_compat.complaint(self.trainer, missing[0], ", or ".join(lost)))
        for name in itertools.chain(missing, *lost.values()):  # the warning has named all of these features
            self._reported.count(name)

    def wrap(self, obj: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Until the run ends, `obj.name(...)` calls `wrapper(original, ...)`. A later wrapper is the outer one."""
        _compat.method(self.trainer, obj, name)
        self.on_end(Replacement(obj, name, wrapper).undo)

    def before(self, obj: Any, name: str, action: Callable[[], object]) -> None:
        """Until the run ends, `obj.name(...)` calls `action` first."""

        def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            action()
            return original(*args, **kwargs)

        self.wrap(obj, name, wrapper)

    def after_setup(self, action: Callable[[], object]) -> None:
        """Call `action` once the users' `setup` hooks have run and the strategy has wrapped the module."""

        def setup(original: Callable[[Any], None], trainer: Any) -> None:
            original(trainer)
            action()

        self.wrap(self.trainer.strategy, "setup", setup)

    def add_callback(self, hooks: Mapping[str, Callable[..., None]]) -> None:
        """Add one with these hooks where `configure_callbacks` would: last, but before those that save checkpoints."""
        trainer, package = self.trainer, _compat.package_of(self.trainer)
        ours, others = _callback(package.Callback, hooks), trainer.callbacks
        checkpoints = (n for n, other in enumerate(others) if isinstance(other, package.callbacks.Checkpoint))
        place = next(checkpoints, len(others))
        trainer.callbacks = [*others[:place], ours, *others[place:]]

        def remove() -> None:
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not ours]

        self.on_end(remove)

    def on_end(self, action: Callable[[], object]) -> None:
        self._undo.callback(action)

    def stay_in(self, context: contextlib.AbstractContextManager[Any], owner: Any) -> None:
        """Enter `context` for the rest of the run, or of `owner`'s life: a loader may last only an epoch."""
        self._scopes.setdefault(owner, contextlib.ExitStack()).enter_context(context)

    def end(self) -> None:
        self.step = None
        self._undo.close()
        while self._scopes:
            self._scopes.popitem()[1].close()

    def in_step(self) -> bool:
        return self.step is not None and self.step.batch_idx is not None

    def setting(self, name: str) -> Any:
        """The DataModule's if it is set, or else the module's."""
        return getattr(self.owners[0], name) or getattr(self.owners[-1], name)

    def rules(self, owner: Any = None) -> Rules:
        """Those of `owner` if it has a `batch_mover`; or else the DataModule's; or else the module's."""
        if owner is None or owner.batch_mover is None:
            owner = self.owners[-1] if self.owners[0].batch_mover is None else self.owners[0]
        return rules_of(owner)

    def mover(self, owner: Any = None, dtype: torch.dtype | None = None) -> Mover:
        """The user's rules, followed by a cast to `dtype`, which by default is the run's."""
        has_no_rules = self.owners[0].batch_mover is None and self.owners[-1].batch_mover is None
        mover = PLAIN if has_no_rules else self.rules(owner).mover
        dtype = dtype or self.dtype
        if dtype is None:
            return mover
        if (mover, dtype) not in self._casting_movers:
            self._casting_movers[mover, dtype] = _with_last_cast(mover, dtype)
        return self._casting_movers[mover, dtype]

    def overriding(self, hook: str) -> list[Any]:
        """Which of the DataModule and the module have their own `hook`."""
        return [obj for obj in (self.datamodule, self.module) if obj is not None and overrides(obj, hook)]

    def has_own_transfer(self) -> bool:
        """Whether the batch goes to a user's `transfer_batch_to_device`, which may never call ours."""
        return not all(getattr(obj, HOOK).__module__.startswith("batchmove.") for obj in self.overriding(HOOK))

    def has_transfer_hooks(self) -> bool:
        """Whether a user's code may change the batch between our move and the step."""
        return self.has_own_transfer() or bool(self.overriding("on_after_batch_transfer"))

    def has_own_cast(self) -> bool:
        """Whether the precision plugin has a `convert_input` that the user wrote."""
        return not _compat.is_lightnings(object_state.definer(type(self.trainer.precision_plugin), "convert_input"))

    def hands_over_iterator(self, stage: str | None = None) -> bool:
        """Whether this or the given stage's step takes `dataloader_iter`, so that Lightning transfers nothing."""
        step = getattr(self.module, _STEP_METHODS.get(stage or self.trainer.state.stage.value, "validation_step"))
        return "dataloader_iter" in object_state.parameters_of(step)


def _with_last_cast(mover: Mover, dtype: torch.dtype) -> Mover:
    """A mover that casts to `dtype` whatever `mover` has no rule for."""
    own = options_of(mover)["dtype"] or {}
    rules = dict(own) if isinstance(own, Mapping) else {"**": own}
    rules.setdefault("**", dtype)
    return with_options(mover, dtype=rules)


def _callback(base: type, hooks: Mapping[str, Callable[..., None]]) -> Any:
    """An instance of `base`, which is one Lightning package's Callback. A copy of it is a plain one."""
    # Lightning skips a hook that is `None`, which is several times as quick as calling an empty one.
    each_step = [name for name in vars(base) if name.startswith(("on_before_", "on_after_")) or "_batch_" in name]
    members = dict.fromkeys(each_step) | {name: staticmethod(hook) for name, hook in hooks.items()}
    return type("BatchInHand", (base,), members | {"state_key": "BatchInHand", "__reduce__": lambda _: (base, ())})()
