"""Read a few samples for a purpose of our own, where the loader would read them: in a worker, if it has any.

Many datasets open their file at the first sample, so that each worker gets a handle of its own. One sample read in the
main process would open it there. Every later worker would inherit that handle, and they would move each other's place
in the file. Other datasets are opened by the `worker_init_fn`, and cannot be read in the main process at all.
"""

import functools
import multiprocessing
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, get_worker_info

from batchmove._core.errors import BatchMoveError
from batchmove._loaders.dataset.fetching import start_worker
from batchmove._workers.batch_memory import take_over_stacking
from batchmove._workers.collate import WorkerCollate

T = TypeVar("T")


def in_a_worker(loader: Any, job: Callable[[Any], T], start_method: str | None = None) -> T:
    """`job(loader.dataset)`. A DataLoader or a DatasetLoader that has workers starts one for it."""
    if not loader.num_workers or get_worker_info() is not None:
        return job(loader.dataset)
    runner: DataLoader[Any] = DataLoader(
        _OneEmptySample(loader.dataset),  # type: ignore[arg-type]
        num_workers=1,
        collate_fn=WorkerCollate(functools.partial(_run, job)),
        worker_init_fn=functools.partial(start_worker, loader.worker_init_fn),
        multiprocessing_context=start_method or loader.multiprocessing_context,
        generator=torch.Generator(),  # or it would draw from the program's
    )
    (result,) = runner
    if isinstance(result, BatchMoveError):
        try:
            raise result
        finally:
            del result  # its traceback holds this frame
    return result  # type: ignore[no-any-return]


def in_a_forked_worker(loader: Any, job: Callable[[Any], T]) -> T:
    """For what a script may do while it is imported, when no other kind can be started. Those inherit no handle."""
    context = loader.multiprocessing_context or multiprocessing
    method = context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    # By its name, since the default context would fix the program's start method.
    return in_a_worker(loader, job, "fork") if method == "fork" else job(loader.dataset)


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
