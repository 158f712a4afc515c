"""Confidence intervals for a fitted model's components and their shares of the variance, by resampling rows."""

from __future__ import annotations

import warnings
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.optimize
import xarray as xr

from scalable_fa.algebra.moments.features import Treatment, safe_divide
from scalable_fa.algebra.moments.memory import CURVES, Memory
from scalable_fa.algebra.rotation.descent import nearest_orthogonal
from scalable_fa.algebra.rotation.methods import find_rotation
from scalable_fa.algebra.statistics.autocorrelation import block_length
from scalable_fa.algebra.statistics.bootstrap import QUANTILES, Draws, Tails, count_runs, seam_factor, share_quantiles
from scalable_fa.algebra.types import Array
from scalable_fa.data.summary import Summary
from scalable_fa.data.time.times import time_axis
from scalable_fa.engine.budget.resources import require_memory
from scalable_fa.engine.budget.sizes import MOST_RESAMPLES, check_fits
from scalable_fa.models.core.checks import check_choice, check_count, generator_of
from scalable_fa.models.core.fit import Input
from scalable_fa.models.factor_analysis import FactorAnalysis
from scalable_fa.models.factor_model import FactorModel
from scalable_fa.models.linear import Linear
from scalable_fa.models.mixins.rotation import aim_of
from scalable_fa.models.results.quantities import described, quantity_of
from scalable_fa.operations.resamples import Resample, resamples_of
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.first_pass.forms import Marginals

MOST_GROUPS = 200  # that are drawn from tall data
FEWEST_RUNS = 4
SAME_COMPONENT = 0.9  # the congruence below which the data's component is not the model's
SAME_SHARE = 0.01  # the relative difference beyond which its share of the variance is not


def bootstrap(
    model: Any,
    X: Any,
    n_resamples: int = 200,
    block: int | str = "auto",
    *,
    sample_weight: Any = None,
    random_state: Any = 0,
) -> xr.Dataset:
    """Give 95% intervals for a model's components and their shares of the variance, by resampling its data.

    Each resample is fitted and rotated as the model was, starting from the model's own rotation, and its components
    take the model's order and signs. The intervals are percentiles, moved to undo the bias of resamples. The means that
    fill gaps under `missing="mean"`, and any climatology or trend, are held fixed.

    Complete tall data is read once. Complete wide data takes about ten fits, for PCA and PPCA without `standardize`.
    Anything else takes a fit for each resample.

    Parameters
    ----------
    model : fitted PCA, PPCA or FactorAnalysis
    X : array, DataFrame, xarray object or path
        The data that it was fitted to.
    n_resamples : int, default 200
    block : int or "auto", default "auto"
        The length of the runs of rows, along time, that are drawn. "auto" takes it from the memory that the fit found
        in the rows, and is 1 where they show none. The result's attribute `block` gives it.
    sample_weight : array with one value for each sample, optional
        That of the fit.
    random_state : int, NumPy generator or None, default 0

    Returns
    -------
    Dataset
        `explained_variance_ratio` and `components`, along `quantile` (0.025, 0.5 and 0.975) and `component`. The
        middle share is corrected for bias, and the middle component is the estimate itself. After a fit to several
        variables, each has its own components, such as `components_sst`.

    Examples
    --------
    >>> import numpy as np, scalable_fa as sfa
    >>> X = np.random.default_rng(0).normal(size=(500, 4)) * [5, 2, 1, 1]
    >>> sfa.bootstrap(sfa.PCA(2).fit(X), X).components.shape
    (3, 2, 4)
    """
    _check(model, X, n_resamples, block)
    data = Input.of(*model._match_weighted(X, sample_weight))
    # A resample's weights are frequencies, so sampling weights are given the scale that they had in the fit.
    matrix = replace(data.table.matrix, weight_scale=model._fitted_attributes().get("weight_scale_", 1))
    data = replace(data, table=replace(data.table, matrix=matrix))
    held = 8 * (Tails.depth(n_resamples) + 12) * model.components_.size
    require_memory(held, f"Keeping the extremes of {n_resamples} resamples", "Ask for fewer, or keep fewer components")
    length, widening = _chosen_block(model, data) if isinstance(block, str) else (int(block), 1.0)
    draws = _draws(data, n_resamples, length, random_state)
    ratios = np.empty((n_resamples, model.n_components_))
    lasts = np.empty(n_resamples)
    with closing(resamples_of(model, data, draws, held)) as resamples:
        estimate = next(resamples)
        aligner = _Aligner.of(model, estimate)
        components, ratio = aligner.checked(estimate)
        tails = Tails(components, n_resamples)
        for number, resample in enumerate(resamples):
            aligned, ratios[number] = aligner(resample)
            lasts[number] = _last_share(model, resample)
            tails.add(aligned)
    quantiles = np.tile(model.components_.astype(float), (len(QUANTILES), 1, 1))
    quantiles[..., model.modelled_features()] = tails.quantiles(draws.n_groups, widening)
    shares = share_quantiles(ratio, ratios, draws.n_groups, widening)
    if model.is_rotated:
        # A rotation shares out the variance, so no mode has less than the last principal axis, unless it is oblique.
        floor = share_quantiles(np.asarray(_last_share(model, estimate)), lasts, draws.n_groups, widening)[0]
        shares = np.maximum(shares, np.minimum(floor, np.minimum(ratio, ratios.min(axis=0))))
    result = _labelled(model, shares, quantiles)
    return result.assign_attrs(model=type(model).__name__, n_resamples=int(n_resamples), block=length)


