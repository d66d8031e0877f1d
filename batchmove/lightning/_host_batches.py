"""Have torchtext build its batches on the host, whatever its iterator's `device`, so that the rules can act on them."""

from typing import Any

from batchmove._loaders.base import Loader
from batchmove._loaders.prefetch import innermost
from batchmove._loaders.sources import on_host
from batchmove._loaders.torchtext.iterators import is_torchtext_iterator
from batchmove.lightning._run import Run


def attach(run: Run) -> None:
    def build_on_host(loader: Any) -> None:
        if run.hands_over_iterator() or run.has_own_transfer():  # then it may be that nothing moves the batch
            return
        inner = innermost(loader)
        if isinstance(inner, Loader) or (is_torchtext_iterator(inner) and inner.device is not None):
            run.stay_in(on_host(inner), inner)

    run.on_loader(build_on_host)
