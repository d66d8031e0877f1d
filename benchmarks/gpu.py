"""Time the copy path and the route from workers on a card, and then test them. Needs no network and no install step.

A card is often rented by the minute, so each result is written as it comes: to results.md, and to results.json, which
plot.py draws. Whatever cannot run here is left out, by name.
"""

import dataclasses
import functools
import importlib
import json
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import common
import gpu_tests
import peers
import torch

import batchmove as bm
from batchmove._move import devices, upload
from tests import drycuda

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
        "text": ({"tokens": ids(64, 128), "mask": ids(64, 128), "lengths": ids(64), "labels": ids(64)}, 1),
        "graph": (graph | {"batch": ids(3000), "ptr": ids(129), "y": torch.rand(128)}, 1),
        "detection": (detection, 1),
        "recommender": ({f"sparse{i}": ids(2048) for i in range(26)} | {"dense": torch.rand(2048, 13)}, 1),
        "image": ({"images": torch.rand(images, 3, 224, 224), "labels": ids(images)}, 1),
        "1 small tensor": (small(1), 0.9),
        "64 small tensors": (small(64), 3),
        "512 small tensors": (small(512), 3),
    }


class Bench:
    def __init__(self, device: torch.device, quick: bool, is_card: bool) -> None:
        self.device, self.quick, self.is_card = device, quick, is_card
        self.has_streams = devices.target(device).streams
        self.left_out: list[str] = []

    def parts(self) -> dict[str, Callable[[], Any]]:
        """In order. A capture that fails can spoil this process, so only the tests follow it, in one of their own."""
        names = ["price", "batches", "static", "bandwidth", "overlap", "sweep", "route", "capture", "tests"]
        if not self.has_streams:
            reason = f"batchmove uses no streams or pinned memory on {self.device.type}"
            self.left_out += [f"{name}: {reason}" for name in names if name not in ("batches", "static")]
            names = ["batches", "static"]
        return {name: getattr(self, name) for name in names}

    def race(self, runners: dict[str, Callable[[], object]], seconds: float = 0.4) -> dict[str, float]:
        sync = functools.partial(torch.accelerator.synchronize, self.device)
        return common.race(runners, 0 if self.quick else seconds, 1 if self.quick else 9, sync)

    def checked(self, batch: Any, **options: Any) -> Callable[[], object]:
        run = functools.partial(bm.Mover(**options), batch, self.device)
        if not peers.is_right(run, batch, self.device):
            raise RuntimeError(f"batchmove gave wrong values with {options}")
        return run

    def raw(self, nbytes: int) -> Callable[[], object]:
        return functools.partial(torch.empty(nbytes, dtype=torch.uint8, pin_memory=True).to, self.device, None, True)

    def batches(self) -> Iterator[dict[str, Any]]:
        others = peers.copiers()
        self.left_out += [f"{name}: not installed" for name, move in others.items() if not move]
        for name, (batch, target) in workloads(2 if self.quick else 64).items():
            runners = {"batchmove": self.checked(batch)}
            for peer, move in others.items():
                if move and peers.is_right(run := functools.partial(move, batch, self.device), batch, self.device):
                    runners[peer] = run
                elif move:
                    self.left_out.append(f"{peer} on {name}: wrong result, or an error")
            if self.has_streams:
                runners[RAW] = self.raw(sum(tensor.nbytes for tensor in peers.tensors(batch)))
            times = {peer: seconds * 1e6 for peer, seconds in self.race(runners).items()}
            ratio = times["Lightning"] / times["batchmove"] if "Lightning" in times else None
            yield {"batch": name, "microseconds": times, "against_lightning": ratio, "target": target}

    def route(self) -> Iterator[dict[str, Any]]:
        """From a sample in a worker to a batch on the card, against a DataLoader that pins."""
        if sys.platform != "linux" or self.device.type != "cuda":
            self.left_out.append("the route from workers: its benchmark needs Linux and CUDA")
            return
        route = importlib.import_module("route")
        route.prepare()
        for name, work in route.WORKLOADS.items():
            if name.startswith("jpeg") and peers.installed("PIL") is None:
                self.left_out.append(f"the route for {work.title}: Pillow is not installed")
            elif not self.quick or name == "detection":
                work = dataclasses.replace(work, batch_size=2, batches=2) if self.quick else work
                yield {"workload": work.title, "loaders": route.measure(route.PINNED, work, 2, 1 if self.quick else 3)}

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
            raise RuntimeError("the Prefetcher gave wrong values")
        times = {name: seconds / steps * 1e3 for name, seconds in self.race(runners, 2).items()}
        hidden = (times["serial"] - times["prefetched"]) / (times["serial"] - times["compute"])
        return {f"{name}_ms": value for name, value in times.items()} | {"hidden": hidden}

    def sweep(self) -> Iterator[dict[str, Any]]:
        """Packed against direct, by the count and size of the tensors: where the thresholds should lie."""
        for pinned in (False, True):
            for nbytes in (1 << 10, 1 << 18) if self.quick else (1 << 10, 1 << 12, 1 << 14, 1 << 16, 1 << 18, 1 << 20):
                row = {}
                for count in (2, 16) if self.quick else (4, 8, 16, 32, 64):
                    batch = bm.pin(small(count, nbytes)) if pinned else small(count, nbytes)
                    times = self.race({str(pack): self.checked(batch, pack=pack) for pack in (True, False)}, 0.15)
                    row[str(count)] = times["False"] / times["True"]
                yield {"pinned": pinned, "bytes": nbytes, "speedup_by_count": row}

    def price(self) -> dict[str, float]:
        """The host's microseconds to queue one copy or launch, beyond those of the same operator with no work."""
        source, target = torch.empty(256, pin_memory=True), torch.empty(256, device=self.device)
        no_source, no_target = source[:0], target[:0]
        calls = {"copy": lambda: target.copy_(source, True), "no copy": lambda: no_target.copy_(no_source, True)}
        calls |= {"launch": target.neg_, "no launch": no_target.neg_}
        best = dict.fromkeys(calls, float("inf"))
        for _ in range(2 if self.quick else 30):
            for name, call in calls.items():
                torch.accelerator.synchronize(self.device)
                start = time.perf_counter()
                for _ in range(100):  # few enough that the driver's queue does not fill
                    call()
                best[name] = min(best[name], (time.perf_counter() - start) * 1e4)
        return {name: best[name] - best[f"no {name}"] for name in ("copy", "launch")}

    def static(self) -> dict[str, float]:
        batch = small(64)
        runners = {"StaticBatch": functools.partial(bm.StaticBatch(small(64), self.device).load, batch)}
        if not peers.is_right(runners["StaticBatch"], batch, self.device):
            raise RuntimeError("StaticBatch gave wrong values")
        runners["move"] = self.checked(batch)
        if lightning := peers.movers()["Lightning"]:
            runners["Lightning"] = functools.partial(lightning, batch, self.device)
        return {name: seconds * 1e6 for name, seconds in self.race(runners).items()}

    def capture(self) -> dict[str, float] | None:
        """A step of many small kernels: replayed as a graph behind a `StaticBatch`, and eagerly behind `move`."""
        if not self.is_card or self.device.type != "cuda":
            self.left_out.append("the graph capture: it needs a CUDA card")
            return None

        def step(batch: dict[str, torch.Tensor]) -> torch.Tensor:
            return torch.stack([tensor.square().sum() for tensor in batch.values()])

        static, batch, graph = bm.StaticBatch(small(64), self.device), small(64), torch.cuda.CUDAGraph()
        step(fixed := static.load(small(64)))
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            output = step(fixed)
        runners = {"graph": lambda: (static.load(batch), graph.replay())}
        runners["eager"] = lambda: step(bm.move(batch, self.device))
        runners["graph"]()
        torch.testing.assert_close(output.cpu(), step(batch), rtol=1e-4, atol=1e-4)
        return {name: seconds * 1e6 for name, seconds in self.race(runners).items()}

    def tests(self) -> str:
        files = ["test_explain.py", "test_profile.py"] if self.quick else [""]
        return gpu_tests.run([f"tests/accelerator/{file}" for file in files], self.left_out)


