"""Run the accelerator tests, and time the copy path beside its peers. Needs no network and no install step.

Writes results.md, results.json and results.svg. Whatever is not installed is left out, by name.
"""

import contextlib
import functools
import importlib.util
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import common
import peers
import plot
import torch

import batchmove as bm
from batchmove._move import upload

TESTS = {  # each file of tests/accelerator, and what it needs besides pytest
    "explain": [],
    "prefetch": [],
    "simulator": [],
    "upload": [],
    "upload_laws": ["hypothesis"],
    "prefetch_resume": ["torchtext"],
    "lightning": ["pytorch_lightning", "torchtext", "torch_geometric"],
    "parallel": ["lightning", "pytorch_lightning", "torchtext", "torch_geometric"],
    "zoo": ["attrs", "msgspec", "pydantic", "tensordict", "torchtext", "torch_geometric", "transformers"],
}
RAW = "raw pinned copy"


def small(count: int, nbytes: int = 1 << 10) -> dict[str, torch.Tensor]:
    return {f"key{i}": torch.rand(nbytes // 4) for i in range(count)}


def workloads(images: int) -> dict[str, tuple[Any, float]]:
    """Each batch, with its target against Lightning. They are dicts, so that every peer can move them."""

    def ids(*shape: int) -> torch.Tensor:
        return torch.randint(1000, shape)

    graph = {"x": torch.rand(3000, 9), "edge_index": ids(2, 6500), "edge_attr": torch.rand(6500, 3)}
    detection = {
        "images": {str(i): torch.rand(3, 480, 512 + 8 * i) for i in range(max(1, images // 8))},
        "targets": {str(i): {"boxes": torch.rand(7, 4), "labels": ids(7), "id": ids(1)} for i in range(8)},
    }
    return {
        "text": ({"tokens": ids(64, 128), "mask": ids(64, 128), "lengths": ids(64), "labels": ids(64)}, 0.95),
        "graph": (graph | {"batch": ids(3000), "ptr": ids(129), "y": torch.rand(128)}, 0.95),
        "detection": (detection, 0.95),
        "recommender": ({f"sparse{i}": ids(2048) for i in range(26)} | {"dense": torch.rand(2048, 13)}, 0.95),
        "image": ({"images": torch.rand(images, 3, 224, 224), "labels": ids(images)}, 0.95),
        "1 small tensor": (small(1), 0.95),
        "64 small tensors": (small(64), 2),
        "512 small tensors": (small(512), 2),
    }


class Bench:
    def __init__(self, device: torch.device, quick: bool) -> None:
        self.device, self.quick = device, quick
        self.left_out: list[str] = []

    def race(self, runners: dict[str, Callable[[], object]], seconds: float = 0.4) -> dict[str, float]:
        sync = functools.partial(torch.accelerator.synchronize, self.device)
        return common.race(runners, 0 if self.quick else seconds, 1 if self.quick else 9, sync)

    def checked(self, batch: Any, **options: Any) -> Callable[[], object]:
        run = functools.partial(bm.Mover(**options), batch, self.device)
        if not peers.is_right(run, batch, self.device):
            sys.exit(f"batchmove gave wrong values with {options}")
        return run

    def raw(self, nbytes: int) -> Callable[[], object]:
        return functools.partial(torch.empty(nbytes, dtype=torch.uint8, pin_memory=True).to, self.device, None, True)

    def batches(self) -> list[dict[str, Any]]:
        tensordict, movers = peers.installed("tensordict"), peers.movers()

        def consolidated(batch: Any, device: torch.device) -> Any:
            return tensordict.TensorDict(batch).consolidate(pin_memory=True).to(device, non_blocking=True)

        others = {name: movers[name] for name in ("Lightning", "accelerate")}
        others["tensordict"] = tensordict and consolidated
        self.left_out += [f"{name}: not installed" for name, move in others.items() if not move]
        results = []
        for name, (batch, target) in workloads(2 if self.quick else 64).items():
            runners = {"batchmove": self.checked(batch)}
            for peer, move in others.items():
                if move and peers.is_right(run := functools.partial(move, batch, self.device), batch, self.device):
                    runners[peer] = run
                elif move:
                    self.left_out.append(f"{peer} on {name}: wrong result, or an error")
            runners[RAW] = self.raw(sum(tensor.nbytes for tensor in peers.tensors(batch)))
            times = {peer: seconds * 1e6 for peer, seconds in self.race(runners).items()}
            ratio = times["Lightning"] / times["batchmove"] if "Lightning" in times else None
            results.append({"batch": name, "microseconds": times, "against_lightning": ratio, "target": target})
        return results

    def bandwidth(self) -> dict[str, float]:
        batch = bm.pin(small(4, 1 << (20 if self.quick else 26)))
        nbytes = sum(tensor.nbytes for tensor in batch.values())
        times = self.race({"batchmove": self.checked(batch), RAW: self.raw(nbytes)}, 1)
        return {"gb_per_second": nbytes / times["batchmove"] / 1e9, "of_raw": times[RAW] / times["batchmove"]}

    def overlap(self) -> dict[str, float]:
        """Give each step as much compute as its copy takes, and see how much of the copy is still paid for."""
        batch, steps = bm.pin(small(2, 1 << (19 if self.quick else 26))), 4 if self.quick else 100
        matrix = torch.rand((32, 32) if self.quick else (2048, 2048)).to(self.device)
        unit = self.race({"copy": self.checked(batch), "product": lambda: matrix @ matrix})
        products = 1 if self.quick else max(1, round(unit["copy"] / unit["product"]))
        resident = bm.move(batch, self.device)

        def epoch(batches: Any) -> Any:
            for last in batches:  # noqa: B007 - returned
                for _ in range(products):
                    matrix @ matrix
            return last

        runners = {
            "compute": lambda: epoch([resident] * steps),
            "serial": lambda: epoch(bm.move(batch, self.device) for _ in range(steps)),
            "prefetched": functools.partial(epoch, bm.Prefetcher([batch] * steps, self.device)),
        }
        if not peers.is_right(runners["prefetched"], batch, self.device):
            sys.exit("the Prefetcher gave wrong values")
        times = {name: seconds / steps * 1e3 for name, seconds in self.race(runners, 2).items()}
        hidden = (times["serial"] - times["prefetched"]) / (times["serial"] - times["compute"])
        return {f"{name}_ms": value for name, value in times.items()} | {"hidden": hidden}

    def sweep(self) -> list[dict[str, Any]]:
        """Packed against direct, by the count and size of the tensors: where the thresholds should lie."""
        results = []
        for pinned in (False, True):
            for nbytes in (1 << 10, 1 << 18) if self.quick else (1 << 10, 1 << 14, 1 << 16, 1 << 18, 1 << 20, 1 << 22):
                row = {}
                for count in (2, 16) if self.quick else (2, 4, 8, 16, 64):
                    batch = bm.pin(small(count, nbytes)) if pinned else small(count, nbytes)
                    times = self.race({str(pack): self.checked(batch, pack=pack) for pack in (True, False)}, 0.15)
                    row[str(count)] = times["False"] / times["True"]
                results.append({"pinned": pinned, "bytes": nbytes, "speedup_by_count": row})
        return results

    def tests(self) -> str:
        if importlib.util.find_spec("pytest") is None:
            self.left_out.append("the tests: pytest is not installed")
            return "not run"
        files = []
        for name, needs in TESTS.items():
            if missing := [module for module in needs if importlib.util.find_spec(module) is None]:
                self.left_out.append(f"test_{name}.py: {', '.join(missing)} not installed")
            elif not self.quick or name == "explain":
                files.append(f"tests/accelerator/test_{name}.py")
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
        with contextlib.suppress(subprocess.TimeoutExpired):
            return "failed" if subprocess.run(command, cwd=common.ROOT, timeout=170).returncode else "passed"
        return "timed out"


def tables(results: dict[str, Any]) -> Iterator[str]:
    def verdict(ratio: float, target: float) -> str:
        return f"{ratio:.2f}x" if results["simulated"] else common.verdict(ratio, target)

    yield f"# {results['hardware']}\n\ntorch {results['torch']}. Accelerator tests: {results['tests']}.\n"
    names = list(dict.fromkeys(name for row in results["batches"] for name in row["microseconds"]))
    rows = [
        [
            row["batch"],
            *(f"{row['microseconds'][name]:,.0f}" if name in row["microseconds"] else "-" for name in names),
            verdict(row["against_lightning"], row["target"]) if row["against_lightning"] else "-",
        ]
        for row in results["batches"]
    ]
    yield common.table("A pageable batch to the device, µs", ["Batch", *names, "Against Lightning"], rows)
    rows = [
        ["Large pinned tensors, of a raw copy's bandwidth", verdict(results["bandwidth"]["of_raw"], 0.9)],
        ["The part of the copy that prefetching hides", verdict(results["overlap"]["hidden"], 0.9)],
    ]
    yield common.table("Bandwidth and overlap", ["Measure", "Result"], rows)
    counts = list(results["sweep"][0]["speedup_by_count"])
    rows = [
        [
            "pinned" if row["pinned"] else "pageable",
            f"{row['bytes'] >> 10} KiB",
            *(f"{ratio:.2f}x" for ratio in row["speedup_by_count"].values()),
        ]
        for row in results["sweep"]
    ]
    yield common.table("Packed against direct, by number of tensors", ["Memory", "Each", *counts], rows)
    yield f"The thresholds in batchmove/_ops/upload.py: {results['thresholds']}.\n"
    yield "".join(f"Left out: {reason}.\n" for reason in results["left_out"])


def main() -> int:
    parser = common.parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="the folder for the results")
    parser.add_argument("--simulate", action="store_true", help="use the tests' simulated device; times mean nothing")
    args = parser.parse_args()
    if args.simulate:
        importlib.import_module("tests.simdev").install()
    if not torch.accelerator.is_available():
        parser.error("there is no accelerator here. Pass --simulate --quick to check the benchmark itself.")
    device = torch.device(torch.accelerator.current_accelerator().type, 0)
    if args.simulate:
        hardware = "Simulated device: these times mean nothing"
    else:
        hardware = f"{torch.get_device_module(device).get_device_name(0)} with {common.processor()}"

    bench = Bench(device, args.quick)
    results = {
        "hardware": hardware,
        "simulated": args.simulate,
        "torch": torch.__version__,
        "tests": bench.tests(),
        "batches": bench.batches(),
        "bandwidth": bench.bandwidth(),
        "overlap": bench.overlap(),
        "sweep": bench.sweep(),
        "thresholds": {name: getattr(upload, name) for name in ("SMALL", "FEW", "FEW_PINNED")},
        "left_out": bench.left_out,
    }
    args.out.mkdir(parents=True, exist_ok=True)
    text = "\n".join(tables(results))
    times = {row["batch"]: row["microseconds"] for row in results["batches"]}
    (args.out / "results.md").write_text(text, encoding="utf-8")
    (args.out / "results.json").write_text(json.dumps(results, indent=2))
    (args.out / "results.svg").write_text(plot.bars(f"µs a batch, {hardware}", times), encoding="utf-8")
    print(text)
    return int(results["tests"] in ("failed", "timed out"))


if __name__ == "__main__":
    sys.exit(main())
