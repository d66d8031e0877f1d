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


def draw(source: Path) -> Path:
    """Write the picture of a JSON file from gpu.py or cost.py, and return its path."""
    results = json.loads(source.read_text())
    if not results.get("batches") and not results.get("counts"):
        raise SystemExit(f"{source} has no times to draw. If gpu.py wrote it, results.md says which part failed.")
    with matplotlib.style.context(_STYLE):
        figure = speed_by_count(results) if "counts" in results else times_by_batch(results)
        figure.savefig(picture := source.with_suffix(".svg"), metadata={"Date": None})
    return picture


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="results.json from gpu.py, or cost.json from cost.py")
    print(f"The plot is {draw(parser.parse_args().json)}.")
