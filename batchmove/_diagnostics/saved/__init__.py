"""Save a failing batch, and load it again without running code from the file.

A batch that fails in the night is gone by morning, so the mixin saves it. Such files get attached to bug reports, and
a pickle from a stranger can run any code. So the file is `torch.save` of plain data, which `weights_only=True` accepts.
`nodes.py` turns a batch into that data and back. This file sees to it that the data is written whole or not at all, and
read only if its checksums hold.
"""

import errno
import io
import os
import pathlib
import shutil
import tempfile
import zipfile
from typing import IO, Any, BinaryIO

import torch

from batchmove._core.errors import BatchMoveError, UsageError, brief, warn
from batchmove._core.paths import type_name
from batchmove._diagnostics.saved.nodes import Decoder, encode
from batchmove._pickles import public

FORMAT = "batchmove.batch"
VERSION = 1

FilePath = str | os.PathLike[str]

_ZIP_MARK = b"PK\x03\x04"
_END_MARK, _END_LENGTH = b"PK\x05\x06", 22  # of the last record of a zip file

MOST_UNPACKED = 1 << 30
"""The bytes that a file may unpack to, unless it is larger itself. The mixin compresses nothing, but a user may."""
_MOST_IN_MEMORY = 16 << 20
"""A larger file's checked copy goes to the temporary directory, so that loading needs memory only for the batch."""


def save_batch(batch: Any, path: pathlib.Path, context: dict[str, Any]) -> None:
    """`context` is plain data on where the batch failed. The file gets its name only once it is complete."""
    contents = {"format": FORMAT, "version": VERSION, "context": context, "nodes": encode(batch)}
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".partial")
    wanted_checksums = torch.serialization.get_crc32_options()
    try:
        torch.serialization.set_crc32_options(True)  # a program may have turned them off, for faster checkpoints
        with os.fdopen(descriptor, "wb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        torch.serialization.set_crc32_options(wanted_checksums)
        pathlib.Path(partial).unlink(missing_ok=True)


@public
def load_batch(path: FilePath, *, trust: bool = False) -> Any:
    """Load a batch that the mixin saved in `failed_batch_dir`, on the CPU.

    An object gets its own class back if that class is already imported; otherwise it becomes a plain
    container or a `SimpleNamespace`, with a warning.

    Args:
        path: The file, as the note on the exception names it.
        trust: Allow importing the modules that the file names, and unpickling the parts that are not plain
            data. Both can run any code, so pass it only for a file of your own.

    Returns:
        The batch. Without `trust`, a part that is not plain data is `None`, with a warning.

    Raises:
        BatchMoveError: If the file cannot be read, is no saved batch, is damaged, is in a newer format, or does not fit
            in memory.
    """
    saved = _read(path)
    try:
        decoder = Decoder(saved["nodes"], trust)
        batch = decoder.build(0, ())
    except Exception as error:
        raise _short_of_room(path, error) or _damaged(path, f"{error!r:.200}") from error
    if decoder.losses:
        cures = " Import their classes first." if decoder.lacks_classes else ""
        cures += "" if trust else " If the file is your own, trust=True restores all that was saved."
        losses = "; ".join(list(decoder.losses.values())[:8])
        warn(f"parts of {os.fspath(path)!r} are not as they were: {losses}.{cures}")
    return batch


def _read(path: FilePath) -> dict[str, Any]:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"load_batch takes the path of a file, not a {type_name(path)}.")
    try:
        with open(path, "rb") as file, tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY) as checked:
            _copy_checked(file, checked, path)
            saved = _load(checked, path)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        unreadable = BatchMoveError(f"cannot read {os.fspath(path)!r:.500}: {cause}. Check the path.")
        raise _short_of_room(path, error) or unreadable from error
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise _not_a_batch(path)
    if type(saved.get("version")) is not int or saved["version"] != VERSION:
        raise BatchMoveError(
            f"{os.fspath(path)!r} has format version {brief(saved.get('version'))}, and this batchmove reads "
            f"{VERSION}. Upgrade batchmove."
        )
    return saved


