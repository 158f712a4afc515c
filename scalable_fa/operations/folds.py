"""Dividing the rows for cross-validation: at random, into stretches of time, or as the user says."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.moments.memory import RowOrder
from scalable_fa.algebra.rows.panel import fold_of_rows
from scalable_fa.algebra.types import Array
from scalable_fa.data.table import Table
from scalable_fa.data.time.times import label_names, sample_labels
from scalable_fa.data.weights import row_values
from scalable_fa.engine.budget.sizes import MOST_FITS
from scalable_fa.solvers.first_pass.by_rows import Folds

LEAST_STRETCH = 50  # steps; where a fold would get fewer of each series, it gets whole series if there are enough


def random_folds(count: int, seed: int) -> Folds:
    """Folds of scattered rows, for rows that are independent."""
    return Folds(count, partial(fold_of_rows, seed, count))


def contiguous_folds(count: int, order: RowOrder, n_rows: int) -> Folds:
    """Folds that keep neighbours together, so that held-out rows do not repeat the training rows."""
    n_series = n_rows // order.length
    if order.length < count or (n_series >= count and order.length < LEAST_STRETCH * count):
        return Folds(count, partial(_fold_of_series, count, order, n_series))
    return Folds(count, partial(_fold_of_steps, count, order))


def _fold_of_steps(count: int, order: RowOrder, index: Array) -> Array:
    return order.steps(index) * count // order.length


def _fold_of_series(count: int, order: RowOrder, n_series: int, index: Array) -> Array:
    if n_series < count:
        return index * count // (n_series * order.length)
    return order.series(index) * count // n_series


def is_splitter(folds: Any) -> bool:
    """Whether it is one of scikit-learn's, such as `KFold`."""
    return hasattr(folds, "get_n_splits")


def split_masks(splitter: Any, n_rows: int) -> list[tuple[Array, Array]]:
    """Which rows train, and which are held out, in each of a splitter's splits."""
    rows = np.arange(n_rows)
    try:
        _check_count(splitter.get_n_splits(rows))
        splits = splitter.split(rows)
        return [(np.isin(rows, train, kind="table"), np.isin(rows, test, kind="table")) for train, test in splits]
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"folds={splitter!r} cannot split {n_rows:,} rows by their numbers alone: {error} "
            "To hold out groups, give each row's group as folds."
        ) from None


def labelled_folds(table: Table, labels: Any) -> Folds:
    """A fold for each distinct label. `labels` has one for each row, or names a coordinate, as "time.year" does."""
    if isinstance(labels, str):
        labels = _coordinate(table, labels)
    codes, distinct = pd.factorize(np.asarray(labels).ravel())
    if (codes < 0).any():
        raise ValueError("Some rows have no label in folds. Give each row one.")
    _check_count(len(distinct))
    numbers: Any = codes.reshape(np.shape(labels))
    if isinstance(labels, xr.DataArray):
        numbers = labels.copy(data=numbers)
    elif isinstance(labels, pd.Series):
        numbers = pd.Series(numbers, labels.index)
    of_rows = np.broadcast_to(row_values(table, numbers, "folds"), table.matrix.sample_shape)
    codes, distinct = pd.factorize(of_rows.ravel())  # without any labels of rows that the table lacks
    _check_count(len(distinct))
    return Folds(len(distinct), codes.take)


def _coordinate(table: Table, name: str) -> Array:
    """Each row's value of a coordinate, or of one part of its dates."""
    names = label_names(table)
    own, _, part = (name, "", "") if name in names else name.rpartition(".")
    if own not in names:
        known = ", ".join(repr(known) for known in names if known is not None) or "none"
        raise ValueError(f"folds={name!r} is no coordinate of the samples, which have: {known}. Give the labels.")
    labels = sample_labels(table, own)
    if part and not (labels.are_dates and hasattr(labels.values, part)):
        raise ValueError(f'folds={name!r} is no part of a date, as "time.year" is.')
    values = np.asarray(getattr(labels.values, part) if part else labels.values)
    return np.broadcast_to(values.reshape(labels.shape), table.matrix.sample_shape)


def _check_count(count: int) -> None:
    if not 2 <= count <= MOST_FITS:
        raise ValueError(f"folds must make at least 2 folds and at most {MOST_FITS:,}, not {count:,}.")
