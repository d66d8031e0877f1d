"""Save a failing batch, and load it again without running code from the file.

The file is `torch.save` of plain data, which `weights_only=True` accepts: a table of nodes that refer to
each other by number, with the batch at 0. An object is stored as the name of its class and what Python stores
for it. Loading looks the class up among the modules that are already imported, and calls none of its methods.
"""

import os
import pathlib
from typing import Any

from batchmove._core.errors import warn
from batchmove._diagnostics.saved import archive
from batchmove._diagnostics.saved.decode import Decoder
from batchmove._diagnostics.saved.encode import encode
from batchmove._pickles import public


def save_batch(batch: Any, path: pathlib.Path, context: dict[str, Any]) -> None:
    archive.write(path, {"context": context, "nodes": encode(batch)})


@public
def load_batch(path: str | os.PathLike[str], *, trust: bool = False) -> Any:
    """Load a batch that the mixin saved in `failed_batch_dir`, on the CPU. A damaged file is an error.

    An object gets its own class back if that class is already imported; otherwise it becomes a plain
    container or a `SimpleNamespace`, with a warning.

    Args:
        trust: Allow importing the modules that the file names, and unpickling the parts that are not plain
            data. Both can run any code, so pass it only for a file of your own.
    """
    saved = archive.read(path)
    try:
        decoder = Decoder(saved["nodes"], trust)
        batch = decoder.build(0, ())
    except Exception as error:
        raise archive.damaged(path, f"{error!r:.200}") from error
    if decoder.losses:
        cures = " Import their classes first." if decoder.lacks_classes else ""
        cures += "" if trust else " If the file is your own, trust=True restores all that was saved."
        losses = "; ".join(list(decoder.losses.values())[:8])
        warn(f"parts of {os.fspath(path)!r} are not as they were: {losses}.{cures}")
    return batch
