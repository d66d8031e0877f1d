import functools
import json
import os
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from batchmove._diagnostics import doctor, probes
from tests.helpers import ROOT, run

DRIVER = doctor.Driver("550.1", newest_cuda="12.4")
GONE = "raise ModuleNotFoundError('gone', name=__name__)"


def examine(tmp_path, code, *flags, **libraries):
    """Run the doctor with some libraries replaced, and the slow ones out of the way."""
    for name, source in (
        dict.fromkeys(["lightning", "pytorch_lightning", "torch_geometric"], GONE) | libraries
    ).items():
        (tmp_path / f"{name}.py").write_text(source)
    return run("-m", "batchmove", "doctor", *flags, code=code, PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}")


probe_once = functools.cache(doctor._probe)


@pytest.fixture
def examine_with_torchtext(tmp_path, monkeypatch, capsys):
    """Run the doctor in this process, with a torchtext of the given source. torch is probed once for all the tests."""

    def examine(source, code):
        (tmp_path / "torchtext.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(doctor, "_LIBRARIES", {"torch": "torch", "torchtext": "torchtext"})
        monkeypatch.setattr(
            doctor, "_probe", lambda name: (probe_once if name == "torch" else probe_once.__wrapped__)(name)
        )
        assert doctor.run(as_json=False) == code
        return capsys.readouterr().out

    return examine


def test_this_installation_is_sound():
    report = json.loads(run("-m", "batchmove", "doctor", "--json"))
    checks = {check["name"]: check for check in report["checks"]}
    assert report["ok"] and checks["torch"]["detail"] == torch.__version__
    assert all(checks[name]["status"] == "ok" for name in ("cpu", "lightning", "pytorch-lightning", "torchtext"))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("__version__ = '0.18.0'", "0.18.0 has no Batch"),
        ("raise OSError('undefined symbol')", "cannot load beside this torch: OSError: undefined symbol"),
        ("import os; os.abort()", "signal 6"),
    ],
)
def test_a_torchtext_that_does_not_fit_is_named_with_the_cure(examine_with_torchtext, source, cause):
    output = examine_with_torchtext(source, 1)
    assert cause in output and "pip install torchtext==0.6.0" in output and "1 problem found" in output


def test_a_missing_optional_library_is_no_problem(examine_with_torchtext):
    assert "absent   torchtext" in examine_with_torchtext(GONE, 0)


def test_it_runs_even_if_torch_crashes(tmp_path):
    assert "ends the process" in examine(tmp_path, 1, torch="import os; os._exit(3)")


@pytest.mark.parametrize(
    ("build", "driver", "device", "status", "words"),
    [
        ("13.0", DRIVER, "cpu", "problem", "update the driver"),
        (None, DRIVER, "cpu", "problem", "built without CUDA"),
        ("12.8", DRIVER, "cuda:0", "ok", "up to 12.4"),
        ("12.4", DRIVER, "cpu", "problem", "CUDA_VISIBLE_DEVICES"),
        ("12.8", None, "cpu", "absent", "no NVIDIA driver"),
    ],
)
def test_the_cuda_build_against_the_driver(build, driver, device, status, words):
    finding = doctor._cuda({"cuda": build, "devices": [{"device": device}]}, driver)
    assert finding.status == status and words in f"{finding.detail} {finding.cure}"


def test_a_device_on_which_only_torchs_own_kernels_fail_does_not_pass():
    class NoKernels(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.add.Tensor:
                raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
            return operator(*args, **kwargs or {})

    with NoKernels():
        assert "no kernel image" in probes._try_device(torch, "cpu")["error"]


def test_a_device_that_ends_the_process_is_named_and_torch_is_not_blamed(tmp_path):
    crashing = "import os, sys\nif 'torch' in sys.argv: __import__('torch').Tensor.__add__ = lambda *_: os.abort()"
    output = examine(tmp_path, 1, torchtext=GONE, sitecustomize=crashing)
    assert re.search(r"ok +torch ", output) and re.search(r"problem +cpu +trying it ends .* signal 6", output)


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        ("AcceleratorError: CUDA error: out of memory", "the card is full"),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "is full"),
        ("RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable", "another process"),
        ("AcceleratorError: CUDA error: no kernel image is available for execution on the device", "install a torch"),
        ("RuntimeError: HIP error: invalid device function", "install a torch"),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "reboot"),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_INVALID_VALUE when calling `cublasSgemm`", "LD_LIBRARY_PATH"),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ARCH_MISMATCH when calling `cublasSgemm`", "install a torch"),
        ("AcceleratorError: CUDA error: device kernel image is invalid", "install a torch"),
        ("RuntimeError: UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY", "is full"),
        ("AcceleratorError: CUDA error: an illegal memory access was encountered", "dmesg"),
        ("AcceleratorError: CUDA error: uncorrectable NVLink error detected during the execution", "dmesg"),
        ("RuntimeError: Error 802: system not yet initialized", "fabricmanager"),
        ("RuntimeError: Error 34: CUDA driver is a stub library", "LD_LIBRARY_PATH"),
        ("AcceleratorError: CUDA error: unknown error", "another program"),
    ],
)
def test_the_cure_for_a_card_follows_its_error(error, cure):
    finding = doctor._device({"device": "cuda:0", "name": "A100", "capability": "8.0", "error": error}, ["sm_90"])
    assert finding.status == "problem" and cure in finding.cure
    assert ("sm_90" in finding.detail) == ("install a torch" in finding.cure) == ("install a torch" in cure)


@pytest.mark.parametrize(
    ("says", "code", "words"),
    [
        ("Failed to initialize NVML: Driver/library version mismatch", 18, "reboot"),
        ("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.", 9, "not running"),
        ("Failed to initialize NVML: Insufficient Permissions", 4, "access"),
        ("| NVIDIA-SMI 535.1  Driver Version: 535.1  CUDA Version: N/A |", 0, "CUDA_VISIBLE_DEVICES"),
        ("| NVIDIA-SMI 470.1  Driver Version: 470.1  CUDA Version: 11.4 |", 0, "update the driver"),
    ],
)
def test_what_nvidia_smi_says_decides_the_cure(tmp_path, monkeypatch, says, code, words):
    (tool := tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\necho "{says}"\nexit {code}\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    finding = doctor._cuda({"cuda": "12.8", "devices": [{"device": "cpu"}]}, doctor._driver())
    assert finding.status == "problem" and words in finding.cure
    assert doctor._cuda({"cuda": "12.8", "devices": [{"device": "cuda:0"}]}, doctor._driver()).status == "ok"


def test_torchs_own_reason_for_seeing_no_card_is_passed_on():
    complaint = "CUDA initialization: Error 804: forward compatibility was attempted on non supported HW"
    for driver in (None, DRIVER):
        finding = doctor._cuda({"cuda": "12.4", "devices": [], "complaint": complaint}, driver)
        assert finding.status == "problem" and "Error 804" in finding.detail and "reboot" in finding.cure


@pytest.mark.parametrize(("device", "driver", "status"), [("cuda:0", None, "ok"), ("cpu", DRIVER, "problem")])
def test_a_rocm_build_is_named(monkeypatch, device, driver, status):
    monkeypatch.setattr(torch.version, "hip", "6.4.0")
    finding = doctor._cuda(probes._torch(torch) | {"devices": [{"device": device}]}, driver)
    assert finding.status == status and "ROCm 6.4.0" in finding.detail and "without CUDA" not in finding.detail
