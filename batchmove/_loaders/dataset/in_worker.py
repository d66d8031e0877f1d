"""Read a few samples for a purpose of our own, where the loader would read them: in a worker, if it has any.

Many datasets open their file at the first sample, so that each worker gets a handle of its own. One sample read in the
main process would open it there. Forked workers would inherit that handle, and move each other's place in the file.
For spawned ones it could not be pickled. Other datasets are opened by the `worker_init_fn`, and cannot be read in the
main process at all.
"""

import functools
import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, get_worker_info

from batchmove._core.errors import BatchMoveError
from batchmove._loaders.dataset.fetching import start_worker
from batchmove._workers.batch_memory import take_over_stacking
from batchmove._workers.collate import WorkerCollate

T = TypeVar("T")


def in_a_worker(loader: Any, job: Callable[[Any], T]) -> T:
    """`job(loader.dataset)`. A DataLoader or a DatasetLoader that has workers starts one for it.

    The job may be pickled, so it must not hold the loader, whose dataset would then be another than the worker's.
    """
    if not loader.num_workers or get_worker_info() is not None or _is_a_child_importing_the_script():
        return job(loader.dataset)
    runner: DataLoader[Any] = DataLoader(
        _OneEmptySample(loader.dataset),  # type: ignore[arg-type]
        num_workers=1,
        collate_fn=WorkerCollate(functools.partial(_run, job)),
        worker_init_fn=functools.partial(start_worker, loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),  # or it would draw from the program's
    )
    if (results := _started(runner)) is None:
        return job(loader.dataset)
    (result,) = results
    if isinstance(result, BatchMoveError):
        try:
            raise result
        finally:
            del result  # its traceback holds this frame
    return result  # type: ignore[no-any-return]


def _started(runner: DataLoader[Any]) -> Iterator[Any] | None:
    """`None` if the job cannot be pickled. A function for `lengths` need not be, since the loader's workers lack it."""
    chosen_method = multiprocessing.get_start_method(allow_none=True)
    try:
        return iter(runner)
    except BatchMoveError:
        return None
    finally:  # starting a process fixes the method, which the script may be about to choose
        multiprocessing.set_start_method(chosen_method, force=True)


def _is_a_child_importing_the_script() -> bool:
    """A spawned process runs the script's top level again, and may start no process meanwhile."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


class _OneEmptySample:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return 1

    def __getitem__(self, row: int) -> None:
        return None


def _run(job: Callable[[Any], Any], _: object) -> Any:
    worker: Any = get_worker_info()
    take_over_stacking()  # or every small batch that the job collates would take a segment of shared memory
    try:
        return job(worker.dataset)
    except BatchMoveError as error:
        return error  # torch would put the worker's traceback before its message
