"""Draw a benchmark's JSON as a picture beside it: `python benchmarks/plot.py benchmark-results/results.json`.

Drawing is a step of its own, since gpu.py has to run on a machine with nothing installed but torch. Its JSON can be
drawn anywhere afterwards.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

# Text stays text and the ids are fixed, so that the same figures give the same small file.
_STYLE = ["tableau-colorblind10", {"svg.fonttype": "none", "svg.hashsalt": "batchmove", "font.size": 9}]


def times_by_batch(results: dict[str, Any]) -> Figure:
    """From gpu.py. Each batch has a panel with its own scale, since their times differ a thousandfold."""
    rows = results["batches"]
    movers = list(dict.fromkeys(name for row in rows for name in row["microseconds"]))
    figure = Figure(figsize=(8, 0.5 + 1.2 * len(rows)), layout="constrained")
    figure.suptitle(f"µs a batch (less is better)\n{results['hardware']}")
    for axes, row in zip(figure.subplots(len(rows), squeeze=False).flat, rows, strict=True):
        times = row["microseconds"]
        bars = axes.barh(list(times), list(times.values()), color=[f"C{movers.index(name)}" for name in times])
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set_title(row["batch"], loc="left", fontweight="bold")
        axes.set(xticks=[], xmargin=0.1, frame_on=False)
        axes.invert_yaxis()
    return figure


def speed_by_count(results: dict[str, Any]) -> Figure:
    """From cost.py: a line for each mover."""
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for (name, ratios), marker in zip(results["against_lightning"].items(), "osv^Dx", strict=False):
        axes.plot(results["counts"], ratios, marker=marker, markersize=4, label=name)
    axes.set_title(f"Speed against Lightning, in a model: host time plus {results['price']} µs a driver call")
    axes.set(xscale="log", xlabel="Tensors of 1 KB in the batch, with the same shapes each step", ylim=(0, None))
    axes.set_xticks(results["counts"], map(str, results["counts"]))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.grid(axis="y", alpha=0.3)
    axes.legend()
    return figure


def gain_by_workload(results: dict[str, Any]) -> Figure:
    """From route.py: a bar for each loader, against a stock DataLoader."""
    rows = results["workloads"]
    names = [name for name in rows[0]["loaders"] if name != "DataLoader"]
    figure = Figure(figsize=(8, 1.2 + 0.14 * len(rows) * (len(names) + 1)), layout="constrained")
    axes, height = figure.subplots(), 1 / (len(names) + 1)
    for place, name in enumerate(names):
        middles = [row + (place - (len(names) - 1) / 2) * height for row in range(len(rows))]
        bars = axes.barh(middles, [row["loaders"][name]["cpu_gain"] for row in rows], height, label=name)
        axes.bar_label(bars, fmt="{:.1f}x", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8, label="A stock DataLoader", zorder=0)
    axes.set_yticks(range(len(rows)), [row["workload"].replace(", ", ",\n") for row in rows])
    axes.set(ylim=(len(rows) - 0.5, -0.5), xmargin=0.08)
    axes.set_title("Batches for the same CPU time, over all processes (more is better)")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.legend()
    return figure


_PLOTS = {"counts": speed_by_count, "batches": times_by_batch, "workloads": gain_by_workload}


def draw(source: Path) -> Path:
    """Write the picture of a JSON file from gpu.py, cost.py or route.py, and return its path."""
    results = json.loads(source.read_text())
    plot = next((plot for key, plot in _PLOTS.items() if results.get(key)), None)
    if plot is None:
        raise SystemExit(f"{source} has no times to draw. If gpu.py wrote it, results.md says which part failed.")
    with matplotlib.style.context(_STYLE):
        plot(results).savefig(picture := source.with_suffix(".svg"), metadata={"Date": None})
    return picture


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="results.json from gpu.py, cost.json from cost.py, or route.json")
    print(f"The plot is {draw(parser.parse_args().json)}.")
