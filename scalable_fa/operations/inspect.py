"""`inspect`: how an input will be read, before any fit."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.moments.moments import Moments
from scalable_fa.algebra.notes import Note, listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.cf.grids import is_grid_mapping
from scalable_fa.data.cf.variables import measurements
from scalable_fa.data.columns import split_off_weights
from scalable_fa.data.files.opener import open_data
from scalable_fa.data.formats.source import NonNumericError
from scalable_fa.data.layout import Layout
from scalable_fa.data.reading import KeptReading, Reading, with_reading_options
from scalable_fa.data.table import Dims, Table, open_table
from scalable_fa.data.time.seasons import period_of
from scalable_fa.engine.system.doubts import DoubtError, collecting, trusted
from scalable_fa.models.core.fit import Fitted
from scalable_fa.models.pca import PCA
from scalable_fa.models.results.text_table import SummaryText, TextTable, formatted
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.first_pass.forms import Marginals
from scalable_fa.solvers.passes import Passes
from scalable_fa.solvers.plan.route import Route, Shape
from scalable_fa.solvers.problem import Problem, Solution, Stopping

MOST_SHOWN = 40  # variables or columns


@dataclass(frozen=True, repr=False)
class Inspection:
    """How an input will be read. It prints as text, and a notebook shows it as tables.

    Attributes
    ----------
    n_samples, n_features : int
        The rows and columns of the matrix. The first is NaN if it is not known.
    facts : dict
        Named lines on its samples, labels and gaps.
    features : DataFrame
        The units, share of gaps, mean and deviation of the first variables or columns.
    left_out : dict
        What will not be fitted, and why.
    doubts : list of DoubtError
        What would stop a fit, unless its name is trusted.
    warnings : list of str
        What a fit would warn of.
    error : str or None
        Why no model can be fitted to the values, if none can.
    reading
        What a model would keep as `reading_`.
    """

    n_samples: float
    n_features: int
    facts: dict[str, str]
    features: pd.DataFrame
    left_out: dict[str, str]
    doubts: list[DoubtError]
    warnings: list[str]
    error: str | None = None
    reading: KeptReading | None = None
    settled: frozenset[str] = field(default_factory=trusted)

    def _summary(self) -> SummaryText:
        facts = self.facts if self.doubts or self.error else self.facts | {"Doubts": "none"}
        tables = [TextTable.of_lines("Input", facts)] if facts else []
        if len(self.features):
            styles = {"units": "", "gaps": ".1%", "mean": ".5g", "deviation": ".4g"}
            cells = {name: formatted(column, styles[str(name)]) for name, column in self.features.items()}
            title = "Features" if len(self.features) < MOST_SHOWN else f"Features: the first {MOST_SHOWN}"
            tables.append(TextTable(title, pd.DataFrame(cells, self.features.index)))
        if self.left_out:
            tables.append(TextTable.of_lines("Left out", self.left_out))
        if self.error:
            tables.append(TextTable.of_lines("Cannot be fitted", {"Error": self.error}))
        for found in self.doubts:
            lines = {"Trusted": found.text} if found.name in self.settled else {"Stops a fit": str(found)}
            tables.append(TextTable.of_lines(f"Doubt: {found.name}", lines))
        return SummaryText.of(tables, self.warnings, 0)

    def __repr__(self) -> str:
        return str.__str__(self._summary())

    def _repr_html_(self) -> str:
        return self._summary()._repr_html_()


@with_reading_options
def inspect(
    X: Any,
    *,
    dim: Dims = None,
    sample_weight: Any = None,
    preprocess: Any = None,
    storage_options: dict[str, Any] | None = None,
    **options: Any,
) -> Inspection:
    """Show how an input will be read, from one pass over it. Doubts are listed, and none is raised.

    Parameters
    ----------
    X : array, DataFrame, xarray object, AnnData or path
        Samples by features, of any size.
    dim : str or list of str, optional
        The sample dimensions, as for a model.
    sample_weight : array with one value for each sample, optional
        Or the name of the column that holds them.
    preprocess : str or list of str, optional
        Steps such as "log", as for a model. What is told of the values is then of their results.
    storage_options : dict, optional
        Passed to fsspec.
    **options

    Returns
    -------
    Inspection
        It prints the samples, features, labels, units, gaps, what is left out, and every doubt.

    Raises
    ------
    FileNotFoundError, ValueError, TypeError
        If the input cannot be opened at all.

    Examples
    --------
    >>> import numpy as np
    >>> import scalable_fa as sfa
    >>> found = sfa.inspect(np.random.default_rng(0).normal(size=(100, 3)))
    >>> found.n_samples, found.n_features, found.doubts
    (100, 3, [])
    """
    with collecting() as doubts, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        try:
            found = _with_text_as_labels(
                X, _FirstPassOnly(1, dim=dim, preprocess=preprocess), sample_weight, storage_options, Reading(**options)
            )
        except (ValueError, TypeError) as error:
            if not doubts:
                raise
            found = Inspection(np.nan, 0, {}, pd.DataFrame(), {}, [], [], str(error))  # a doubt may be its cause
    texts = [str(warning.message) for warning in warned if issubclass(warning.category, UserWarning)]
    distinct = {(doubt.name, doubt.text): doubt for doubt in doubts}
    return replace(found, doubts=list(distinct.values()), warnings=list(dict.fromkeys(texts)))


def _with_text_as_labels(
    X: Any, model: _FirstPassOnly, sample_weight: Any, storage_options: dict[str, Any] | None, reading: Reading
) -> Inspection:
    """The inspection of an input. Columns that are not numbers stop a fit, and the rest is described without them."""
    errors: list[NonNumericError] = []
    index = list(reading.index)
    while True:
        try:
            opened = open_data(X, storage_options=storage_options, **replace(reading, index=tuple(index)).given)
            data, weights = split_off_weights(opened, sample_weight)
            table = open_table(data, model.dim)
            break
        except (ValueError, TypeError) as error:
            if not isinstance(error, NonNumericError) or set(error.columns) <= set(index):
                raise (errors[0] if errors else error) from None
            errors.append(error)
            index += error.columns
    found = _inspected(data, table, model, weights)
    if not errors:
        return found
    flags = " ".join(f"--index {name!r}" for name in index)
    return replace(found, error=f"{errors[0]} What is shown here is the table with index={index!r} ({flags}).")


@dataclass(frozen=True)
class _MomentsOnly(Problem):
    """A problem that asks for each feature's own moments, which takes memory in proportion to the features."""

    def routes(self, shape: Shape) -> list[Route]:
        return [Marginals.route(shape)]

    def gap_routes(self, shape: Shape, missing: str) -> list[Route]:
        return []

    def solve(self, first: FirstPass, passes: Passes | None) -> Solution[None]:
        return Solution(None, first.features.correlation(), first, "none", 0, True)


