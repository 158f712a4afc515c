"""A model's components in every resample: from moments of groups of rows, from the N x N matrix, or by refitting."""

from __future__ import annotations

import math
import warnings
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
from sklearn.base import clone

from scalable_fa.algebra.moments.features import safe_divide
from scalable_fa.algebra.rows.panel import Scaling
from scalable_fa.algebra.statistics.bootstrap import Draws, GroupProducts, resampled_moments
from scalable_fa.algebra.types import Array
from scalable_fa.data.summary import Summary
from scalable_fa.engine.budget import MIB
from scalable_fa.engine.matrix import Part
from scalable_fa.engine.system.doubts import trusting
from scalable_fa.engine.system.quiet import ignoring
from scalable_fa.models.core.doubts import OF_VALUES
from scalable_fa.models.core.fit import Input, is_polychoric, lacked_values
from scalable_fa.models.factor_analysis import FactorAnalysis
from scalable_fa.models.factor_model import FactorModel
from scalable_fa.models.linear import Linear
from scalable_fa.solvers.bootstrap import groups_route, inner_route, resampled_spectra
from scalable_fa.solvers.first_pass.findings import FirstPass, TooFewRowsError
from scalable_fa.solvers.first_pass.forms import SnapshotMethod
from scalable_fa.solvers.passes import Passes
from scalable_fa.solvers.plan.precision import use_float32
from scalable_fa.solvers.plan.route import Route

WIDEST_SPREAD = 1e8  # of the components' variances; sums of products resolve no more
QUICK_REFITS_TO = 32 * MIB  # of input
WEIGHTS_A_CHUNK = 2**22


@dataclass(frozen=True)
class Resample:
    """The unrotated result for one resample, over the model's `modelled_features`, in the model's units.

    `loadings` (L, D) are those of components with unit variance, `deviation` (D) is each feature's, and `explained` is
    the share of the variance that the components have together.
    """

    loadings: Array
    deviation: Array
    explained: float

    @classmethod
    def of(cls, fitted: Linear, columns: Array) -> Resample:
        """From an unrotated model. A feature that it has not seen has loadings of zero."""
        loadings = np.nan_to_num(fitted._unit_loadings()[0][:, columns])
        deviation = np.nan_to_num(np.sqrt(fitted.feature_variance_[columns]))
        return cls(loadings, deviation, float(fitted.explained_variance_ratio_.sum()))


def resamples_of(model: Linear, data: Input, draws: Draws, held: int) -> Generator[Resample, None, None]:
    """The result for each row of `draws.counts`, in the quickest way that is exact. The caller has `held` bytes."""
    obstacle = _obstacle(model)
    for route in [] if obstacle else _routes(model, data, draws, held):
        with ExitStack() as stack:
            try:
                passes = stack.enter_context(data.passes([route]))
            except MemoryError:
                obstacle = "The memory budget is too small to share work between resamples"
                continue
            method = _by_inner_products if isinstance(route.form, SnapshotMethod) else _by_moments
            yield from method(model, passes, draws)
            return
    if data.table.matrix.stored_bytes > QUICK_REFITS_TO:
        obstacle = obstacle or "The data is wide, and each resample has its own scales"
        warnings.warn(f"{obstacle}, so each of the {len(draws.counts) - 1} resamples takes a whole fit.", stacklevel=3)
    yield from _by_refitting(model, data, draws)


def _obstacle(model: Linear) -> str:
    """Why no sums of the data would serve every resample; empty if some would."""
    if is_polychoric(model):
        return "The correlations are polychoric"
    if model.missing == "marginalize" and lacked_values(model):
        return "The data has gaps"
    if model._fitted_attributes()["bayesian_"]:
        return "The model has a prior"
    if not isinstance(model, FactorAnalysis) and _spread(model) > WIDEST_SPREAD:
        return "The variances span many decades"
    return ""


def _spread(model: Linear) -> float:
    """The variance in the model's strongest direction over that in its weakest."""
    loadings = np.nan_to_num(model._unit_loadings()[0])
    variances = np.linalg.eigvalsh(loadings @ loadings.T)
    return float(variances[-1] / variances[0]) if variances[0] > 0 else math.inf


def _has_own_scales(model: Linear) -> bool:
    """Whether each resample scales the features by its own deviations."""
    return isinstance(model, FactorAnalysis) or bool(model.standardize)


def _float32_serves(model: Linear, passes: Passes) -> bool:
    """Whether float32 has the range for the features' products, and its rounding is far below every component."""
    if _has_own_scales(model):
        return False
    variance = safe_divide(model.feature_variance_, model.feature_weights_**2)
    return use_float32(passes.matrix, variance[variance > 0] ** -0.5, _spread(model), covariance=True)