Verdict = Callable[[float, float], str]


def batches_table(found: list[dict[str, Any]], verdict: Verdict) -> str:
    names = list(dict.fromkeys(name for row in found for name in row["microseconds"]))
    rows = [
        [
            row["batch"],
            *(f"{row['microseconds'][name]:,.0f}" if name in row["microseconds"] else "-" for name in names),
            verdict(row["against_lightning"], row["target"]) if row["against_lightning"] else "-",
        ]
        for row in found
    ]
    return common.table("A pageable batch to the device, µs", ["Batch", *names, "Against Lightning"], rows)


def measures_table(results: dict[str, Any], verdict: Verdict) -> str:
    rows = []
    if price := results.get("price"):
        rows += [[f"The price of a {name} (the model: {upload.CALL:g})", f"{price[name]:.1f} µs"] for name in price]
    if (static := results.get("static")) and "Lightning" in static:
        rows.append(["StaticBatch of 64, against Lightning", verdict(static["Lightning"] / static["StaticBatch"], 5)])
    if capture := results.get("capture"):
        rows.append(["A captured step, against an eager one", f"{capture['eager'] / capture['graph']:.2f}x"])
    if bandwidth := results.get("bandwidth"):
        rows.append(["Large pinned tensors, of a raw copy's bandwidth", verdict(bandwidth["of_raw"], 0.9)])
    if overlap := results.get("overlap"):
        rows.append(["The part of the copy that prefetching hides", verdict(overlap["hidden"], 0.9)])
    return common.table("Calls, graphs, bandwidth and overlap", ["Measure", "Result"], rows)


