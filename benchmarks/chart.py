"""The table of realistic inputs as one picture."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.comparisons import REAL
from benchmarks.runner import Results

_FASTER, _SLOWER = "#2a78b5", "#d9822b"


def draw(results: Results, path: Path) -> None:
    """Bars that start from equal time, on a logarithmic axis, with a mark at each target."""
    rows = list(REAL.values())
    ratios = [row.ratio(results[row.ours].seconds, results[row.other].seconds) for row in rows]
    labels = [f"{row.title}, against {row.other.label}" for row in rows]
    targets = [row.target or float("nan") for row in rows]

    figure = Figure(figsize=(10, 1.2 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = [_FASTER if ratio >= 1 else _SLOWER for ratio in ratios]
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, height=0.6, color=colours)
    marks = axes.scatter(targets, labels, marker="|", s=200, color="black", label="target", zorder=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(0.6, *ratios) / 1.2, max(*ratios, *(row.target or 1 for row in rows)) * 1.2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("The other's time over ours")
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "left", "right"]].set_visible(False)
    for position, ratio in enumerate(ratios):
        axes.text(1.07, position, f"{ratio:.2f}", transform=axes.get_yaxis_transform(), ha="right", va="center")

    bars = [Patch(color=_FASTER, label="ours is faster"), Patch(color=_SLOWER, label="ours is slower")]
    figure.legend(handles=[*bars, marks], loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, dpi=120)
