"""That the benchmarks which need CUDA run to their end. What they measure is never tested."""

import json

from tests import drycuda
from tests.helpers import run


def test_the_cost_model_prints_a_table_and_draws_a_plot(tmp_path):
    output = run("benchmarks/cost.py", "--quick", "--out", tmp_path, **drycuda.environment())
    assert "| 64, through StaticBatch |" in output and "wrong" not in output
    assert "StaticBatch" in (tmp_path / "cost.svg").read_text()


def test_the_gpu_benchmark_does_all_but_the_capture(tmp_path):
    run("benchmarks/gpu.py", "--quick", "--out", tmp_path, **drycuda.environment())
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["failed"] == {} and results["static"] and results["price"] and results["capture"] is None
    assert set(results["route"][0]["loaders"]) == {"DataLoader", "DatasetLoader"}
