"""The doctor's checks. Each runs as a script in a process of its own, since an import can crash the process.

This file imports nothing of the package, and prints one line of JSON.
"""

import importlib
import json
import sys
from typing import Any

MARK = "batchmove-probe:"


def _try_device(torch: Any, name: str) -> dict[str, Any]:
    found: dict[str, Any] = {"device": name}
    try:
        if name.startswith("cuda"):
            found["name"] = torch.cuda.get_device_name(name)
            found["capability"] = "{}.{}".format(*torch.cuda.get_device_capability(name))
        matrix = torch.arange(64.0).reshape(8, 8) % 5
        there = matrix.to(name, copy=True)
        if not torch.equal(there.cpu(), matrix):
            found["error"] = "a copy came back with other values"
        elif not torch.allclose((there @ there).cpu(), (matrix[:, :, None] * matrix).sum(1)):
            found["error"] = "a matrix product gave wrong values"
    except Exception as error:
        found["error"] = f"{type(error).__name__}: {error}"
    return found


def _torch(torch: Any) -> dict[str, Any]:
    names = ["cpu"]
    if hasattr(torch, "accelerator") and torch.accelerator.is_available():
        kind = torch.accelerator.current_accelerator().type
        names += [f"{kind}:{index}" for index in range(torch.accelerator.device_count())]
    return {
        "cuda": torch.version.cuda,
        "architectures": torch.cuda.get_arch_list(),
        "devices": [_try_device(torch, name) for name in names],
    }


def _torchtext() -> dict[str, Any]:
    for name in ("torchtext.data", "torchtext.legacy.data"):
        try:
            if hasattr(importlib.import_module(name), "Batch"):
                return {"batch": name}
        except ImportError:
            continue
    return {"batch": None}


def probe(name: str) -> dict[str, Any]:
    try:
        module = importlib.import_module(name)
    except BaseException as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == name.partition(".")[0]
        return {"installed": False} if absent else {"installed": True, "error": f"{type(error).__name__}: {error}"}
    found = {"installed": True, "version": str(getattr(module, "__version__", "unknown"))}
    return found | (_torch(module) if name == "torch" else _torchtext() if name == "torchtext" else {})


if __name__ == "__main__":
    sys.path[:] = json.loads(sys.argv[2])
    print(f"\n{MARK}{json.dumps(probe(sys.argv[1]))}")
