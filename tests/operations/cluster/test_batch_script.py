"""What `slurm_fit.sbatch` removes. It needs Slurm only to requeue, so here it runs as a plain script."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import scalable_fa as sfa
from tests.operations.cluster.support import ROOT, planted, stored

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    stored("data.zarr", planted(gaps=0.05))


def job(*flags):
    script = ROOT / "workflows" / "slurm_fit.sbatch"
    return subprocess.run(["bash", script, "data.zarr", "my model.zarr", "--model", "fa", "-k", "3", *flags]).returncode


def test_the_checkpoint_stays_until_the_fit_has_converged():
    assert job("--max-iter", "2") == 3
    assert job("--help") == 0
    assert Path("my model.zarr.checkpoint/identity.npz").exists()
    assert job("--max-iter", "500", "--overwrite") == 0
    assert sorted(path.name for path in Path().iterdir()) == ["data.zarr", "my model.zarr"]
    assert sfa.load("my model.zarr").converged_


def test_nothing_but_the_checkpoint_is_removed(monkeypatch):
    sfa.PCA(1).fit(planted(), checkpoint="of another fit")
    others = set(Path("of another fit").iterdir())
    monkeypatch.setenv("CHECKPOINT", "of another fit")
    assert job("--checkpoint", "shared", "--max-iter", "2") == 3
    Path("shared/notes.txt").write_text("mine")
    np.savez("shared/mine.npz", values=[1])
    assert job("--checkpoint=shared", "--overwrite") == 0
    assert sorted(path.name for path in Path("shared").iterdir()) == ["mine.npz", "notes.txt"]
    assert set(Path("of another fit").iterdir()) == others
