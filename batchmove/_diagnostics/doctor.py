"""`python -m batchmove doctor`: check that torch, the driver, the cards and the optional libraries fit together.

When they do not, the sign is obscure: an undefined symbol, a crash on import, or a card that torch does not see. A
crash must not end the doctor too, so it imports none of them. It runs `probes.py` in a process for each library, and
turns what they report into findings, each problem with its cure.
"""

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
from typing import Any, Literal, NamedTuple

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
_TIMEOUT = 180

_INSTALL_TORCH = "install a torch build that matches your driver and card, from https://pytorch.org/get-started"
_FIND_THE_FAULT = (
    "try another program on the card. If that fails too, reboot and look at dmesg; if not, try another build of torch"
)

_CURES = {  # for what a device or its driver says: the first pattern that matches
    "out.?of.?(device.)?memory|ALLOC_FAILED|CUBLAS_STATUS_NOT_INITIALIZED": (
        "the card is full: end the programs that use it (nvidia-smi or rocm-smi lists them), or choose another card "
        "with CUDA_VISIBLE_DEVICES"
    ),
    "busy or unavailable|exclusive": "another process has the card to itself: wait for it, or choose another card",
    "kernel image|invalid device function|NoBinaryForGpu|ARCH_MISMATCH": (
        f"torch has no kernels for the card: {_INSTALL_TORCH}"
    ),
    "system not yet initialized": "start the nvidia-fabricmanager service, in the same version as the driver",
    "version mismatch|forward compatibility|unsupported display driver": (
        "the driver's libraries are not those of the running kernel module, as after an update: reboot. "
        "In a container, remove the driver libraries that the image brings"
    ),
    "driver version is insufficient|driver on your system is too old|unsupported toolchain": (
        f"update the driver, or {_INSTALL_TORCH}"
    ),
    "couldn't communicate|Driver Not Loaded": (
        "the NVIDIA driver is not running: reboot, and reinstall the driver if that does not help. "
        "On a machine with no card, ignore this"
    ),
    "Insufficient Permissions|blocked by the operating system|Permission denied|No devices were found": (
        "give this user or container access to the card, as with docker's --gpus all"
    ),
    r"\bECC\b|uncorrectable|illegal memory access|fallen off the bus|GPU is lost|device handle|launch failure|"
    "wrong values|did not finish": "the card or its driver has failed: reboot, and look for Xid errors in dmesg",
    "CUBLAS|cuDNN|undefined symbol|shared object|stub library": (
        "torch may be loading another CUDA's libraries: unset LD_LIBRARY_PATH, or reinstall torch"
    ),
}


def _cure_for(error: str, otherwise: str) -> str:
    return next((cure for words, cure in _CURES.items() if re.search(words, error, re.IGNORECASE)), otherwise)


@dataclasses.dataclass
class Finding:
    """One line of the report, and one entry of its JSON."""

    name: str
    status: Literal["ok", "absent", "problem"]
    detail: str
    cure: str | None = None


class Driver(NamedTuple):
    """What nvidia-smi says. Either may be "unknown"."""

    version: str
    newest_cuda: str


def _probe(module: str) -> dict[str, Any]:
    """All that the probe of one library reported, and how its process ended if that was early."""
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
    """The major and minor version. It is empty for "unknown"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _is_older(found: tuple[int, ...], needed: tuple[int, ...]) -> bool:
    """An unknown version gets the benefit of the doubt."""
    return bool(found) and found < needed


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
    if name in _OLDEST and _is_older(_numbers(version), _OLDEST[name]):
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


def _driver() -> Driver | str | None:
    """The NVIDIA driver; or a text that says why nvidia-smi fails; or `None` if there is no nvidia-smi."""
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
    return Driver(driver[1] if driver else "unknown", cuda[1] if cuda else "unknown")


def _cuda(torch: dict[str, Any], driver: Driver | str | None) -> Finding:
    """Whether torch's build and the driver fit. Each card gets a finding of its own."""
    sees_a_card = any(device["device"].startswith("cuda") for device in torch["devices"])
    if torch.get("rocm"):
        return _rocm(torch["rocm"], sees_a_card, has_nvidia_driver=isinstance(driver, Driver))
    build = torch["cuda"]
    detail = f"torch is built for CUDA {build}" if build else "torch is built without CUDA"
    if isinstance(driver, str):
        detail += f"; nvidia-smi fails: {driver}"
    elif driver is not None:
        detail += f"; driver {driver.version} runs CUDA up to {driver.newest_cuda}"
    if sees_a_card:
        return Finding("CUDA", "ok", detail)
    if isinstance(driver, str):
        return Finding("CUDA", "problem", detail, _cure_for(driver, "reboot, or reinstall the NVIDIA driver"))
    unusable = f"{detail}, so the GPU cannot be used"
    if driver and not build:
        return Finding("CUDA", "problem", unusable, _INSTALL_TORCH)
    # Only the major version counts: a driver runs any build within its own.
    if driver and _is_older(_numbers(driver.newest_cuda)[:1], _numbers(build)[:1]):
        return Finding("CUDA", "problem", unusable, f"{_INSTALL_TORCH}, or update the driver")
    complaint = torch.get("complaint") or ""
    if driver is None and not _cure_for(complaint, ""):
        return Finding("CUDA", "absent", f"{detail}; no NVIDIA driver found")
    detail += f", but torch sees no GPU{': ' if complaint else ''}{_first_line(complaint)}"
    cure = _cure_for(complaint, "check CUDA_VISIBLE_DEVICES, and that this process may use the GPU")
    return Finding("CUDA", "problem", detail, cure)


def _rocm(build: str, sees_a_card: bool, has_nvidia_driver: bool) -> Finding:
    detail = f"torch is built for ROCm {build}"
    if sees_a_card:
        return Finding("ROCm", "ok", detail)
    if has_nvidia_driver:
        return Finding("ROCm", "problem", f"{detail}, which is for AMD cards, but the card is NVIDIA's", _INSTALL_TORCH)
    if not os.path.exists("/dev/kfd"):
        return Finding("ROCm", "absent", f"{detail}; no AMD driver found")
    cure = "check HIP_VISIBLE_DEVICES, and that this user is in the render and video groups"
    return Finding("ROCm", "problem", f"{detail}, but torch sees no GPU", cure)


def _device(found: dict[str, Any], architectures: list[str]) -> Finding:
    card = f"{escape(found['name'])}, compute capability {found['capability']}: " if "capability" in found else ""
    if "error" not in found:
        return Finding(found["device"], "ok", f"{card}a copy, an addition and a matrix product are right")
    cure = _cure_for(found["error"], _FIND_THE_FAULT) if found["device"] != "cpu" else "reinstall torch"
    needs_another_build = card and _INSTALL_TORCH in cure
    kernels = f" (this torch has kernels for {', '.join(architectures)})" if needs_another_build else ""
    return Finding(found["device"], "problem", f"{card}{_first_line(found['error'])}{kernels}", cure)


def examine() -> list[Finding]:
    """The findings, in the order in which they are printed."""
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
    """Print the findings, and return the exit code: 1 if there is a problem."""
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
        print(f"\n{problems or 'No'} {'problem' if problems == 1 else 'problems'} found.")
    return 1 if problems else 0
