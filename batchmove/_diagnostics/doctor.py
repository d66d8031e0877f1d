"""`python -m batchmove doctor`: check that the installed versions fit together. It imports none of them itself."""

import concurrent.futures
import dataclasses
import importlib.metadata
import json
import platform
import re
import shutil
import subprocess
import sys
from typing import Any, Literal

import batchmove
from batchmove._core.paths import escape
from batchmove._diagnostics import probes

_LIBRARIES = {  # what to import, and the distribution that has it
    "torch": "torch",
    "pytorch_lightning": "pytorch-lightning",
    "lightning.pytorch": "lightning",
    "torch_geometric": "torch-geometric",
    "torchtext": "torchtext",
}
_OLDEST = {"torch": (2, 8), "pytorch-lightning": (2, 5), "lightning": (2, 5)}
_TORCHTEXT_CURE = "pip install torchtext==0.6.0 six"
_TORCH_CURE = "install a torch build that matches your driver and card, from https://pytorch.org/get-started"
_TIMEOUT = 180


@dataclasses.dataclass
class Finding:
    name: str
    status: Literal["ok", "absent", "problem"]
    detail: str
    cure: str | None = None


def _probe(module: str) -> dict[str, Any]:
    command = [sys.executable, "-P", probes.__file__, module, json.dumps(sys.path)]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT, stdin=subprocess.DEVNULL
        )
    except subprocess.TimeoutExpired:
        return {"installed": True, "error": f"it did not finish importing in {_TIMEOUT} s"}
    for line in done.stdout.splitlines():
        if line.startswith(probes.MARK):
            return json.loads(line.removeprefix(probes.MARK))  # type: ignore[no-any-return]
    how = f"signal {-done.returncode}" if done.returncode < 0 else f"exit code {done.returncode}"
    return {"installed": True, "error": f"importing it ends the process, with {how}"}


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _first_line(text: str) -> str:
    return escape(text.strip().partition("\n")[0][:300])


def _library(name: str, found: dict[str, Any]) -> Finding:
    if not found["installed"]:
        return (
            Finding(name, "problem", "not installed", "pip install torch")
            if name == "torch"
            else Finding(name, "absent", "not installed")
        )
    if "error" in found:
        try:
            version = f"{importlib.metadata.version(name)} "
        except importlib.metadata.PackageNotFoundError:
            version = ""
        if name == "torchtext":
            return Finding(
                name,
                "problem",
                f"{version}cannot load beside this torch: {_first_line(found['error'])}",
                _TORCHTEXT_CURE,
            )
        return Finding(
            name,
            "problem",
            f"{version}cannot be imported: {_first_line(found['error'])}",
            f"pip install --force-reinstall --no-deps {name}",
        )
    version = escape(found["version"])
    if name == "torchtext" and found["batch"] is None:
        return Finding(
            name, "problem", f"{version} has no Batch, Field or BucketIterator: 0.12 removed them", _TORCHTEXT_CURE
        )
    if name in _OLDEST and () < _numbers(version) < _OLDEST[name]:
        oldest = ".".join(map(str, _OLDEST[name]))
        return Finding(
            name, "problem", f"{version} is older than {oldest}", f"pip install --upgrade '{name}>={oldest}'"
        )
    return Finding(name, "ok", f"{version}, with Batch in {found['batch']}" if name == "torchtext" else version)


def _driver() -> tuple[str, str] | None:
    """The NVIDIA driver's version and the newest CUDA that it runs, if there is one."""
    if shutil.which("nvidia-smi") is None:
        return None
    try:
        text = subprocess.run(["nvidia-smi"], capture_output=True, text=True, errors="replace", timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(r"(?:Driver|KMD) Version: *([\d.]+).*?CUDA (?:UMD )?Version: *([\d.]+)", text)
    return (found[1], found[2]) if found else None


def _cuda(torch: dict[str, Any], driver: tuple[str, str] | None) -> Finding:
    build = torch["cuda"]
    works = any(device["device"].startswith("cuda") for device in torch["devices"])
    built = f"torch is built for CUDA {build}" if build else "torch is built without CUDA"
    if driver is None:
        return Finding("CUDA", "ok", built) if works else Finding("CUDA", "absent", f"{built}; no NVIDIA driver found")
    detail = f"{built}; driver {driver[0]} runs CUDA up to {driver[1]}"
    if works:
        return Finding("CUDA", "ok", detail)
    if not build or _numbers(build)[0] > _numbers(driver[1])[0]:
        return Finding(
            "CUDA",
            "problem",
            f"{detail}, so the GPU cannot be used",
            f"{_TORCH_CURE}{', or update the driver' * bool(build)}",
        )
    return Finding(
        "CUDA",
        "problem",
        f"{detail}, but torch sees no GPU",
        "check CUDA_VISIBLE_DEVICES, and that this process may use the GPU",
    )


def _device(found: dict[str, Any], architectures: list[str]) -> Finding:
    card = f"{found['name']}, compute capability {found['capability']}: " if "capability" in found else ""
    if "error" not in found:
        return Finding(found["device"], "ok", f"{card}copy and matrix product are right")
    kernels = f" (this torch has kernels for {', '.join(architectures)})" if card else ""
    return Finding(found["device"], "problem", f"{card}{_first_line(found['error'])}{kernels}", _TORCH_CURE)


def examine() -> list[Finding]:
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = dict(zip(_LIBRARIES.values(), pool.map(_probe, _LIBRARIES), strict=True))
    torch = results.pop("torch")
    findings = [Finding("python", "ok", platform.python_version()), Finding("batchmove", "ok", batchmove.__version__)]
    findings.append(_library("torch", torch))
    if "devices" in torch:
        findings.append(_cuda(torch, _driver()))
        findings += [_device(device, torch["architectures"]) for device in torch["devices"]]
    for name, found in results.items():
        finding = _library(name, found)
        if finding.status == "problem" and "devices" not in torch:
            finding.cure = "repair torch first"
        findings.append(finding)
    return findings


def run(as_json: bool) -> int:
    if sys.stderr.isatty():
        print("Importing each library in a process of its own...", file=sys.stderr)
    findings = examine()
    problems = sum(finding.status == "problem" for finding in findings)
    if as_json:
        print(json.dumps({"ok": not problems, "checks": [dataclasses.asdict(f) for f in findings]}, indent=2))
    else:
        for finding in findings:
            print(f"{finding.status:<8} {finding.name:<18} {finding.detail}")
            if finding.cure:
                print(f"{'':<27} cure: {finding.cure}")
        print(f"\n{problems} problem{'s' * (problems != 1)} found." if problems else "\nNo problems found.")
    return 1 if problems else 0
