"""Get any PyTorch training batch onto the right device: whole, unchanged and fast."""

import importlib
from typing import TYPE_CHECKING

from batchmove._pickles import old_paths as _old_paths

__version__ = "0.2.0"
_old_paths.install()

if TYPE_CHECKING:
    from batchmove._core.errors import BatchMoveError as BatchMoveError
    from batchmove._core.errors import BatchMoveWarning as BatchMoveWarning
    from batchmove._core.handler import Handler as Handler
    from batchmove._core.ragged import Ragged as Ragged
    from batchmove._diagnostics.audit import audit as audit
    from batchmove._diagnostics.describe import describe as describe
    from batchmove._diagnostics.explain import explain as explain
    from batchmove._diagnostics.profile import profile as profile
    from batchmove._diagnostics.saved import load_batch as load_batch
    from batchmove._functions import batch_size as batch_size
    from batchmove._functions import concat as concat
    from batchmove._functions import gather as gather
    from batchmove._functions import move as move
    from batchmove._functions import pin as pin
    from batchmove._functions import scatter as scatter
    from batchmove._functions import split as split
    from batchmove._handlers.user import Fields as Fields
    from batchmove._loaders.collect import collect as collect
    from batchmove._loaders.dataset import DatasetLoader as DatasetLoader
    from batchmove._loaders.infer import infer_dims as infer_dims
    from batchmove._loaders.prefetch import Prefetcher as Prefetcher
    from batchmove._loaders.stream.loader import IterableLoader as IterableLoader
    from batchmove._mover import Mover as Mover
    from batchmove._parallel import DataParallel as DataParallel
    from batchmove._parallel import DistributedDataParallel as DistributedDataParallel
    from batchmove._registry import Registry as Registry
    from batchmove._registry import register as register
    from batchmove._static_batch import StaticBatch as StaticBatch
    from batchmove._torchtext.loader import TorchtextLoader as TorchtextLoader
    from batchmove._workers.collate import PackedCollate as PackedCollate
else:
    # Names load on first use, so that `python -m batchmove doctor` runs even where torch cannot be imported.
    _HOMES = {
        "BatchMoveError": "_core.errors",
        "BatchMoveWarning": "_core.errors",
        "DataParallel": "_parallel",
        "DatasetLoader": "_loaders.dataset",
        "DistributedDataParallel": "_parallel",
        "Fields": "_handlers.user",
        "Handler": "_core.handler",
        "IterableLoader": "_loaders.stream.loader",
        "Mover": "_mover",
        "PackedCollate": "_workers.collate",
        "Prefetcher": "_loaders.prefetch",
        "Ragged": "_core.ragged",
        "Registry": "_registry",
        "StaticBatch": "_static_batch",
        "TorchtextLoader": "_torchtext.loader",
        "audit": "_diagnostics.audit",
        "batch_size": "_functions",
        "collect": "_loaders.collect",
        "concat": "_functions",
        "describe": "_diagnostics.describe",
        "explain": "_diagnostics.explain",
        "gather": "_functions",
        "infer_dims": "_loaders.infer",
        "load_batch": "_diagnostics.saved",
        "move": "_functions",
        "pin": "_functions",
        "profile": "_diagnostics.profile",
        "register": "_registry",
        "scatter": "_functions",
        "split": "_functions",
    }
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name in ("lightning", "testing", "transformers"):
            return importlib.import_module(f"batchmove.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'batchmove' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"batchmove.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
