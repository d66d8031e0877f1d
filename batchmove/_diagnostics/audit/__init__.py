"""`audit`: find bad samples before training does."""

import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from batchmove._core import patterns
from batchmove._core.errors import UsageError
from batchmove._core.paths import type_name
from batchmove._diagnostics.audit.auditor import Auditor
from batchmove._diagnostics.audit.report import Report, Spread
from batchmove._pickles import public

__all__ = ["Report", "Spread", "audit"]  # the pickles of release 0.1 look for all three here


@public
def audit(
    dataset: Any, *, lengths: Mapping[Any, tuple[int | None, int | None]] | None = None, progress: bool = True
) -> Report:
    """Read every sample of a map-style or torchtext dataset, one at a time, and report the bad ones.

    Args:
        lengths: `{pattern: (least, most)}`, both inclusive and either `None`. A length is that of a text, a
            list, or the first axis of a tensor.
        progress: Show a progress bar on standard error.

    >>> report = audit([{"text": "fine"}, {"text": ""}, {"text": "good"}], progress=False)
    >>> report.bad, report.good
    ({1: ["'text' is empty"]}, [0, 2])
    """
    has_rows = hasattr(type(dataset), "__len__") and hasattr(type(dataset), "__getitem__")
    if not has_rows or isinstance(dataset, torch.utils.data.IterableDataset):
        raise UsageError(
            f"audit needs a dataset with __len__ and __getitem__, which a {type_name(dataset)} lacks. "
            "For a loader, pass its .dataset."
        )
    auditor = Auditor(_bounds(lengths))
    for index in _with_bar(len(dataset)) if progress else range(len(dataset)):
        auditor.read(dataset, index)
    return auditor.report()


def _bounds(lengths: Any) -> list[patterns.Pattern]:
    def is_pair(pair: Any) -> bool:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            return False
        return all(n is None or isinstance(n, int | float) for n in pair) and (None in pair or pair[0] <= pair[1])

    if lengths is not None and not (isinstance(lengths, Mapping) and all(map(is_pair, lengths.values()))):
        raise UsageError(f'lengths must map patterns to (least, most), such as {{"text": (1, 512)}}, not {lengths!r}.')
    return [patterns.parse("lengths", pattern, tuple(pair)) for pattern, pair in (lengths or {}).items()]


def _with_bar(total: int) -> Iterator[int]:
    shown, pause = 0.0, 0.1 if sys.stderr.isatty() else 10
    for done in range(total + 1):
        if done == total or time.monotonic() - shown > pause:
            shown, filled = time.monotonic(), 30 * done // max(1, total)
            bar = f"\raudit [{'#' * filled:<30}] {done:,}/{total:,}"
            print(bar, end="\n" if done == total else "", file=sys.stderr, flush=True)
        if done < total:
            yield done
