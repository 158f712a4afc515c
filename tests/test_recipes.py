"""The recipes of the manual give what the dense computations give."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import hilbert

from tests.test_docs import ROOT, blocks

BLOCKS = blocks(ROOT / "docs/xarray.md", "python")


def recipe(word):
    return next(block for block in BLOCKS if word in block)


@pytest.fixture
def names():
    found = {}
    exec(BLOCKS[0], found)
    return found


def at_sea(field, sea):
    return field.transpose(..., "lat", "lon").values[..., sea]


def test_hilbert_eofs_of_all_the_pcs_are_those_of_the_field(names):
    exec(recipe("hilbert").replace("pca(20)", "pca()"), names)
    sea = names["field"][0].notnull().values
    values = at_sea(names["field"], sea)
    _, singular, modes = np.linalg.svd(hilbert(values - values.mean(0), axis=0), full_matrices=False)
    assert_allclose(names["values"][:10], singular[:10])
    assert_allclose(abs(at_sea(names["modes"], sea)[:3] @ modes[:3].conj().T), np.eye(3), atol=1e-8)
    eastward = np.diff(np.unwrap(names["phase"][0, 0], period=360))
    assert eastward.mean() == pytest.approx(-360 * 10 / 160, rel=0.02)


@pytest.mark.parametrize("lazy", [False, True])
def test_the_way_back_from_extended_eofs_is_diagonal_averaging(names, lazy):
    exec(recipe("hilbert"), names)
    field = names["field"]
    names["field"] = field.chunk(time=50) if lazy else field
    exec(recipe("rolling"), names)
    sea = field[0].notnull().values
    windows = np.lib.stride_tricks.sliding_window_view(at_sea(field, sea), 10, axis=0)
    mean = windows.mean(0)
    left, singular, right = np.linalg.svd((windows - mean).reshape(111, -1), full_matrices=False)
    filtered = ((left[:, :2] * singular[:2]) @ right[:2]).reshape(windows.shape) + mean
    total, count = np.zeros((120, sea.sum())), np.zeros((120, 1))
    for start, window in enumerate(filtered):
        total[start : start + 10] += window.T
        count[start : start + 10] += 1
    assert bool(names["oscillating"].chunks) == lazy
    assert_allclose(at_sea(names["oscillating"], sea), total / count, atol=1e-6)
