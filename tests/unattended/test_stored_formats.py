"""What earlier versions left on disk must still be gone on from."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import scalable_fa as sfa
from tests.unattended.helpers import assert_same_fit, update

VERSIONS = sorted((Path(__file__).resolve().parents[1] / "fixtures" / "unattended").glob("v*"))


@pytest.fixture(autouse=True, params=VERSIONS, ids=lambda path: path.name)
def copied(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)


def test_a_stored_state_is_updated():
    record = update("rows.zarr")["published"]
    assert (record["update"], record["first_row"], record["rows"]) == (2, 100, 160)
    assert_same_fit(sfa.load("state/latest.zarr"), sfa.PCA(2).fit("rows.zarr"))


def test_a_stored_checkpoint_is_resumed():
    assert {"em", "pass"} <= {path.stem for path in Path("checkpoint").iterdir()}
    resumed, calm = sfa.PPCA(1).fit("gappy.npy", checkpoint="checkpoint"), sfa.PPCA(1).fit("gappy.npy")
    assert resumed.n_passes_ <= calm.n_passes_ - 3
    np.testing.assert_allclose(resumed.components_, calm.components_, atol=1e-3)
