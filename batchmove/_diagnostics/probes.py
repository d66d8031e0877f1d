"""The doctor's checks. Each runs as a script in a process of its own, since an import can crash the process.

This file imports nothing of the package. It prints lines of JSON, each of which adds to the ones before, so that
what it has found is not lost if a device then ends the process.
"""

import importlib
import json
import sys
import warnings
from typing import Any

MARK = "batchmove-probe:"


def _say(**found: Any) -> None:
    print(f"\n{MARK}{json.dumps(found)}", flush=True)


def _message(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _try_device(torch: Any, name: str) -> dict[str, Any]:
    found: dict[str, Any] = {"device": name}
    try:
        if name.startswith("cuda"):
            card = torch.cuda.get_device_properties(name)
            found["name"] = card.name
            found["capability"] = card.gcnArchName if torch.version.hip else f"{card.major}.{card.minor}"
        if fault := _miscalculation(torch, name):
            found["error"] = f"{fault} gave wrong values"
    except Exception as error:
        found["error"] = _message(error)
    return found


def _miscalculation(torch: Any, device: str) -> str | None:
    """A copy needs only the driver and a matrix product only cuBLAS. It is the addition that runs torch's own code."""
    matrix = torch.arange(64.0).reshape(8, 8) % 5
    there = matrix.to(device, copy=True)
    if not torch.equal(there.cpu(), matrix):
        return "a copy"
    if not torch.equal((there + there).cpu(), matrix * 2):
        return "an addition"
    if not torch.allclose((there @ there).cpu(), (matrix[:, :, None] * matrix).sum(1)):
        return "a matrix product"
    return None


def _torch(torch: Any) -> dict[str, Any]:
    found = {"cuda": torch.version.cuda, "rocm": torch.version.hip, "architectures": [], "devices": []}
    _say(**found, trying="the accelerator")
    names = ["cpu"]
    with warnings.catch_warnings(record=True) as caught:  # torch only warns of why it cannot use the driver
        warnings.simplefilter("always")
        if hasattr(torch, "accelerator") and torch.accelerator.is_available():
            kind = torch.accelerator.current_accelerator().type
            names += [f"{kind}:{index}" for index in range(torch.accelerator.device_count())]
        found["architectures"] = torch.cuda.get_arch_list()
    found["complaint"] = next((str(w.message) for w in caught if "initializ" in str(w.message)), None)
    for name in names:
        _say(**found, trying=name)
        found["devices"].append(_try_device(torch, name))
    return found | {"trying": None}


def _torchtext_batch() -> str | None:
    for name in ("torchtext.data", "torchtext.legacy.data"):
        try:
            if hasattr(importlib.import_module(name), "Batch"):
                return name
        except ImportError:
            continue
    return None


def probe(name: str) -> None:
    """Import the module `name` and report on it. For torch, try each device too."""
    try:
        module = importlib.import_module(name)
        batch = _torchtext_batch() if name == "torchtext" else None
    except BaseException as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == name.partition(".")[0]
        _say(installed=not is_absent, error=_message(error))
        return
    _say(installed=True, version=str(getattr(module, "__version__", "unknown")), batch=batch)
    if name == "torch":
        _say(**_torch(module))


if __name__ == "__main__":
    sys.path[:] = json.loads(sys.argv[2])
    probe(sys.argv[1])