def _routes(model: Linear, data: Input, draws: Draws, held: int) -> list[Route]:
    rows, width = data.shape
    routes = [groups_route(width, draws.n_groups, held)] if rows >= width else []
    if not _has_own_scales(model) and rows < 4 * width:
        routes.append(inner_route(data.shape, model.n_components_, len(draws.counts) - 1, held))
    return routes


def _draft(model: Linear) -> Any:
    """An unfitted model like this one, with its size and feature weights, for rows that are anomalies already."""
    settings = {"n_components": model.n_components_, "feature_weights": model.feature_weights_, "solver": "auto"}
    settings |= {"rotation": None, "climatology": None, "detrend": False, "base_period": None, "weighting": "frequency"}
    settings |= {"correlation": "polychoric"} if is_polychoric(model) else {}  # which a Summary may have settled
    return clone(model).set_params(**settings)


def _fitted(draft: Any, columns: Array, X: Any, **options: Any) -> Resample:
    """One resample's fit. Its warnings would only repeat the model's, or be about that one draw."""
    with ignoring():
        try:
            return Resample.of(draft.fit(X, **options), columns)
        except TooFewRowsError:
            return Resample(np.zeros((0, len(columns))), np.zeros(len(columns)), 0.0)


def _by_moments(model: Linear, passes: Passes, draws: Draws) -> Iterator[Resample]:
    present = np.flatnonzero(~np.isnan(model.mean_))
    scaling = Scaling(present, present, model.mean_[present], np.ones(len(present)), model.missing)
    kernel = GroupProducts(draws, scaling, np.float32 if _float32_serves(model, passes) else np.float64)
    sums = passes.blocks.reduce(kernel, passes.route.needs[0], "moments of groups")
    columns = np.flatnonzero(model.modelled_features())
    draft = _draft(model)
    for moments in resampled_moments(sums, draws, scaling, model.n_features_in_):
        yield _fitted(draft, columns, Summary(moments, model.layout_, passes.epsilon))


def _by_inner_products(model: Linear, passes: Passes, draws: Draws) -> Iterator[Resample]:
    first = FirstPass.of_rows(passes, _draft(model)._treatment(model.layout_))
    scaling = first.features.isotropic()
    if first.features.gaps or not np.array_equal(scaling.columns, np.flatnonzero(model.modelled_features())):
        raise ValueError("X has other gaps than the data of the model's fit. Pass the data that was fitted.")
    unit = first.features.gain[scaling.columns[0]] / scaling.gain[0]
    deviation = np.sqrt(first.variance(scaling)) * unit
    for spectrum, weight in resampled_spectra(first, passes, scaling, draws, model.n_components_, _spread(model)):
        if isinstance(model, FactorModel) and len(spectrum.values):
            loadings = spectrum.isotropic()[0].T
            explained = float(np.vdot(loadings, loadings))
        else:
            loadings = spectrum.vectors * np.sqrt(spectrum.values * weight / max(weight - 1, 1e-9))[:, None]
            explained = float(spectrum.values.sum())
        loadings *= unit
        yield Resample(loadings, deviation, explained / (spectrum.total or 1))


def _by_refitting(model: Linear, data: Input, draws: Draws) -> Iterator[Resample]:
    matrix = data.table.matrix
    layout = replace(model.layout_, sample_dims=data.table.layout.sample_dims)
    columns = np.flatnonzero(model.modelled_features())
    draft = _draft(model)
    start = {"start_from": model} if isinstance(model, FactorModel) else {}
    for number in range(len(draws.counts)):
        weights = _row_weights(draws, number, matrix.weights, matrix.in_memory)
        table = replace(data.table, matrix=replace(matrix, weights=weights), layout=layout)
        with model._trusting(), trusting(OF_VALUES):  # the model's own fit has seen these rows
            resample = _fitted(draft, columns, table, **start)
        yield resample


def _row_weights(draws: Draws, resample: int, given: Part | None, in_memory: bool) -> Part:
    """The weights of the rows in one resample. They are lazy where there are many."""
    size = math.prod(draws.shape)
    axes = tuple(range(len(draws.shape)))
    if in_memory or size <= WEIGHTS_A_CHUNK:
        weights = None if given is None else np.asarray(given.as_dask(tuple((n,) for n in draws.shape)), float).ravel()
        return Part(draws.weights(resample, np.arange(size), weights).reshape(draws.shape), axes, in_memory=True)
    index = da.arange(size, chunks=WEIGHTS_A_CHUNK).reshape(draws.shape)
    lazy = None if given is None else given.as_dask(index.chunks).rechunk(index.chunks)
    return Part(da.map_blocks(draws.weights, resample, index, lazy, dtype=float), axes)
