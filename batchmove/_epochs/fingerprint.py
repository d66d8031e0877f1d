"""Digests of data that are the same in every process."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(digest([item]) for item in value)
    if isinstance(value, bytes):
        return value.hex()
    return type(value).__name__  # its repr may hold an address


def digest(values: Sequence[Any]) -> str:
    """Part of the stored state's format: changing it needs a new version."""
    hasher = hashlib.blake2b(digest_size=8)
    for start in range(0, len(values), 1024):
        hasher.update(json.dumps(values[start : start + 1024], default=_plain, skipkeys=True).encode())
    return hasher.hexdigest()


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """The names of the entries that both have, and that differ."""
    return [
        name if is_digest(value) else f"{name} ({theirs[name]!r:.300} there, {value!r:.300} here)"
        for name, value in ours.items()
        if name in theirs and theirs[name] != value
    ]


def is_digest(value: object) -> bool:
    """A digest says nothing to a reader, so a message gives only its name."""
    return isinstance(value, str) and re.fullmatch("[0-9a-f]{16}", value) is not None
