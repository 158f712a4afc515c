"""Rewrite the generated part of the manual's performance page."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks import chart, projection, tables
from benchmarks.runner import Results

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"

_BEGIN, _END = "<!-- begin generated: make bench -->", "<!-- end generated -->"
_PACKAGES = "scalable-fa numpy scipy numba dask zarr xarray pyarrow scikit-learn dask-ml xeofs statsmodels"


def write(results: Results, repeats: int, page: Path = PAGE) -> None:
    """Replace what lies between the page's markers, and draw the chart beside the page."""
    before, rest = page.read_text(encoding="utf-8").split(_BEGIN)
    _, after = rest.split(_END)
    picture = page.with_suffix(".png")
    chart.draw(results, picture)
    parts = [
        before + _BEGIN,
        tables.render_headlines(results),
        f"Measured with `--repeats {repeats}` on {_hardware()}.\n{_versions()}.",
        f"![The other's time over ours, on the realistic inputs]({picture.name})",
        tables.render_comparisons(results),
        projection.render(results),
        _END + after,
    ]
    page.write_text("\n\n".join(parts), encoding="utf-8")


def _hardware() -> str:
    info = Path("/proc/cpuinfo")
    named = info.exists() and re.search(r"model name\s*: (.+)", info.read_text())
    processor = named[1] if named else platform.machine()
    memory = psutil.virtual_memory().total / 2**30
    return f"{os.cpu_count()} cores ({processor}) with {memory:.0f} GiB of memory, under {platform.system()}"


def _versions() -> str:
    packages = (f"{name} {version(name)}" for name in _PACKAGES.split())
    return ", ".join([f"Python {platform.python_version()}", *packages])
