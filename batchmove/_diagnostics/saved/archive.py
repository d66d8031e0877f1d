"""The file of a saved batch: written whole or not at all, and read only if its checksums hold."""

import io
import os
import pathlib
import tempfile
import zipfile
from typing import Any, BinaryIO

import torch

from batchmove._core.errors import BatchMoveError, UsageError
from batchmove._core.paths import type_name

FORMAT = "batchmove.batch"
VERSION = 1

FilePath = str | os.PathLike[str]

_ZIP_MARK = b"PK\x03\x04"
_END_MARK, _END_LENGTH = b"PK\x05\x06", 22  # of the last record of a zip file


def write(path: pathlib.Path, contents: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".partial")
    wanted_checksums = torch.serialization.get_crc32_options()
    try:
        torch.serialization.set_crc32_options(True)  # a program may have turned them off, for faster checkpoints
        with os.fdopen(descriptor, "wb") as file:
            torch.save({"format": FORMAT, "version": VERSION, **contents}, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        torch.serialization.set_crc32_options(wanted_checksums)
        pathlib.Path(partial).unlink(missing_ok=True)


def read(path: FilePath) -> dict[str, Any]:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"load_batch takes the path of a file, not a {type_name(path)}.")
    try:
        with open(path, "rb") as file:
            checked = _checked_copy(file, path)
    except OSError as error:
        raise BatchMoveError(f"cannot read {os.fspath(path)!r}: {error.strerror or error}. Check the path.") from error
    try:
        saved = torch.load(checked, map_location="cpu", weights_only=True, mmap=False)
    except Exception as error:
        raise _not_a_batch(path, ", or is damaged") from error
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise _not_a_batch(path)
    if saved.get("version") != VERSION:
        raise BatchMoveError(
            f"{os.fspath(path)!r} has format version {saved.get('version')!r:.40}, and this batchmove reads "
            f"{VERSION}. Upgrade batchmove."
        )
    return saved


def _checked_copy(file: BinaryIO, path: FilePath) -> io.BytesIO:
    """The archive again, made of the records that `zipfile` has checked.

    torch's reader ignores the checksums. It also trusts flags that no checksum covers: with one bit flipped, it
    takes a record for a directory and leaves that tensor unfilled. So it never gets to see the file itself.
    """
    start = file.read(len(_ZIP_MARK))
    if not _ZIP_MARK.startswith(start):
        raise _not_a_batch(path, ", or is damaged")
    try:
        with zipfile.ZipFile(file) as source, zipfile.ZipFile(checked := io.BytesIO(), "w") as target:
            records = source.infolist()
            _allow_for_no_checksums(records)
            for record in records:
                data = source.read(record)
                if record.filename.endswith("/data.pkl") and data and FORMAT.encode() not in data:
                    raise _not_a_batch(path)  # it comes first, so a large checkpoint is not read to its end
                target.writestr(record.filename, data)
    except BatchMoveError:
        raise
    except Exception as error:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _END_LENGTH))
        has_end = file.read().startswith(_END_MARK)
        cause = f"{error!r:.200}" if has_end else "its end is missing, as after an unfinished copy"
        raise damaged(path, cause) from error
    checked.seek(0)
    return checked


def _allow_for_no_checksums(records: list[zipfile.ZipInfo]) -> None:
    """Release 0.1 wrote zeros for all of them if the program had turned them off."""
    if len(records) > 1 and not any(record.CRC for record in records):
        for record in records:
            del record.CRC


def damaged(path: FilePath, cause: str) -> BatchMoveError:
    return BatchMoveError(f"{os.fspath(path)!r} is damaged: {cause}. Copy it from failed_batch_dir again.")


def _not_a_batch(path: FilePath, doubt: str = "") -> BatchMoveError:
    return BatchMoveError(f"{os.fspath(path)!r} is not a saved batch{doubt}. Give a file from failed_batch_dir.")
