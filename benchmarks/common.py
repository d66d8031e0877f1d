"""Timing and tables for the benchmarks."""

import argparse
import gc
import platform
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # so that a checkout runs without being installed


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--quick", action="store_true", help="a small run that shows only that the benchmark works")
    return result


def race(
    runners: Mapping[str, Callable[[], object]],
    seconds: float,
    rounds: int = 15,
    sync: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Seconds per call for each runner: the best of several rounds, in which the runners take turns."""

    def timed(runner: Callable[[], object], calls: int) -> float:
        sync()
        start = time.perf_counter()
        for _ in range(calls):
            runner()
        sync()
        return (time.perf_counter() - start) / calls

    for runner in runners.values():
        runner()
    calls = {name: max(1, int(seconds / rounds / timed(runner, 2))) for name, runner in runners.items()}
    best = dict.fromkeys(runners, float("inf"))
    gc.collect()
    for _ in range(rounds):
        for name, runner in runners.items():
            best[name] = min(best[name], timed(runner, calls[name]))
    return best


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join([f"## {title}", "", *("| " + " | ".join(map(str, line)) + " |" for line in lines), ""])


def report(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(table(title, header, rows))
    print(f"{processor()}, Python {platform.python_version()}, torch {torch.__version__}\n")


def verdict(ratio: float, target: float) -> str:
    return f"{ratio:.2f}x (target {target:g}x: {'met' if ratio >= target else 'MISSED'})"
