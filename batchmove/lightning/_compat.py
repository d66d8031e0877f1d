"""Every private name of Lightning's that we rely on, by feature, and the check that they are still there.

A new release of Lightning may rename any of them, and the mixin must then say so, and not give a wrong value.
Lightning's loops, fetchers and progress counters are private throughout. Their names with an underscore are used only
here. A feature may use the others directly, as `_resume` does, once it has checked the `Needs` that lists them. The
fields of a logged value are in `_logs_compat`.

All else is the Trainer's public properties, a Callback, and the methods that a custom strategy, precision plugin or
module may override. tests/lightning/test_compat.py renames the names below, and looks for unlisted ones.
"""

import collections
import contextlib
import itertools
import math
import operator
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from batchmove._core.errors import BatchMoveError
from batchmove._core.object_state import with_attribute
from batchmove._core.paths import Path
from batchmove._loaders.prefetch import innermost

_TRAINER_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_PACKAGES = tuple(f"{name}." for name in (*_TRAINER_PACKAGES, "lightning.fabric", "lightning_fabric"))


class Needs(NamedTuple):
    """The private names of one feature."""

    feature: str
    """As messages call it: "cannot {feature}"."""
    names: tuple[str, ...]
    """Attribute paths that start at `trainer`, at `combined`, which is a CombinedLoader, or at a kind of `fetcher`."""
    essential: bool = False
    """Whether values would be wrong without the feature. Then a missing name is an error, and otherwise a warning."""


def _paths(*choices: tuple[str, ...]) -> tuple[str, ...]:
    """Every path from the Trainer that takes one step from each of the choices."""
    return tuple(".".join(("trainer", *steps)) for steps in itertools.product(*choices))


COUNTS = ("ready", "started", "processed", "completed")
"""Lightning counts each epoch and each batch four times."""
EVALUATION_LOOPS = ("fit_loop.epoch_loop.val_loop", "validate_loop", "test_loop")
_LOOPS = ("fit_loop", *EVALUATION_LOOPS, "predict_loop")
LOGGING_LOOPS = ("fit_loop.epoch_loop", *EVALUATION_LOOPS)
"""Those that have results of their own."""
_LOADERS = (*_paths(_LOOPS, ("_combined_loader",)), "combined._mode")

