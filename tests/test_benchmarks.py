"""That the benchmarks run. What they measure is never tested."""

import json
import runpy
from xml.etree import ElementTree

import pytest
import torch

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
    assert results["tests"].startswith("passed") and (tmp_path / "results.md").read_text() in output
    assert {"batchmove", "Lightning", "accelerate", "raw pinned copy"} <= set(results["batches"][0]["microseconds"])
    run("benchmarks/plot.py", tmp_path / "results.json")
    assert results["hardware"] in "".join(ElementTree.parse(tmp_path / "results.svg").getroot().itertext())


def test_the_gpu_benchmark_runs_on_the_simulator_without_tqdm_and_matplotlib(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules.update(tqdm=None, matplotlib=None)")
    run("benchmarks/gpu.py", "--simulate", "--quick", "--out", tmp_path, PYTHONPATH=str(tmp_path))
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["tests"].startswith("passed") and results["failed"] == {} and results["batches"]
    assert any(line.endswith("test_profile: tqdm is not installed") for line in results["left_out"])


def test_the_gpu_benchmark_names_each_test_that_did_not_run(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    (tmp_path / "test_one.py").write_text("import not_there")
    (tmp_path / "test_two.py").write_text(
        "import pytest\ndef test_a(): import not_there\ndef test_b(): pytest.skip('one card')\n"
        "def test_c(): pass\ndef test_d(): assert 0"
    )
    verdict = runpy.run_path(str(ROOT / "benchmarks/gpu_tests.py"))["run"]([str(tmp_path)], left_out := [])
    assert verdict == "failed: 1 of 2" and [line.split()[0] for line in left_out] == ["all", "1", "1"]
    assert [line.partition(": ")[2] for line in left_out] == ["not_there is not installed"] * 2 + ["one card"]


def test_the_gpu_benchmark_tests_last_and_times_a_device_with_no_streams_such_as_mps(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    bench = runpy.run_path(str(ROOT / "benchmarks/gpu.py"))["Bench"](torch.device("cpu"), True, True)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: None)
    parts = bench.parts()
    assert list(parts) == ["batches", "static"] and next(parts["batches"]())["microseconds"] and parts["static"]()
    assert "price: batchmove uses no streams or pinned memory on cpu" in bench.left_out
    bench.has_streams = True
    assert list(bench.parts())[-1] == "tests"


def test_a_part_of_the_gpu_benchmark_that_fails_loses_no_other(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    run_parts = runpy.run_path(str(ROOT / "benchmarks/gpu.py"))["run_parts"]
    results = {"hardware": "", "simulated": True, "torch": "", "thresholds": {}, "left_out": [], "failed": {}}
    rows = ({"batch": "text", "microseconds": {"ours": 7 / n}, "against_lightning": None} for n in (1, 0))
    run_parts({"batches": lambda: rows, "price": lambda: {"copy": 4.0}}, results, tmp_path)
    text = (tmp_path / "results.md").read_text()
    assert "| text | 7 |" in text and "4.0 µs" in text and "Failed: batches, with ZeroDivisionError" in text
