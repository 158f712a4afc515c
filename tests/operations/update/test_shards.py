"""An update waits for the chunks within a shard."""

import numpy as np
import pytest
import zarr

import scalable_fa as sfa


def test_a_hole_in_a_shard_is_waited_for(tmp_path):
    rows = 5 + np.random.default_rng(0).normal(size=(100, 4))
    array = zarr.create_array(tmp_path / "in.zarr", shape=(100, 4), chunks=(10, 4), shards=(60, 4), dtype="f8")
    array[:70] = rows[:70]
    array[80:] = rows[80:]
    with pytest.raises(sfa.TryLaterError, match="absent from the shard"):
        sfa.update(sfa.PCA(1), tmp_path / "in.zarr", tmp_path / "state")
    array[:] = rows
    assert sfa.update(sfa.PCA(1), tmp_path / "in.zarr", tmp_path / "state").rows == 100
