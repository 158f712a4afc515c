"""Labels are read and written a few megabytes at a time, however long they are."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import scalable_fa as sfa
from scalable_fa.data.formats.tables import delimited, stored
from scalable_fa.data.output import stream

pytest.importorskip("pyarrow")


def table(labels):
    values = np.random.default_rng(0).normal(size=(len(labels), 3))
    return pd.DataFrame(values, columns=list("abc")).assign(id=labels)


@pytest.mark.parametrize("source", ["x.csv", "x.parquet"])
@pytest.mark.parametrize("target", ["z.csv", "z.parquet", "z.zarr", "z.nc"])
def test_labels_stay_with_their_rows_however_they_are_cut(tmp_path, monkeypatch, source, target):
    monkeypatch.setattr(stored, "LABEL_BYTES", 20_000)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 8_000)
    monkeypatch.setattr(stream, "TEXT_BYTES", 15_000)
    labels = [f"é{row}" + "x" * (50_000 if row == 700 else row % 50) for row in range(1500)]
    frame = table(labels)
    frame.to_csv(tmp_path / "x.csv", index=False)
    frame.to_parquet(tmp_path / "x.parquet", row_group_size=900)
    data = sfa.open_data(tmp_path / source, index="id")
    assert len(data.id.chunks[0]) > 1
    sfa.write(data.chunk(row=410).assign_coords(id=data.id), tmp_path / target)
    is_table = target in ("z.csv", "z.parquet")
    found = sfa.open_data(tmp_path / target, index="id") if is_table else sfa.open_data(tmp_path / target)["values"]
    assert found.id.values.tolist() == labels
    np.testing.assert_allclose(found.values, frame[list("abc")])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_long_labels_keep_to_the_budget(tmp_path):
    """The first row group has a few labels, which Parquet stores once each. In the second, all differ."""
    labels = [f"{row % 7 if row < 25_000 else row}" + "x" * 4000 for row in range(50_000)]
    table(labels).to_parquet(tmp_path / "x.parquet", row_group_size=25_000)
    code = """
import dask, scalable_fa as sfa
dask.config.set({"scalable_fa.memory": "600MiB"})
X = sfa.open_data("x.parquet", index="id")
scores = sfa.PCA(2).fit(X).transform(X)
for name in ("z.parquet", "z.zarr", "z.nc"):
    sfa.write(scores, name)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    peak = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, check=True).stdout
    assert int(peak) < 600 * 1024


def test_a_line_beyond_the_parsers_limit_is_named(tmp_path):
    table(["x" * (13_000_000 if row == 20 else 1) for row in range(50)]).to_csv(tmp_path / "x.csv", index=False)
    with pytest.raises(ValueError, match=r"Line 22 .* over 8 MB"):
        sfa.open_data(tmp_path / "x.csv", index="id")
