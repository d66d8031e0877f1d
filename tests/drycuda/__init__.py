"""A stand-in for the CUDA runtime, on which a CUDA build of torch runs with no card: "cuda:0".."cuda:3".

torch runs its own allocators, streams, events, pinning thread and copy code over host memory, and each call to the
runtime is counted. The library must be loaded before torch, so start Python with `python -m tests.drycuda ARGS...`,
or use `processes.run`.

Copies give right values. Other kernels are counted and skipped, unless the process imports `tests.drycuda.compute`.

It has these rules of the real runtime, which are written from documents and reports:
- A forked child of a process with a context may not call it.
- Allocating, querying or waiting spoils a graph's capture: in global mode, from any thread.
- On request, large copies end late, pinned memory runs out, or a device-side assert makes every call fail.

It cannot show:
- any time that a driver or a card takes;
- early reuse of a small host buffer, since that copy is done when it is queued (tests/simdev shows that);
- NCCL, cuBLAS, cuDNN, the fused LSTM cell, and the replay of a graph. A capture runs its work at once.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import sysconfig
from collections.abc import Iterator
from pathlib import Path

_SOURCE = Path(__file__).with_name("drycuda.cpp")


def build() -> Path:
    """Compile with plain g++, against the CUDA headers that pip installed; cached per source."""
    packages = Path(sysconfig.get_path("purelib"), "nvidia")
    found = [*packages.glob("*/include/cuda_runtime_api.h"), *packages.glob("*/include/crt")]
    headers = sorted({path.parent for path in found})
    if not any((folder / "crt").is_dir() for folder in headers):
        raise RuntimeError("drycuda needs the packages in requirements-cuda.txt. `make test-cuda` installs them.")
    names = " ".join(folder.parent.name for folder in headers)  # they differ between CUDA 12 and 13
    key = hashlib.sha256(_SOURCE.read_bytes() + names.encode()).hexdigest()[:12]
    library = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "drycuda", key, "libcuda.so.1")
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_name(f"partial-{os.getpid()}")
        flags = ["-O2", "-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
        subprocess.run(["g++", *flags, *(f"-I{folder}" for folder in headers), _SOURCE, "-o", partial], check=True)
        partial.replace(library)
    return library


def environment() -> dict[str, str]:
    """The variables that put a new process on drycuda. torch reads the second itself, so an inherited one must go."""
    return {"LD_PRELOAD": str(build()), "CUDA_VISIBLE_DEVICES": "0,1,2,3"}


def is_loaded() -> bool:
    """Whether this process runs on drycuda."""
    return os.name == "posix" and hasattr(ctypes.CDLL(None), "drycuda_stats")


def stats() -> dict[str, int]:
    """Calls so far: see COUNTERS in drycuda.cpp. `contexts` has a bit for each device that has a context."""
    pairs = (item.split("=") for item in _text_from("drycuda_stats").split())
    return {name: int(value) for name, value in pairs}


def last_skipped() -> str:
    """The name of the last kernel that was counted but not run, whose output is therefore garbage."""
    return _text_from("drycuda_last_skipped")


@contextlib.contextmanager
def counting() -> Iterator[dict[str, int]]:
    """After the block, the dict holds what the block added to each counter."""
    before, added = stats(), {}
    yield added
    added.update({name: value - before[name] for name, value in stats().items()})


@contextlib.contextmanager
def late_copies() -> Iterator[None]:
    """In the block, a copy of 256 KiB or more from pinned memory is done only when something waits for it."""
    ctypes.CDLL(None).drycuda_set_dma(2)
    try:
        yield
    finally:
        ctypes.CDLL(None).drycuda_set_dma(1)


def limit_pinned_memory(mib: int) -> None:
    """Refuse to pin more than this in all, as WSL2 does."""
    ctypes.CDLL(None).drycuda_limit_pinned_mib(mib)


def device_assert() -> None:
    """From now on every call fails, as after an index that was out of range in a kernel."""
    ctypes.CDLL(None).drycuda_device_assert()


def _text_from(function: str) -> str:
    call = getattr(ctypes.CDLL(None), function)
    call.restype = ctypes.c_char_p
    return call().decode()
