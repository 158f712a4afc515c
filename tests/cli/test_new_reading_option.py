"""Follows the recipe for a new reading option in docs/architecture.md, on a copy of the package."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import scalable_fa as sfa

NEW_FIELD = '    most_rows: int | None = option("int", int, "ROWS", "Read only so many rows.")\n\n'
CHECKS = """
import numpy as np, pytest, typer.main
from typer.testing import CliRunner
import scalable_fa as sfa
from scalable_fa.cli import app

np.save("x.npy", np.random.default_rng(0).normal(size=(100, 4)))
assert sfa.open_data("x.npy", most_rows=30).shape == (30, 4)
for function in (sfa.open_data, sfa.update):
    assert "most_rows : int, optional\\n    Read only so many rows." in function.__doc__

commands = typer.main.get_command(app).commands.values()
flags = [{flag for parameter in command.params for flag in parameter.opts} for command in commands]
assert ["--most-rows" in own for own in flags] == ["--memory" in own for own in flags]
for line, model in (("fit -o model.zarr", "model.zarr"), ("update --state state", "state/latest.zarr")):
    result = CliRunner().invoke(app, f"{line} x.npy --model pca -k 1 --most-rows 30")
    assert result.exit_code == 0, result.output
    assert sfa.load(model).n_samples_ == 30
for options in ({}, {"most_rows": 40}):
    with pytest.raises(ValueError, match="built with most_rows=30"):
        sfa.update(sfa.PCA(1, random_state=sfa.load(model).random_state), "x.npy", "state", **options)
"""
USE = """

_open_whole = open_npy


def open_npy(place, reading):
    from scalable_fa.data.formats.windows import Window

    whole = _open_whole(place, reading)
    return Window(whole, [np.arange(whole.shape[0])[: reading.most_rows], np.arange(whole.shape[1])])
"""


@pytest.mark.slow
def test_a_new_option_touches_two_files(tmp_path):
    package = shutil.copytree(Path(sfa.__file__).parent, tmp_path / "scalable_fa")
    reading, npy = package / "data" / "reading.py", package / "data" / "formats" / "npy.py"
    reading.write_text(reading.read_text().replace("    def __post_init__", f"{NEW_FIELD}    def __post_init__"))
    npy.write_text(npy.read_text() + USE)
    result = subprocess.run([sys.executable, "-c", CHECKS], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