class _FirstPassOnly(PCA):
    """A PCA that ends after its first pass, and so meets the doubts of any fit by the same steps."""

    moments_: Moments

    def _problem(self, stopping: Stopping) -> Any:
        return _MomentsOnly(1, stopping)

    def _results(
        self, problem: Problem, solution: Any, layout: Layout, period: Any = None
    ) -> tuple[Fitted, list[Note]]:
        return {"moments_": solution.first.observed}, solution.first.notes


def _inspected(data: Any, table: Table, model: _FirstPassOnly, weights: Any) -> Inspection:
    layout = table.layout
    moments = None
    error = None
    try:
        table = table.with_sizes()
        moments = model.fit(table, sample_weight=weights).moments_
    except ValueError as found:
        error = str(found)
    size = table.matrix.shape[0]
    facts = _facts(table, moments)
    left_out = _left_out(data, table, moments)
    return Inspection(size, layout.width, facts, _features(table, moments), left_out, [], [], error, layout.reading)


def _facts(table: Table, moments: Moments | None) -> dict[str, str]:
    layout = table.layout
    samples = f"{table.matrix.shape[0]:,}"
    features = f"{layout.width:,}"
    labels = table.label_names()
    if layout.kind != "array":
        samples += f", along {_sizes(layout.sample_dims, table.matrix.sample_shape)}"
        features += f", in {len(layout.fields):,} variable(s)"
        labels = [name for name, item in table.sample_coords().items() if item.ndim]
    facts = {"Samples": samples, "Features": features, "Labels of samples": listing(labels) or "none"}
    if period := period_of(table):
        facts["Period"] = f"{period.first} to {period.last}"
    scalars = {name: item for name, item in layout.coords.variables.items() if not item.ndim}
    if fixed := [f"{name}={item.values}" for name, item in scalars.items() if not is_grid_mapping(name, item)]:
        facts["Taken at"] = ", ".join(fixed)
    if moments is not None:
        holes = moments.holes[moments.seen]
        share = holes.sum() / (moments.size * len(holes))
        gaps = f"{int(holes.sum()):,} ({share:.2%} of the values), in {np.count_nonzero(holes):,} feature(s)"
        facts["Gaps"] = gaps if holes.any() else "none"
        if constant := _named(layout, np.flatnonzero(moments.seen & (moments.squares == 0))):
            facts["Constant"] = constant
    kept = layout.reading or KeptReading()
    if kept.given:
        facts["Options"] = ", ".join(f"{name}={value!r}" for name, value in kept.given.items())
    if kept.categories:
        facts["Counted as ranks"] = listing(kept.categories)
    return facts


