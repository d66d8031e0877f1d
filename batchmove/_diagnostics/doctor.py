"""`python -m batchmove doctor`: check that the installed versions fit together. It imports none of them itself."""

import concurrent.futures
import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from typing import Any, Literal

import batchmove
from batchmove._core.paths import escape
from batchmove._diagnostics import probes
from batchmove._diagnostics.cures import FIND_THE_FAULT, INSTALL_TORCH, cure_for

_LIBRARIES = {  # what to import, and the distribution that has it
    "torch": "torch",
    "pytorch_lightning": "pytorch-lightning",
    "lightning.pytorch": "lightning",
    "torch_geometric": "torch-geometric",
    "torchtext": "torchtext",
}
_OLDEST = {"torch": (2, 8), "pytorch-lightning": (2, 5), "lightning": (2, 5)}
_TORCHTEXT_CURE = "pip install torchtext==0.6.0 six"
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
        done = subprocess.run(command, capture_output=True, timeout=_TIMEOUT, stdin=subprocess.DEVNULL)
        how = f"signal {-done.returncode}" if done.returncode < 0 else f"exit code {done.returncode}"
        output, ending = done.stdout, f"ends the process, with {how}"
    except subprocess.TimeoutExpired as error:
        output, ending = error.stdout or b"", f"did not finish in {_TIMEOUT} s"
    found: dict[str, Any] = {}
    for line in output.decode(errors="replace").splitlines():
        if line.startswith(probes.MARK):
            found |= json.loads(line.removeprefix(probes.MARK))
    if found.get("trying"):
        found["devices"].append({"device": found["trying"], "error": f"trying it {ending}"})
    return found or {"installed": True, "error": f"importing it {ending}"}


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _first_line(text: str) -> str:
    return escape(text.strip().partition("\n")[0][:300])


def _library(name: str, found: dict[str, Any]) -> Finding:
    if not found["installed"] and name == "torch":
        return Finding(name, "problem", "not installed", "pip install torch")
    if not found["installed"]:
        return Finding(name, "absent", "not installed")
    if "error" in found:
        return _unimportable(name, _first_line(found["error"]))
    version = escape(found["version"])
    if name == "torchtext" and found["batch"] is None:
        detail = f"{version} has no Batch, Field or BucketIterator: 0.12 removed them"
        return Finding(name, "problem", detail, _TORCHTEXT_CURE)
    if name in _OLDEST and _numbers(version) and _numbers(version) < _OLDEST[name]:
        oldest = ".".join(map(str, _OLDEST[name]))
        cure = f"pip install --upgrade '{name}>={oldest}'"
        return Finding(name, "problem", f"{version} is older than {oldest}", cure)
    return Finding(name, "ok", f"{version}, with Batch in {found['batch']}" if name == "torchtext" else version)


def _unimportable(name: str, error: str) -> Finding:
    try:
        version = f"{importlib.metadata.version(name)} "
    except importlib.metadata.PackageNotFoundError:
        version = ""
    if name == "torchtext":
        return Finding(name, "problem", f"{version}cannot load beside this torch: {error}", _TORCHTEXT_CURE)
    cure = f"pip install --force-reinstall --no-deps {name}"
    return Finding(name, "problem", f"{version}cannot be imported: {error}", cure)


def _driver() -> tuple[str, str] | str | None:
    """The NVIDIA driver's version and the newest CUDA that it runs; or why nvidia-smi fails; or `None` without it."""
    if shutil.which("nvidia-smi") is None:
        return None
    try:
        done = subprocess.run(["nvidia-smi"], capture_output=True, text=True, errors="replace", timeout=30)
    except subprocess.TimeoutExpired:
        return "it did not finish in 30 s"
    except OSError as error:
        return str(error)
    driver = re.search(r"(?:Driver|KMD) Version: *([\d.]+)", done.stdout)
    cuda = re.search(r"CUDA (?:UMD )?Version: *([\d.]+)", done.stdout)
    if done.returncode and not driver:
        return _first_line(done.stdout.strip() or done.stderr) or f"exit code {done.returncode}"
    return driver[1] if driver else "unknown", cuda[1] if cuda else "unknown"


def _cuda(torch: dict[str, Any], driver: tuple[str, str] | str | None) -> Finding:
    """Whether torch's build and the driver fit. Each card gets a finding of its own."""
    sees_a_card = any(device["device"].startswith("cuda") for device in torch["devices"])
    if torch.get("rocm"):
        return _rocm(torch["rocm"], sees_a_card, has_nvidia_driver=isinstance(driver, tuple))
    build = torch["cuda"]
    detail = f"torch is built for CUDA {build}" if build else "torch is built without CUDA"
    if isinstance(driver, str):
        detail += f"; nvidia-smi fails: {driver}"
    elif driver is not None:
        detail += f"; driver {driver[0]} runs CUDA up to {driver[1]}"
    if sees_a_card:
        return Finding("CUDA", "ok", detail)
    if isinstance(driver, str):
        return Finding("CUDA", "problem", detail, cure_for(driver, "reboot, or reinstall the NVIDIA driver"))
    if driver is not None and (not build or () < _numbers(driver[1])[:1] < _numbers(build)[:1]):
        cure = f"{INSTALL_TORCH}, or update the driver" if build else INSTALL_TORCH
        return Finding("CUDA", "problem", f"{detail}, so the GPU cannot be used", cure)
    complaint = torch.get("complaint") or ""
    if driver is None and not cure_for(complaint, ""):
        return Finding("CUDA", "absent", f"{detail}; no NVIDIA driver found")
    detail += f", but torch sees no GPU{': ' if complaint else ''}{_first_line(complaint)}"
    cure = cure_for(complaint, "check CUDA_VISIBLE_DEVICES, and that this process may use the GPU")
    return Finding("CUDA", "problem", detail, cure)


def _rocm(build: str, sees_a_card: bool, has_nvidia_driver: bool) -> Finding:
    detail = f"torch is built for ROCm {build}"
    if sees_a_card:
        return Finding("ROCm", "ok", detail)
    if has_nvidia_driver:
        return Finding("ROCm", "problem", f"{detail}, which is for AMD cards, but the card is NVIDIA's", INSTALL_TORCH)
    if not os.path.exists("/dev/kfd"):
        return Finding("ROCm", "absent", f"{detail}; no AMD driver found")
    cure = "check HIP_VISIBLE_DEVICES, and that this user is in the render and video groups"
    return Finding("ROCm", "problem", f"{detail}, but torch sees no GPU", cure)


def _device(found: dict[str, Any], architectures: list[str]) -> Finding:
    card = f"{escape(found['name'])}, compute capability {found['capability']}: " if "capability" in found else ""
    if "error" not in found:
        return Finding(found["device"], "ok", f"{card}a copy, an addition and a matrix product are right")
    cure = cure_for(found["error"], FIND_THE_FAULT) if found["device"] != "cpu" else "reinstall torch"
    kernels = f" (this torch has kernels for {', '.join(architectures)})" if card and INSTALL_TORCH in cure else ""
    return Finding(found["device"], "problem", f"{card}{_first_line(found['error'])}{kernels}", cure)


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
        if finding.status == "problem" and "error" in torch:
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