DATAMODULE = Needs(
    "tell which DataModule is in use", ("trainer._data_connector._datahook_selector.datamodule",), essential=True
)
FAILURE_NOTES = Needs("explain and save a batch whose step raises", (*_LOADERS, *_paths(_LOOPS, ("run",))))
PREFETCHING = Needs(
    "prefetch",
    (
        *_LOADERS,
        "combined._flattened",
        "trainer.fit_loop._load_combined_loader_states",
        *_paths(_LOOPS[1:], ("reset",)),
    ),
)
HIDDEN_SAMPLER = Needs(
    "check that a Prefetcher hides no DataLoader from the DistributedSampler",
    ("trainer._accelerator_connector.use_distributed_sampler",),
)
RESUMING = Needs(
    "save and resume the exact place of batchmove's loaders",
    (
        "combined._mode",
        "combined._iterator._consumed",
        "fetcher.fetched",
        "fetcher.done",
        "fetcher.batches",
        "trainer.fit_loop._combined_loader",
        "trainer.fit_loop._combined_loader_states_to_load",
        "trainer.fit_loop._data_fetcher",
        "trainer.fit_loop._load_combined_loader_states",
        "trainer.fit_loop.run",
        "trainer.fit_loop.setup_data",
        "trainer.fit_loop.on_save_checkpoint",
        "trainer.fit_loop.restarting",
        "trainer.fit_loop._restarting",
        "trainer.fit_loop.on_iteration_done",
        "trainer.fit_loop.epoch_loop.restarting",
        "trainer.fit_loop.epoch_loop._batches_that_stepped",
        "trainer.fit_loop.epoch_loop.on_run_start",
        "trainer.fit_loop.epoch_loop.advance",
        "trainer.fit_loop.epoch_loop.batch_progress.is_last_batch",
        "trainer.fit_loop.epoch_loop.batch_progress.reset_on_run",
        "trainer.fit_loop.epoch_loop.val_loop.batch_progress.reset_on_run",
        *_paths(("fit_loop.epoch_progress", "fit_loop.epoch_loop.batch_progress"), ("current", "total"), COUNTS),
    ),
)
EPOCH_LENGTHS = Needs(
    "count the steps of each epoch",
    (
        *_paths(_LOOPS, ("_combined_loader", "_data_fetcher")),
        *_paths(_LOOPS[1:], ("on_run_start",)),
        *_paths(EVALUATION_LOOPS, ("_max_batches",)),
        *_paths(("fit_loop", "predict_loop"), ("max_batches",)),
        *(f"fetcher.{name}" for name in ("length", "fetched", "done")),
    ),
)
STEP_SEEDS = Needs(
    "seed the steps",
    (
        "trainer.fit_loop._combined_loader",
        "trainer.fit_loop.epoch_progress.current.processed",
        "trainer.fit_loop.epoch_loop.advance",
        "trainer.fit_loop.epoch_loop.batch_progress.current.ready",
    ),
)
PREDICTION_INDICES = Needs(
    "give a prediction writer the rows of batchmove's loaders", ("trainer.predict_loop._get_batch_indices",)
)
PREDICTIONS = Needs(
    "move predictions to the host, and leave out those of fillers",
    (
        *_LOADERS,
        *_paths(("predict_loop",), ("_predict_step", "_store_data_for_prediction_writer")),
        *_paths(("predict_loop",), ("_predictions", "_return_predictions")),
    ),
)
STEP_ORIGINS = Needs(
    "tell which of a loader's batches a step has",
    (
        *_LOADERS,
        *_paths(_LOOPS, ("_data_fetcher",)),
        "combined._iterator._idx",
        "combined._iterator._consumed",
        "fetcher.fetched",
        "fetcher.batches",
        *(f"drawing_fetcher.{name}" for name in ("_batch", "_batch_idx", "_dataloader_idx")),
    ),
    essential=True,  # a batch alone does not show its count if it is time-major
)
LOGGED_VALUES = Needs(
    "get logged values right on several ranks",
    (
        *_paths(LOGGING_LOOPS, ("_results",), ("valid_items", "dataloader_idx", "log", "update_metrics")),
        *_paths(LOGGING_LOOPS, ("_results",), ("metrics", "reset")),
        *_paths(LOGGING_LOOPS, ("batch_progress.increment_processed",)),
        *_paths((*EVALUATION_LOOPS, "predict_loop"), ("run", "on_run_start", "on_run_end")),
        *_paths(EVALUATION_LOOPS, ("_store_dataloader_outputs",)),
        *_paths(("_logger_connector",), ("on_batch_end", "on_epoch_end", "_first_loop_iter")),
        "trainer.fit_loop.on_advance_end",
    ),
)


def all_needs() -> list[Needs]:
    return [value for value in globals().values() if isinstance(value, Needs)]


def missing_names(trainer: Any, needs: Needs) -> list[str]:
    package = package_of(trainer)
    roots = SimpleNamespace(
        trainer=trainer,
        combined=iter(package.utilities.CombinedLoader([], "max_size_cycle")),
        fetcher=getattr(package.loops.fetchers, "_PrefetchDataFetcher", object)(),
        drawing_fetcher=getattr(package.loops.fetchers, "_DataLoaderIterDataFetcher", object)(),
    )

    def first_missing(name: str) -> str | None:
        for start in itertools.accumulate(name.split("."), "{}.{}".format):
            try:
                operator.attrgetter(start)(roots)
            except AttributeError:
                return start
        return None

    return list(filter(None, map(first_missing, needs.names)))


def package_of(trainer: Any) -> Any:
    """`lightning.pytorch` or `pytorch_lightning`, whichever the Trainer is from. `None` for anything else."""
    for cls, name in itertools.product(type(trainer).__mro__, _TRAINER_PACKAGES):
        if cls.__module__.startswith(f"{name}."):
            return sys.modules[name]
    return None


def is_trainer(obj: object) -> bool:
    return (package := package_of(obj)) is not None and isinstance(obj, package.Trainer)


def complaint(trainer: Any, name: str, loss: str) -> str:
    version = sys.modules[package_of(trainer).__name__.partition(".")[0]].__version__
    return (
        f"Lightning {version} has no {name}, so BatchMoveMixin cannot {loss}. "
        "Upgrade batchmove, or install an earlier Lightning."
    )


