"""Rewrite the generated parts of the manual's performance page, and of the README."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks import chart, projection, tables
from benchmarks.runner import Results

README = Path(__file__).parents[1] / "README.md"
PAGE = README.parent / "docs" / "performance.md"

_BEGIN, _END = "<!-- begin generated: make bench -->", "<!-- end generated -->"
_PACKAGES = "scalable-fa numpy scipy numba dask zarr xarray pyarrow scikit-learn dask-ml xeofs statsmodels"


def write(results: Results, repeats: int) -> None:
    """Fill in both files, and draw the chart beside the page."""
    picture = PAGE.with_suffix(".png")
    chart.draw(results, picture)
    parts = [
        tables.render_headlines(results),
        f"Measured with `--repeats {repeats}` on {_hardware()}.\n{_versions()}.",
        f"![The other's time over ours, on the realistic inputs]({picture.name})",
        tables.render_comparisons(results),
        projection.render(results),
    ]
    _fill(PAGE, parts)
    _fill(README, [tables.render_readme(results)])


def _fill(page: Path, parts: list[str]) -> None:
    """Replace what lies between a page's markers."""
    before, rest = page.read_text(encoding="utf-8").split(_BEGIN)
    _, after = rest.split(_END)
    page.write_text("\n\n".join([before + _BEGIN, *parts, _END + after]), encoding="utf-8")


def _hardware() -> str:
    info = Path("/proc/cpuinfo")
    named = info.exists() and re.search(r"model name\s*: (.+)", info.read_text())
    processor = named[1] if named else platform.machine()
    memory = psutil.virtual_memory().total / 2**30
    return f"{os.cpu_count()} cores ({processor}) with {memory:.0f} GiB of memory, under {platform.system()}"


def _versions() -> str:
    packages = (f"{name} {version(name)}" for name in _PACKAGES.split())
    return ", ".join([f"Python {platform.python_version()}", *packages])
