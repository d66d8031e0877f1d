"""A simulated accelerator ("sim:0".."sim:3") with deferred copies. Call install() once per process."""

import ctypes
import hashlib
import os
import subprocess
import sys
import types
from pathlib import Path

import torch

_HERE = Path(__file__).parent
_STATS = ["h2d", "h2d_pageable", "d2h", "d2d", "host_syncs", "pinned_blocks", "live_bytes"]
_lib = None


def build() -> Path:
    """Compile with plain g++ (no ninja, pybind11 or Python headers); cached per source and torch version."""
    src, root = _HERE / "simdev.cpp", Path(torch.__file__).parent
    key = hashlib.sha256(src.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    out = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "simdev" / f"{key}.so"
    if not out.exists():
        out.parent.mkdir(parents=True, exist_ok=True)
        partial = out.with_suffix(f".{os.getpid()}")
        subprocess.run(
            [
                "g++",
                "-std=c++20",
                "-O0",
                "-w",
                "-shared",
                "-fPIC",
                src,
                "-o",
                partial,
                f"-I{root}/include",
                f"-I{root}/include/torch/csrc/api/include",
                f"-L{root}/lib",
                "-lc10",
                "-ltorch_cpu",
                f"-I{sys.prefix}/include",
                f"-L{sys.prefix}/lib",  # conda keeps them here
                f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            ],
            check=True,
        )
        partial.replace(out)
    return out


def install() -> None:
    """Make "sim" this process's accelerator. Irreversible; must precede the first backward()."""
    global _lib
    if _lib is not None:
        return
    _lib = ctypes.CDLL(str(build()))
    _lib.sim_stat.restype = ctypes.c_int64
    torch.utils.rename_privateuse1_backend("sim")
    mod = types.ModuleType("torch.sim")
    mod.is_available = mod.is_initialized = lambda: True
    mod.device_count = lambda: 4
    mod.current_device = torch.accelerator.current_device_index
    mod.set_device = torch.accelerator.set_device_index
    mod.current_stream = torch.accelerator.current_stream
    mod.synchronize = torch.accelerator.synchronize
    mod.device = lambda d: torch.accelerator.device_index(d if isinstance(d, int) else torch.device(d).index)
    mod._is_in_bad_fork = lambda: False
    mod._lazy_init = lambda: None  # without it, torch 2.10 silently skips accelerator.synchronize()
    mod.manual_seed_all = lambda seed: None
    mod.get_rng_state = lambda device=None: torch.get_rng_state()
    mod.set_rng_state = lambda state, device=None: None
    mod.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    torch._register_device_module("sim", mod)
    torch.utils.generate_methods_for_privateuse1_backend()


def stats() -> dict:
    return {name: _lib.sim_stat(i) for i, name in enumerate(_STATS)}


def reset(eager_side_streams: bool = False) -> None:
    """Finish queued work and zero the counters.

    Lazy side streams (default) expose missing waits; eager ones expose a missing record_stream.
    """
    _lib.sim_reset()
    _lib.sim_eager_side_streams(eager_side_streams)


def patch_data_parallel() -> None:
    """Supply the three torch._C functions nn.DataParallel needs, which exist only in CUDA builds."""

    def scatter(t, devices, sizes, dim, streams):
        chunks = t.split(list(sizes), dim) if sizes else t.chunk(len(devices), dim)
        out = []
        for i, (chunk, d) in enumerate(zip(chunks, devices, strict=False)):
            with streams[i] if streams else torch.accelerator.current_stream(d):
                out.append(chunk.to(f"sim:{d}", non_blocking=True))
        return out

    def gather(ts, dim, d):
        return torch.cat([t.to("cpu" if d == -1 else f"sim:{d}") for t in ts], dim)

    def broadcast(ts, devices, buffer_size):
        return [[t.to(f"sim:{d}") for t in ts] for d in devices]

    for name, fn in [("_scatter", scatter), ("_gather", gather), ("_broadcast_coalesced", broadcast)]:
        setattr(torch._C, name, fn)
