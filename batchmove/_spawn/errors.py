"""Find the member that makes an object unpicklable, and name it in the error.

pickle says only what type it failed on, which may lie deep inside a large module. Following the members that fail too
leads to the path that the user can act on.
"""

import io
from typing import Any

from batchmove._core.errors import BatchMoveError
from batchmove._core.paths import Path, dotted, type_name
from batchmove._spawn.members import members
from batchmove._spawn.pickler import Pickler


def unpicklable(value: Any, owner: str, error: Exception) -> BatchMoveError:
    """`owner` is what the message calls `value`, such as "the batch"."""
    path: Path = ()
    seen = {id(value)}
    while found := next(((k, v) for k, v in members(value) if id(v) not in seen and _fails(v)), None):
        path, value = (*path, found[0]), found[1]
        seen.add(id(value))
    where = f"its member '{dotted(path)}' is" if path else "it is"
    return BatchMoveError(
        f"cannot pickle {owner}: {where} a {type_name(value)} ({error}).\n"
        "Create it where it is used, or leave it out in __getstate__."
    )


def _fails(value: Any) -> bool:
    try:
        Pickler(io.BytesIO()).dump(value)
    except Exception:
        return True
    return False


def pickled(obj: Any, what: str) -> bytes:
    """For another rank. If it cannot be pickled, the error calls it `what` and names the member at fault."""
    try:
        Pickler(file := io.BytesIO()).dump(obj)
    except Exception as error:
        raise unpicklable(obj, what, error) from error
    return file.getvalue()
