"""Get a worker's error to the loop, whatever its class.

torch sends the class of an error and the text of its traceback. The queue pickles them in a thread of its own, which
only prints a failure and drops the message. So an error whose class has no importable name, as with some that Rust
extensions raise, leaves the loop waiting for ever.

The error may come from the dataset before our collate function has ever run. The one hook that is early enough is
multiprocessing's table of reducers, which a forked worker inherits.
"""

import contextlib
import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

from batchmove._torch_compat import WorkerFailure
from batchmove._workers.local_classes import LocalClassPickler


def make_errors_sendable() -> None:
    """An error that arrived before arrives just as it did."""
    ForkingPickler.register(WorkerFailure, _reduce_failure)


def _reduce_failure(failure: Any) -> tuple[Any, ...]:
    state = vars(failure).copy()
    pickled_classes = []
    for cls in state.pop("exc_type").__mro__:
        if issubclass(cls, BaseException):
            with contextlib.suppress(Exception):
                LocalClassPickler(file := io.BytesIO()).dump(cls)
                pickled_classes.append(file.getvalue())
    return _rebuild_failure, (state, pickled_classes)


def _rebuild_failure(state: dict[str, Any], pickled_classes: list[bytes]) -> Any:
    """With the error's own class if this process can get it, or else its nearest base. The text names the real one."""
    failure = WorkerFailure.__new__(WorkerFailure)
    vars(failure).update(state)
    for pickled in pickled_classes:
        with contextlib.suppress(Exception):
            failure.exc_type = pickle.loads(pickled)
            break
    return failure