def _sizes(dims: Sequence[Any], shape: Sequence[int]) -> str:
    return " x ".join(f"{dim} ({size:,})" for dim, size in zip(dims, shape, strict=True))


def _named(layout: Layout, columns: Array) -> str:
    """How many features these are, and the names of the first; or nothing if there are none."""
    first = [layout.name_of(int(column)) for column in columns[:3]]
    return f"{len(columns):,} feature(s), such as {', '.join(first)}" if first else ""


def _features(table: Table, moments: Moments | None) -> pd.DataFrame:
    """A row for each of the first columns of a table or matrix, or for each of the first variables of any other."""
    if moments is None:
        return pd.DataFrame()
    layout = table.layout
    groups: list[tuple[str, str | None, slice]]
    if layout.kind == "array":
        groups = [(layout.name_of(at), None, slice(at, at + 1)) for at in range(min(layout.width, MOST_SHOWN))]
    else:
        groups = [
            (f"{item.name or 'values'} {_sizes(item.dims, item.shape)}".strip(), item.units, span)
            for item, span in islice(layout.spans(), MOST_SHOWN)
        ]
    rows = [(units or "", *_pooled(moments, span)) for _, units, span in groups]
    found = pd.DataFrame(rows, [name for name, _, _ in groups], ["units", "gaps", "mean", "deviation"])
    return found if any(found["units"]) else found.drop(columns="units")


def _pooled(moments: Moments, span: slice) -> tuple[float, float, float]:
    """Of those among some features that have values: the share of gaps, the mean, and the deviation from their own."""
    seen = moments.seen[span]
    if not seen.any():
        return 1.0, np.nan, np.nan
    count = moments.count[span][seen]
    gaps = moments.holes[span][seen].mean() / moments.size
    variance = moments.squares[span][seen].sum() / count.sum()
    return gaps, np.average(moments.mean[span][seen], weights=count), np.sqrt(variance)


def _left_out(data: Any, table: Table, moments: Moments | None) -> dict[str, str]:
    layout = table.layout
    left_out = {}
    if isinstance(data, xr.Dataset):
        fitted = {item.name for item in layout.fields}
        measured = set(measurements(data))
        causes: dict[str, list[Any]] = {}
        for name in (name for name in data.data_vars if name not in fitted):
            causes.setdefault(_cause(data.variables[name], name in measured, layout), []).append(name)
        left_out = {cause: f"{len(names):,} variable(s): {listing(names)}" for cause, names in causes.items()}
    if moments is not None:
        if empty := _named(layout, np.flatnonzero(~moments.seen)):
            left_out["Always missing"] = empty
        if rows := table.matrix.shape[0] - moments.size:
            left_out["Empty samples"] = f"{rows:,}, with no values or no weight"
    return left_out


def _cause(variable: xr.Variable, is_measured: bool, layout: Layout) -> str:
    """Why a variable of a Dataset is not fitted."""
    if not is_measured:
        return "Flags, ancillary"
    if variable.dtype.kind not in "biuf":
        return "Not numbers"
    return "Dates" if set(layout.sample_dims) <= set(variable.dims) else "Not along samples"
