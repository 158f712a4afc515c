"""Chunks come back from scratch as they were, in however few bytes they were stored."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from scalable_fa.engine.cache.scratch import Scratch


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("lead", [0, 1])
@pytest.mark.parametrize(
    ("value", "is_narrow"),
    [
        *((value, True) for value in (np.nan, 127, -127)),
        *((value, False) for value in (128, -128, -200, 0.5, np.inf, -np.inf)),
    ],
)
def test_small_whole_numbers_take_a_byte_and_nothing_is_lost(dtype, lead, value, is_narrow):
    chunk = np.random.default_rng(0).integers(3, size=(40, 50)).astype(dtype)
    chunk[0, 7] = value  # which the sample of every twentieth entry misses
    parked = Scratch(lead)(chunk)
    assert parked.file.size == (chunk.size if is_narrow else chunk.nbytes)
    for box in (np.s_[0:40, 0:50], np.s_[0:9, 5:31], np.s_[30:40, 0:1]):
        assert_array_equal(parked[box], chunk[box], strict=True)
