"""That the benchmarks run. What they measure is never tested."""

import json
import runpy
from xml.etree import ElementTree

import pytest

from tests.helpers import ROOT, run


@pytest.mark.parametrize("name", ["correctness", "move", "own_to", "split", "loader", "dataset_loader", "step"])
def test_it_prints_a_table(name):
    assert "| --- |" in run(f"benchmarks/{name}.py", "--quick")


def test_the_route_is_timed_beside_its_peers_and_drawn(tmp_path):
    output = run("benchmarks/route.py", "--quick", "--only", "detection", "new_workers", "--out", tmp_path)
    assert "| Detection, 16 images |" in output and "SPDL" in output
    run("benchmarks/plot.py", tmp_path / "route.json")
    assert "torchdata" in "".join(ElementTree.parse(tmp_path / "route.svg").getroot().itertext())


def test_the_gpu_benchmark_runs_on_the_simulator_and_is_drawn_afterwards(tmp_path):
    output = run("benchmarks/gpu.py", "--simulate", "--quick", "--out", tmp_path, PYTHONPATH="")
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["tests"] == "passed" and (tmp_path / "results.md").read_text() in output
    assert {"batchmove", "Lightning", "accelerate", "raw pinned copy"} <= set(results["batches"][0]["microseconds"])
    run("benchmarks/plot.py", tmp_path / "results.json")
    assert results["hardware"] in "".join(ElementTree.parse(tmp_path / "results.svg").getroot().itertext())


def test_the_gpu_benchmark_needs_neither_tqdm_nor_matplotlib(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules.update(tqdm=None, matplotlib=None)")
    run("benchmarks/gpu.py", "--simulate", "--quick", "--out", tmp_path, PYTHONPATH=str(tmp_path))
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["tests"] == "passed" and results["failed"] == {} and results["batches"]
    assert "test_profile.py: tqdm not installed" in results["left_out"]


def test_the_gpu_benchmark_knows_every_accelerator_test(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    known = runpy.run_path(str(ROOT / "benchmarks/gpu.py"))["TESTS"]
    assert set(known) == {path.stem.removeprefix("test_") for path in (ROOT / "tests/accelerator").glob("test_*.py")}


def test_a_part_of_the_gpu_benchmark_that_fails_loses_no_other(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    run_parts = runpy.run_path(str(ROOT / "benchmarks/gpu.py"))["run_parts"]
    results = {"hardware": "", "simulated": True, "torch": "", "thresholds": {}, "left_out": [], "failed": {}}
    run_parts({"batches": lambda: 1 / 0, "price": lambda: {"copy": 4.0}}, results, tmp_path)
    text = (tmp_path / "results.md").read_text()
    assert "4.0 µs" in text and "Failed: batches, with ZeroDivisionError" in text
