"""The package as users get it: built, installed elsewhere, and imported from there."""

import re
import shutil
import subprocess
import zipfile

import pytest

from tests.helpers import ROOT, run
from tests.test_language_recipe import save_tiny_model_and_text, tiny_tokenizer

PIP = ["-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
OPTIONAL = ["lightning", "pytorch_lightning", "torchtext", "torch_geometric", "transformers", "tensordict"]
OPTIONAL += ["attrs", "pydantic", "msgspec", "accelerate", "pandas", "matplotlib"]
RUN_AND_LIST_MODULES = """
import runpy, sys
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] == "batchmove" and hasattr(module, "__file__"):
        print("\\nimported", module.__file__)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since building writes into the source tree."""
    copy = tmp_path_factory.mktemp("source")
    for name in ("batchmove", "tests", "examples"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def site(source, tmp_path_factory):
    """A folder that the wheel is installed in."""
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, source)
    (wheel,) = folder.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "batchmove/py.typed" in names and all(name.startswith("batchmove") for name in names)
    run(*PIP, "install", *OFFLINE, "--target", folder / "site", wheel)
    return folder / "site"


def run_a_copy(example, *arguments, site, folder):
    """An editable install would supply what the wheel lacks, so each module's origin is checked."""
    shutil.copy(ROOT / "examples" / example, folder)
    output = run("-c", RUN_AND_LIST_MODULES, example, *arguments, cwd=folder, PYTHONPATH=str(site))
    files = re.findall(r"^imported (.+)$", output, re.MULTILINE)
    assert files and [file for file in files if not file.startswith(str(site))] == []
    return output


def test_a_wheel_runs_the_example(site, tmp_path):
    (tmp_path / "data.csv").write_text("text;label\n" + "good;yes\nbad;no\n" * 100)
    assert "accuracy: 100.0%" in run_a_copy("text_classifier.py", "--csv", "data.csv", site=site, folder=tmp_path)


def test_a_wheel_runs_the_translation_recipe(site, tmp_path):
    run_a_copy("translation.py", "--stop-at", 1, "--processes", 1, site=site, folder=tmp_path)
    assert (tmp_path / "translator/last.ckpt").exists()


def test_a_wheel_runs_the_language_recipe(site, tmp_path):
    arguments = save_tiny_model_and_text(tiny_tokenizer(), tmp_path)
    assert "2 steps took" in run_a_copy(
        "language.py", *arguments, "--max_steps=2", "--longest=32", "--max-tokens=64", site=site, folder=tmp_path
    )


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