def _load(checked: IO[bytes], path: FilePath) -> Any:
    try:
        checked.seek(0)
        return torch.load(checked, map_location="cpu", weights_only=True, mmap=False)
    except Exception as error:
        raise _short_of_room(path, error) or _not_a_batch(path, ", or is damaged") from error


def _copy_checked(file: BinaryIO, copy: IO[bytes], path: FilePath) -> None:
    """Write the archive again, from the records that `zipfile` has checked.

    torch's reader ignores the checksums. It also trusts flags that no checksum covers: with one bit flipped, it
    takes a record for a directory and leaves that tensor unfilled. So it never gets to see the file itself.
    """
    start = file.read(len(_ZIP_MARK))
    if not _ZIP_MARK.startswith(start):  # this way round, a file that is cut within the mark counts as damaged
        raise _not_a_batch(path, ", or is damaged")
    try:
        with zipfile.ZipFile(file) as source, zipfile.ZipFile(copy, "w") as target:
            _allow_for_no_checksums(source.infolist())
            _refuse_before_unpacking(source, path)
            for record in source.infolist():
                with source.open(record) as data, target.open(record.filename, "w", force_zip64=True) as written:
                    shutil.copyfileobj(data, written)
    except BatchMoveError:
        raise
    except Exception as error:
        raise _short_of_room(path, error) or _damaged(path, _what_is_wrong(file, error)) from error


def _refuse_before_unpacking(archive: zipfile.ZipFile, path: FilePath) -> None:
    """A dataset's archive or a checkpoint is known by its list of records, and by how its pickle begins."""
    pickle = next((record for record in archive.infolist() if record.filename.endswith("/data.pkl")), None)
    with io.BytesIO() if pickle is None else archive.open(pickle) as data:
        if FORMAT.encode() not in data.read(4096):
            raise _not_a_batch(path, ", or is damaged")
    unpacked = sum(record.file_size for record in archive.infolist())
    if unpacked > max(MOST_UNPACKED, os.path.getsize(path)):
        raise BatchMoveError(
            f"{os.fspath(path)!r} is damaged, or was compressed: it would unpack to {unpacked:,} bytes, and the limit "
            f"for a compressed file is {MOST_UNPACKED:,}. Copy it from failed_batch_dir as it is."
        )


def _what_is_wrong(file: BinaryIO, error: Exception) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _END_LENGTH))
    has_end = file.read().startswith(_END_MARK)
    return f"{error!r:.200}" if has_end else "its end is missing, as after an unfinished copy"


def _short_of_room(path: FilePath, error: Exception) -> BatchMoveError | None:
    """The error to raise, if it is the machine that is at fault, and not the file."""
    # Closing a file after one error may raise another, which hides the first.
    for cause in (error, error.__context__):
        if isinstance(cause, MemoryError) or "DefaultCPUAllocator" in str(cause):  # torch raises a RuntimeError
            return BatchMoveError(
                f"cannot load {os.fspath(path)!r}: there is not enough memory for it. Free some, or load it on "
                "another machine."
            )
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return BatchMoveError(
                f"cannot load {os.fspath(path)!r}: there is no room for a copy of it in {tempfile.gettempdir()!r}. "
                "Free some, or set TMPDIR to another directory."
            )
    return None


def _allow_for_no_checksums(records: list[zipfile.ZipInfo]) -> None:
    """Release 0.1 wrote zeros for all the checksums if the program had turned them off. Such files still load."""
    if len(records) > 1 and not any(record.CRC for record in records):
        for record in records:
            del record.CRC  # `zipfile` checks a record only if it has this attribute


def _damaged(path: FilePath, cause: str) -> BatchMoveError:
    return BatchMoveError(f"{os.fspath(path)!r} is damaged: {cause}. Copy it from failed_batch_dir again.")


def _not_a_batch(path: FilePath, doubt: str = "") -> BatchMoveError:
    return BatchMoveError(f"{os.fspath(path)!r} is not a saved batch{doubt}. Give a file from failed_batch_dir.")