def _check(model: Any, X: Any, n_resamples: Any, block: Any) -> None:
    if not isinstance(model, Linear):
        raise TypeError(f"bootstrap takes a fitted PCA, PPCA or FactorAnalysis, not {type(model).__name__}.")
    model._require_fit()
    if hasattr(model, "transition_"):
        raise ValueError(
            "Resampled rows are no series, so a model with dynamics cannot be fitted to them. For intervals of the "
            "patterns, bootstrap a fit with dynamics=0: its blocks allow for the rows' memory."
        )
    if isinstance(X, Summary):
        raise TypeError("A Summary has no rows to resample. Pass the data itself.")
    check_count("n_resamples", n_resamples, MOST_RESAMPLES)
    if isinstance(block, str):
        check_choice("block", block, ("auto",))
    else:
        check_count("block", block)
    if n_resamples < 2:
        raise ValueError("n_resamples must be at least 2, and a 95% interval needs 39 or more.")


def _chosen_block(model: Linear, data: Input) -> tuple[int, float]:
    """The length of the runs that the rows' memory calls for, and the factor for what runs of that length miss."""
    memory = _memory_in(model, data) if model.memory_ == {} else model._memory()
    curves = [memory.autocorrelation(curve) for curve in CURVES]
    steps = data.table.matrix.sample_shape[time_axis(data.table)]
    length = min(max(block_length(curve, data.shape[0]) for curve in curves), steps)
    return length, 1.0 if length == steps else seam_factor(memory.autocorrelation(), length)


def _memory_in(model: Linear, data: Input) -> Memory:
    """The rows' memory from a pass of its own, for a model of a release that did not estimate it."""
    with data.passes([Marginals.route(data.shape)]) as passes:
        return FirstPass.of_rows(passes, Treatment(model.feature_weights_)).moments.memory or Memory()


def _last_share(model: Linear, resample: Resample) -> float:
    """The share of the variance along the last principal axis of a resample's components."""
    loadings = _comparable(model, resample.loadings, resample.deviation)
    variances = np.linalg.eigvalsh(loadings @ loadings.T)
    return float(variances[0] * resample.explained / (variances.sum() or 1))


def _draws(data: Input, n_resamples: int, block: int, random_state: Any) -> Draws:
    """The resamples. They depend on the shape of the data, and not on its chunks or on the budget."""
    shape = data.table.matrix.sample_shape
    axis = time_axis(data.table)
    runs = count_runs(shape, axis, block)
    if runs < FEWEST_RUNS:
        raise ValueError(
            f"block={block} cuts the {data.shape[0]} samples into only {runs} run(s), which is too few to resample. "
            "Choose a block that leaves 20 or more."
        )
    groups = min(runs, MOST_GROUPS) if data.shape[0] >= data.shape[1] else runs
    check_fits(16 * groups * n_resamples, f"Drawing {n_resamples} resamples", "Ask for fewer")
    return Draws.of(shape, axis, int(block), groups, n_resamples, generator_of(random_state))