def method(trainer: Any, obj: Any, name: str) -> Any:
    """A public method that a feature wraps or calls. Without it the rules would not hold, so its loss is an error."""
    if not hasattr(obj, name):
        raise BatchMoveError(complaint(trainer, f"{type(obj).__name__}.{name}", "work"))
    return getattr(obj, name)


def is_lightnings(thing: Any) -> bool:
    """Whether a class or function is Lightning's own."""
    return str(getattr(thing, "__module__", "")).startswith(_PACKAGES)


def datamodule_in_use(trainer: Any) -> Any:
    """`trainer.datamodule` may be left over from an earlier call."""
    return trainer._data_connector._datahook_selector.datamodule


def adds_distributed_samplers(trainer: Any) -> bool:
    return bool(trainer._accelerator_connector.use_distributed_sampler)


def run_unwrapped(trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands for the wrapper that release 0.1 put on a Trainer's `_run`, and takes it off."""
    del trainer._run
    return trainer._run(*args, **kwargs)


def loops(trainer: Any, which: tuple[str, ...] = _LOOPS) -> list[Any]:
    return [operator.attrgetter(loop)(trainer) for loop in which]


def _loop_of(trainer: Any, stage: str | None = None) -> Any:
    """That of the running stage. A caller that knows the stage gives it, since asking the Trainer takes longer."""
    stage = stage or trainer.state.stage
    if stage == "train":
        return trainer.fit_loop
    if stage in ("test", "predict"):
        return trainer.test_loop if stage == "test" else trainer.predict_loop
    return trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn.name == "FITTING" else trainer.validate_loop


def loaders_of(trainer: Any, stage: str | None = None) -> Any:
    """The CombinedLoader of this or the given stage, or `None` before it is set up."""
    return _loop_of(trainer, stage)._combined_loader


LOAD_LOADER_STATES = "_load_combined_loader_states"
"""The fit loop's method that gives new training loaders the checkpoint's states."""
SAVED_LOADER_STATES = "combined_loader"
"""Where the fit loop keeps them in its part of a checkpoint."""


def train_fetcher(trainer: Any) -> Any:
    return trainer.fit_loop._data_fetcher


def loader_states_to_load(trainer: Any) -> list[Any]:
    return trainer.fit_loop._combined_loader_states_to_load  # type: ignore[no-any-return]


def start_train_loaders_again(trainer: Any) -> None:
    """Load the checkpoint's loader states, and begin a new iteration."""
    trainer.fit_loop._load_combined_loader_states()
    iter(trainer.fit_loop._data_fetcher)


def insist_on_restart(trainer: Any) -> None:
    trainer.fit_loop._restarting = True


def forget_restart(trainer: Any) -> None:
    """Begin the next epoch as if the fit had never stopped."""
    trainer.fit_loop.on_iteration_done()
    trainer.fit_loop.epoch_loop.restarting = False


def count_step_for_loggers(trainer: Any) -> None:
    trainer.fit_loop.epoch_loop._batches_that_stepped += 1


def empty_fetcher(fetcher: Any) -> None:
    fetcher.done, fetcher.batches = True, []


def set_fetchers_length(loop: Any, length: int) -> None:
    fetcher = loop._data_fetcher
    fetcher.length, fetcher.done = length, fetcher.fetched >= length


def batch_counts(trainer: Any, loop: Any) -> list[float]:
    """The list in which a loop that evaluates or predicts keeps how many batches it takes from each loader."""
    return loop.max_batches if loop is trainer.predict_loop else loop._max_batches  # type: ignore[no-any-return]


def mark_as_cycled(combined: Any, index: int) -> None:
    """`max_size_cycle` ends an epoch when every loader has run out once, but does not save which ones have."""
    if combined._mode == "max_size_cycle":
        combined._iterator._consumed[index] = True


BATCH_INDICES = "_get_batch_indices"
"""The prediction loop's method that gives a loader's indices for all steps."""
PREDICT_BATCH = "_predict_step"
"""The prediction loop's method that runs one step with its hooks, and keeps the predictions."""
NOTE_INDICES = "_store_data_for_prediction_writer"
"""Its method that notes a step's indices for the writers, and says whether one wants the epoch's predictions."""
STORE_LOADER_OUTPUTS = "_store_dataloader_outputs"
"""An evaluation loop's method that computes what was logged for the loader that has just ended."""


def not_returning_predictions(loop: Any) -> contextlib.AbstractContextManager[None]:
    return with_attribute(loop, "_return_predictions", False)


def kept_predictions(loop: Any) -> list[list[Any]]:
    """A list for each loader."""
    return loop._predictions  # type: ignore[no-any-return]


def results_of(loop: Any) -> Any:
    return loop._results


def running_results(trainer: Any) -> Any:
    return results_of(trainer.fit_loop.epoch_loop if trainer.training else _loop_of(trainer))


def logger_connector(trainer: Any) -> Any:
    return trainer._logger_connector


@contextlib.contextmanager
def looking_at_loader(trainer: Any, dataloader_idx: int | None) -> Iterator[None]:
    """Have the running results report one loader's values, and then go on with whatever step was running."""
    results, connector = running_results(trainer), trainer._logger_connector
    before = results.dataloader_idx, connector._first_loop_iter
    results.dataloader_idx = dataloader_idx
    try:
        yield
    finally:
        results.dataloader_idx, connector._first_loop_iter = before


def end_steps(trainer: Any) -> None:
    """From now on, Lightning reports the epoch's values and not the step's."""
    trainer._logger_connector._first_loop_iter = None


class Drawn(NamedTuple):
    """The last batch that a step has drawn from its `dataloader_iter`."""

    batch: Any
    batch_idx: int
    dataloader_idx: int
    total: int
    """How many batches the loop has drawn so far."""


def last_drawn(trainer: Any) -> Drawn:
    fetcher = _loop_of(trainer)._data_fetcher
    # After a resume, only the total includes the training batches from before it.
    batch_idx = fetcher.fetched - 1 if trainer.training else fetcher._batch_idx
    return Drawn(fetcher._batch, batch_idx, fetcher._dataloader_idx, fetcher.fetched)


def training_batches_handed_over(trainer: Any) -> int:
    """Since the training loaders were last started. After a resume, that is fewer than Lightning's count of steps."""
    loop = trainer.fit_loop
    return int(loop._combined_loader._iterator._idx) - len(loop._data_fetcher.batches)


def mode_of(combined: Any) -> str:
    """How a CombinedLoader joins its loaders.

    With "sequential", a batch comes from one of them. With the others it has a part from each, until the shortest runs
    out ("min_size") or the longest does. Meanwhile the shorter ones give `None` ("max_size"), or start again
    ("max_size_cycle").
    """
    return combined._mode  # type: ignore[no-any-return]


def has_run_out(combined: Any, loader: Any) -> bool:
    """Whether a cycled loader has been started again."""
    if mode_of(combined) != "max_size_cycle":
        return False
    ran_out = zip(combined.flattened, combined._iterator._consumed, strict=True)
    return any(has for other, has in ran_out if innermost(other) is innermost(loader))


def limit_of(trainer: Any, loader: Any) -> float:
    """How many batches the running loop will take from one pass over `loader`, at most."""
    combined = loaders_of(trainer)
    if combined is None or combined.limits is None:
        return math.inf
    limits, ends_with_shortest = zip(combined.flattened, combined.limits, strict=True), mode_of(combined) == "min_size"
    return float(min((n for other, n in limits if other is loader or ends_with_shortest), default=math.inf))


def last_calls_before_drawing(trainer: Any) -> list[tuple[Any, str]]:
    """Each loop, with the method that it calls when its loaders are set up, and before it makes their iterators."""
    return [(loop, LOAD_LOADER_STATES if loop is trainer.fit_loop else "reset") for loop in loops(trainer)]


def loaders_of_loop(loop: Any) -> Any:
    return loop._combined_loader


def draw_from(combined: Any, loaders: list[Any]) -> None:
    """Replace what the loop draws from. Unlike setting `flattened`, it leaves what `trainer.train_dataloader` gives."""
    combined._flattened = loaders


def parts_of(combined: Any) -> list[tuple[Path, Any]]:
    """If each batch is put together from all the loaders, where each one's part lies in it."""

    def find(iterables: Any, path: Path) -> list[tuple[Path, Any]]:
        if type(iterables) not in (dict, list, tuple, collections.OrderedDict):
            return [(path, iterables)]
        members = iterables.items() if isinstance(iterables, dict) else enumerate(iterables)
        return [found for key, member in members for found in find(member, (*path, key))]

    return [] if combined is None or mode_of(combined) == "sequential" else find(combined.iterables, ())
