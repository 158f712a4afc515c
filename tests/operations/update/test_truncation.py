"""A truncated state stays within 0.5% of a refit, whatever the spectrum does."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import scalable_fa as sfa


def rows_of(kind, rng):
    powers = {"slow": 0.25, "flat": 0.0}.get(kind, 0.7)
    scores = rng.normal(size=(1200, 200)) * np.arange(1, 201.0) ** -powers
    if kind == "a new mode":  # which no night holds enough of to be kept
        scores[600:, 150] = 0.9 * rng.normal(size=600)
    if kind == "drifting":
        scores = np.array([np.roll(row, number // 150) for number, row in enumerate(scores)])
    return scores @ rng.normal(size=(200, 400))


def follow(rows, stops, deleting=False):
    records = []
    for start, stop in zip([0, *stops], stops, strict=False):
        np.save(f"in{start}.npy", rows[start:stop])
        records.append(sfa.update(sfa.PCA(3), "in*.npy", "state", keep_rank=24).published)
        if deleting:
            Path(f"in{start}.npy").unlink()
            continue
        exact = np.linalg.svd(rows[:stop] - rows[:stop].mean(axis=0), compute_uv=False)[:3]
        assert_allclose(np.sort(sfa.load("state/latest.zarr").singular_values_)[::-1] ** 2, exact**2, rtol=0.005)
    return [record["approximate"] for record in records]


@pytest.mark.parametrize("kind", ["steep", "slow", "flat", "a new mode", "drifting"])
@pytest.mark.parametrize("step", [200, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_every_night_is_within_half_a_percent(kind, step):
    approximate = follow(rows_of(kind, np.random.default_rng(0)), range(600, 1201, step))
    assert kind != "steep" or np.mean(approximate) > 0.7


@pytest.mark.slow
def test_a_mode_that_comes_a_few_rows_at_a_time_is_not_lost():
    assert not all(follow(rows_of("a new mode", np.random.default_rng(1)), range(600, 801, 5))[1:])


def test_a_state_that_cannot_be_built_again_says_so():
    with pytest.warns(UserWarning, match="no longer in the input"):
        assert follow(rows_of("flat", np.random.default_rng(0)), [600, 1200], deleting=True) == [False, True]
