import json
import os

import pytest
import torch

from batchmove._diagnostics import doctor
from tests.helpers import ROOT, run

GONE = "raise ModuleNotFoundError('gone', name=__name__)"


def examine(tmp_path, code, *flags, **libraries):
    """Run the doctor with some libraries replaced, and the slow ones out of the way."""
    for name, source in (
        dict.fromkeys(["lightning", "pytorch_lightning", "torch_geometric"], GONE) | libraries
    ).items():
        (tmp_path / f"{name}.py").write_text(source)
    return run("-m", "batchmove", "doctor", *flags, code=code, PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}")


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
def test_a_torchtext_that_does_not_fit_is_named_with_the_cure(tmp_path, source, cause):
    output = examine(tmp_path, 1, torchtext=source)
    assert cause in output and "pip install torchtext==0.6.0" in output and "1 problem found" in output


def test_a_missing_optional_library_is_no_problem(tmp_path):
    assert "absent   torchtext" in examine(tmp_path, 0, torchtext=GONE)


def test_it_runs_even_if_torch_crashes(tmp_path):
    assert "ends the process" in examine(tmp_path, 1, torch="import os; os._exit(3)")


@pytest.mark.parametrize(
    ("build", "driver", "device", "status", "words"),
    [
        ("13.0", ("550.1", "12.4"), "cpu", "problem", "update the driver"),
        (None, ("550.1", "12.4"), "cpu", "problem", "built without CUDA"),
        ("12.8", ("550.1", "12.4"), "cuda:0", "ok", "up to 12.4"),
        ("12.4", ("550.1", "12.4"), "cpu", "problem", "CUDA_VISIBLE_DEVICES"),
        ("12.8", None, "cpu", "absent", "no NVIDIA driver"),
    ],
)
def test_the_cuda_build_against_the_driver(build, driver, device, status, words):
    finding = doctor._cuda({"cuda": build, "devices": [{"device": device}]}, driver)
    assert finding.status == status and words in f"{finding.detail} {finding.cure}"
