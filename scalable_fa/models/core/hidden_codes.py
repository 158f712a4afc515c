"""Codes for gaps, and columns of ids, as they show after steps such as a logarithm."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from scalable_fa.algebra.moments.fills import HUGE, Fills, is_unmistakable
from scalable_fa.algebra.moments.moments import Moments
from scalable_fa.algebra.rows.preprocessing import Steps, undone
from scalable_fa.algebra.types import Array

ROUNDING = 3e-6  # of a value that float32 has taken through a logarithm and back
HUGE_ROUNDING = 2e-5
HUGE_CODES = np.array([1e15, 1e20, 1e30, 1e35, 1e36, 9.96921e36, 9.97e36, 1e37, 1e38, 3.402823e38])


def given_extremes(steps: Steps, fills: Fills | None, extremes: Array) -> Array:
    """Each feature's least and greatest value (2, D) before some steps, none of which is "total"."""
    low, high = extremes.astype(np.float64)
    if fills is not None:
        np.fmin.at(low, fills.columns, fills.values)
        np.fmax.at(high, fills.columns, fills.values)
    values = undone(steps, np.stack([low, high]))
    for code in HUGE_CODES:
        values[np.isclose(values, code, HUGE_ROUNDING, 0)] = code
    tenths = np.round(np.minimum(values, HUGE), 1)
    rounded = np.where(np.isclose(values, np.rint(tenths), ROUNDING, 0), np.rint(tenths), tenths)
    return np.where(np.isclose(values, rounded, ROUNDING, 0), rounded, values)


def with_given_extremes(steps: Steps, moments: Moments) -> Moments:
    """Moments of preprocessed rows, with the extremes of the rows as they were given."""
    assert moments.extremes is not None
    return replace(moments, extremes=given_extremes(steps, moments.fills, moments.extremes), fills=None)


def codes_among(greatest: Array, usual: Array) -> Fills | None:
    """The features' `greatest` values that are codes, or None. A code must lie above what is `usual` in its feature.

    Among many features of about the size of 9999, one may end on it by chance. So most of those must end on it.
    """
    columns = np.flatnonzero(is_unmistakable(greatest) & (greatest > np.maximum(usual, 0)))
    codes = greatest[columns]
    plain = [
        code
        for code in np.unique(codes)
        if 2 * np.count_nonzero(greatest == code) > np.count_nonzero((greatest > code / 2) & (greatest < 2 * code))
    ]
    columns = columns[np.isin(codes, plain)]
    ones = np.ones(len(columns))
    return Fills(columns, greatest[columns], ones, ones, np.inf * ones) if len(columns) else None
