"""The package as users get it: built, installed elsewhere, and imported from there."""

import shutil
import subprocess
import zipfile

import pytest

from tests.helpers import ROOT, run

PIP = ["-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
OPTIONAL = ["lightning", "pytorch_lightning", "torchtext", "torch_geometric", "transformers", "tensordict"]
OPTIONAL += ["attrs", "pydantic", "msgspec", "accelerate", "pandas", "matplotlib"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since building writes into the source tree."""
    copy = tmp_path_factory.mktemp("source")
    for name in ("batchmove", "tests", "examples"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


def test_a_wheel_runs_the_example(source, tmp_path):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "batchmove/py.typed" in names and all(name.startswith("batchmove") for name in names)
    run(*PIP, "install", *OFFLINE, "--target", site := tmp_path / "site", wheel)
    (tmp_path / "data.csv").write_text("text;label\n" + "good;yes\nbad;no\n" * 100)
    shutil.copy(ROOT / "examples/text_classifier.py", tmp_path)
    elsewhere = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    assert str(site) in run("-c", "import batchmove; print(batchmove.__file__)", **elsewhere)
    assert "accuracy: 100.0%" in run("text_classifier.py", "--csv", "data.csv", **elsewhere)


def test_from_a_git_url_with_no_optional_library(source, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Test"]):
        subprocess.run(["git", *command], cwd=source, check=True)
    run(*PIP, "install", *OFFLINE, "--target", tmp_path, f"git+{source.as_uri()}")
    script = f"""
import sys
sys.modules.update(dict.fromkeys({[*OPTIONAL, "optree"]}))
import torch, batchmove as bm, batchmove.lightning, batchmove.testing
[getattr(bm, name) for name in bm.__all__]
print(bm.__file__, bm.move([torch.ones(1)], "meta"), bm.audit([1]))
"""
    output = run("-c", script, cwd=tmp_path, PYTHONPATH="")
    assert str(tmp_path) in output and "device='meta'" in output


def test_importing_loads_no_optional_library_and_patches_nothing():
    script = f"""
import copyreg, sys, torch, torch.utils.data._utils.collate as collate
from multiprocessing.reduction import ForkingPickler
def state():
    tables = copyreg.dispatch_table, ForkingPickler._extra_reducers, collate.default_collate_fn_map
    owners = torch.Tensor, torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel, torch.utils.data.DataLoader
    return [dict(table) for table in tables] + [dict(vars(owner)) for owner in owners]
before = state()
import batchmove as bm, batchmove.lightning, batchmove.testing
[getattr(bm, name) for name in bm.__all__]
print(state() == before, [name for name in {OPTIONAL} if name in sys.modules])
"""
    assert run("-c", script).strip().endswith("True []")