@dataclass(frozen=True)
class _Aligner:
    """The way from a resample to components that compare with the model's, whose unit directions are `reference`.

    If the model is rotated, `turn` is the rotation of the data's own standardised loadings, `unrotated` (D, L).
    """

    model: Linear
    reference: Array
    unrotated: Array | None = None
    turn: Array | None = None

    @classmethod
    def of(cls, model: Linear, estimate: Resample) -> _Aligner:
        columns = model.modelled_features()
        loadings = _comparable(model, model.components_[:, columns], np.sqrt(model.feature_variance_[columns]))
        aligner = cls(model, safe_divide(loadings, np.linalg.norm(loadings, axis=1, keepdims=True)))
        if not model.is_rotated:
            return aligner
        unrotated = safe_divide(estimate.loadings, estimate.deviation).T
        return replace(aligner, unrotated=unrotated, turn=aligner._rotation(unrotated))

    def __call__(self, resample: Resample) -> tuple[Array, Array]:
        """A resample's `components_` and `explained_variance_ratio_`."""
        return self._aligned(resample)[:2]

    def checked(self, estimate: Resample) -> tuple[Array, Array]:
        """The same for the data itself, which must give the model back."""
        components, ratio, congruence = self._aligned(estimate)
        expected = self.model.explained_variance_ratio_
        if (congruence < SAME_COMPONENT)[expected > 1e-6 * expected.max()].any():
            raise ValueError(
                "A fit to X does not give this model's components. Pass the data and sample_weight of its fit. If the "
                "model was made by with_prior, or by keep of other than the leading components, bootstrap "
                "the whole model and select from the result, with .sel(component=...)."
            )
        if not np.allclose(ratio, expected, rtol=SAME_SHARE, atol=1e-6 * expected.max()):
            warnings.warn(
                "A fit to X gives other shares of the variance than the model has, and the intervals are about that "
                "fit. Pass the data and sample_weight of the model's own fit.",
                stacklevel=3,
            )
        return components, ratio

    def _rotation(self, unrotated: Array) -> Array:
        """The rotation of standardised loadings. It starts from the data's own, once they are turned to face those."""
        aim = aim_of(self.model._fitted_attributes()).among(self.model.modelled_features())
        if self.unrotated is None or self.unrotated.shape != unrotated.shape:
            return find_rotation(unrotated, aim)[0]
        return find_rotation(unrotated, aim, nearest_orthogonal(unrotated.T @ self.unrotated) @ self.turn)[0]

    def _aligned(self, resample: Resample) -> tuple[Array, Array, Array]:
        model = self.model
        loadings = resample.loadings
        if len(loadings) < model.n_components_:
            raise ValueError(
                f"A resample has only {len(loadings)} of the model's {model.n_components_} components, as it holds "
                "about 63% of the distinct rows. Fit fewer components, or choose a shorter block."
            )
        covariance = np.eye(len(loadings))
        if model.is_rotated:
            turn = self._rotation(safe_divide(loadings, resample.deviation).T)
            loadings = turn.T @ loadings
            covariance = np.linalg.inv(turn.T @ turn)
        comparable = _comparable(model, loadings, resample.deviation)
        products = comparable @ comparable.T
        lengths = np.sqrt(products.diagonal())
        parts = (covariance * products).sum(axis=1)
        cosines = safe_divide(self.reference @ comparable.T, lengths)
        matched = scipy.optimize.linear_sum_assignment(np.abs(cosines), maximize=True)
        order = matched[1]
        factors = np.where(cosines[matched] < 0, -1.0, 1.0)
        if not (model.is_rotated or isinstance(model, FactorModel)):  # PCA's components have unit length
            factors = safe_divide(factors, lengths[order])
        ratio = safe_divide(parts[order] * resample.explained, np.asarray(parts.sum()))
        return loadings[order] * factors[:, None], ratio, np.abs(cosines[matched])


def _comparable(model: Linear, loadings: Array, deviation: Array) -> Array:
    """Loadings on the scale where the model measures variance, which for factor analysis is free of units."""
    return safe_divide(loadings, deviation) if isinstance(model, FactorAnalysis) else loadings


def _labelled(model: Linear, ratios: Array, components: Array) -> xr.Dataset:
    dims = ("quantile", "component")
    coords = {"quantile": list(QUANTILES), "component": np.arange(model.n_components_)}
    layout = model.layout_.avoiding({*dims, "components", "explained_variance_ratio"})
    layout = described(layout, model.scale_, quantity_of("components_", model._unit_powers()))
    maps = replace(layout, kind="dataset").label(components, dims)
    variables: dict[str, Any] = {
        f"components_{name}" if len(maps) > 1 else "components": item for name, item in maps.items()
    }
    variables["explained_variance_ratio"] = (dims, ratios, {"long_name": "share of the variance", "units": "1"})
    return xr.Dataset(variables, coords)