def route_table(found: list[dict[str, Any]]) -> str:
    def cells(stock: dict[str, float], ours: dict[str, float]) -> list[str]:
        pairs = [f"{stock[key]:,.0f} and {ours[key]:,.0f}" for key in ("batches_a_second", "peak_mib")]
        return [f"{ours['cpu_gain']:.1f}x", *pairs]

    rows = [[row["workload"], *cells(*row["loaders"].values())] for row in found]
    header = ["Batch", "Gain in CPU time", "Batches a second", "Peak MiB"]
    return common.table("From two workers to the card: a DataLoader, and a prefetched DatasetLoader", header, rows)


def sweep_table(found: list[dict[str, Any]]) -> str:
    rows = [
        [
            "pinned" if row["pinned"] else "pageable",
            f"{row['bytes'] >> 10} KiB",
            *(f"{ratio:.2f}x" for ratio in row["speedup_by_count"].values()),
        ]
        for row in found
    ]
    header = ["Memory", "Each", *found[0]["speedup_by_count"]]
    return common.table("Packed against direct, by number of tensors", header, rows)


def tables(results: dict[str, Any]) -> Iterator[str]:
    def verdict(ratio: float, target: float) -> str:
        return f"{ratio:.2f}x" if results["simulated"] else common.verdict(ratio, target)

    yield f"# {results['hardware']}\n\ntorch {results['torch']}. Tests: {results.get('tests', 'not run')}.\n"
    if results.get("batches"):
        yield batches_table(results["batches"], verdict)
    yield measures_table(results, verdict)
    if results.get("route"):
        yield route_table(results["route"])
    if results.get("sweep"):
        yield sweep_table(results["sweep"])
    yield f"The thresholds in batchmove/_move/upload.py: {results['thresholds']}.\n"
    yield "".join(f"Left out: {reason}.\n" for reason in results["left_out"])
    yield "".join(f"Failed: {part}, with {error}.\n" for part, error in results["failed"].items())


def save(results: dict[str, Any], folder: Path) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=2))
    (folder / "results.md").write_text(text := "\n".join(tables(results)), encoding="utf-8")
    return text


def run_parts(parts: dict[str, Callable[[], Any]], results: dict[str, Any], folder: Path) -> None:
    """The results are saved after each part, and each row of one, so that a failure or a crash loses no other."""
    for name, part in parts.items():
        print(f"{name}...", file=sys.stderr, flush=True)
        try:
            if isinstance(found := part(), Iterator):
                for row in found:
                    results.setdefault(name, []).append(row)
                    save(results, folder)
            else:
                results[name] = found
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            results["failed"][name] = f"{error!r:.200}"
        save(results, folder)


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
    is_card = not args.simulate and not drycuda.is_loaded()
    if drycuda.is_loaded():
        importlib.import_module("tests.drycuda.compute")
    hardware = "Simulated device: these times mean nothing"
    if is_card:
        name_of = getattr(torch.get_device_module(device), "get_device_name", None)  # MPS has none
        hardware = f"{name_of(0) if name_of else device.type} with {common.processor()}"

    bench = Bench(device, args.quick, is_card)
    results = {
        "hardware": hardware,
        "simulated": not is_card,
        "torch": torch.__version__,
        "thresholds": {name: getattr(upload, name) for name in ("CALL", "SMALL", "FEW")},
        "left_out": bench.left_out,
        "failed": {},
    }
    run_parts(bench.parts(), results, args.out)
    print(save(results, args.out))
    print(f"To draw it, on any machine with matplotlib: python benchmarks/plot.py {args.out / 'results.json'}")
    return int(bool(results["failed"]) or results.get("tests", "").startswith("failed"))


if __name__ == "__main__":
    sys.exit(main())
