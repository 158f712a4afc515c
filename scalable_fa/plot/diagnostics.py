"""Plots of a fit as a whole: its spectrum, its loadings, its convergence, and the paired scores of two fields."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.pairs import FIELD_NAMES, pair_samples
from scalable_fa.data.table import open_table
from scalable_fa.models.core.checks import check_count
from scalable_fa.models.factor_analysis import FactorAnalysis
from scalable_fa.models.linear import Linear
from scalable_fa.models.mixins.assess import Assessment, assessment_or_reason
from scalable_fa.models.mixins.components import Decomposition
from scalable_fa.models.mixins.likelihood import Generative
from scalable_fa.models.paired.estimators import Paired
from scalable_fa.models.results.tables import strongest_loadings
from scalable_fa.plot.canvas import (
    INK,
    POSITIVE,
    add_colorbar,
    check_model,
    choose,
    diverging,
    literal,
    named_ticks,
    one_axes,
    reach,
    whole_ticks,
)
from scalable_fa.plot.model_scores import MAX_ROWS, independent_samples, labelled_scores, north_errors
from scalable_fa.plot.series import draw_series

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_MARKERS = 60


def scree(model: Any, X: Any = None, *, n_effective: Any = None, sample_weight: Any = None, ax: Any = None) -> Axes:
    """Each component's share of the variance; for MCA, of the squared covariance; for CCA, its correlation.

    An unrotated PCA gets North's error bars. Components whose bars overlap are not told apart by the data.
    A factor analysis shows instead all eigenvalues of its correlation matrix, with the line of parallel analysis.

    Parameters
    ----------
    model : fitted PCA, PPCA, FactorAnalysis, ICA, MCA or CCA
    X : anything that `transform` takes, optional
        The training data. The bars allow for the rows' memory without it, if the fit saw the rows.
        A factor analysis of data with gaps needs it for the eigenvalues.
    n_effective : float, or one for each component, optional
        In place of `X`, the number of independent samples behind the bars. By default the fit's own estimate.
    sample_weight : optional
        That of a factor analysis's fit, with `X`.
    ax : Axes or Figure, optional
        Where to draw. By default a new pyplot figure.

    Returns
    -------
    Axes
    """
    check_model(model, "scree", Decomposition | Paired, "PCA, PPCA, FactorAnalysis, ICA, MCA and CCA")
    if X is not None and n_effective is not None:
        raise ValueError("X and n_effective both set the number of independent samples. Give only one.")
    shares, quantity = model._strengths()
    errors = north_errors(model, independent_samples(model, X) if n_effective is None else n_effective)
    assessment = None
    if isinstance(model, FactorAnalysis):
        assessment = assessment_or_reason(model, X if model.summary_ is None else None, sample_weight)
    if isinstance(assessment, Assessment):
        return draw_eigenvalues(assessment, ax)
    ax, numbers = one_axes(ax), np.arange(len(shares))
    if assessment is not None:
        ax.set_title(textwrap.fill(f"No eigenvalues. {assessment}", 70), size="small", loc="left")
    style: dict[str, Any] = {"marker": "o", "markersize": 4} if len(shares) <= MOST_MARKERS else {}
    ax.plot(numbers, shares, color=INK, linewidth=1, **style)
    if errors is not None:
        bars: dict[str, Any] = {"capsize": 3, "errorevery": -(-len(shares) // MOST_MARKERS)}
        ax.errorbar(numbers, shares, 100 * errors, fmt="none", color=INK, label="North's error", **bars)
        ax.legend(frameon=False, loc="upper right")
    ax.set(xlabel=model._component_noun, ylabel=quantity)
    ax.set_ylim(bottom=min(0, shares.min()))
    whole_ticks(ax.xaxis)
    return ax


def draw_eigenvalues(assessment: Assessment, ax: Any = None) -> Axes:
    """The scree plot of a factor analysis. As many points are filled as it has factors."""
    values, threshold = assessment.eigenvalues()
    count = assessment.model.n_components_
    ax = one_axes(ax)
    marker = "o" if len(values) <= MOST_MARKERS else ""
    ax.plot(values, color=INK, linewidth=1, marker=marker, markersize=4, markerfacecolor="white")
    ax.plot(values[:count], "o", color=INK, markersize=4, label=f"factors fitted: {count}")
    label = f"parallel analysis suggests {(values > threshold).sum()}"
    ax.axhline(threshold, color="0.4", linewidth=1, linestyle="--", label=label)
    ax.legend(frameon=False, loc="upper right")
    matrix = "polychorics, weighted by information" if assessment.is_polychoric else "correlation matrix"
    ax.set(xlabel="component", ylabel=f"eigenvalue of the {matrix}")
    ax.set_ylim(bottom=0)
    whole_ticks(ax.xaxis)
    return ax


def loadings(model: Any, components: Any = None, *, max_features: int = 40, ax: Any = None) -> Axes:
    """A heat map of standardised loadings.

    Parameters
    ----------
    model : fitted PCA, PPCA or FactorAnalysis
    components : int or list of int, optional
        By default the first 20.
    max_features : int, default 40
        Of more features than this, those with the largest loadings are drawn.
    ax : Axes or Figure, optional
        Where to draw. By default a new pyplot figure.

    Returns
    -------
    Axes
    """
    check_model(model, "loadings", Linear, "PCA, PPCA and FactorAnalysis; use patterns")
    check_count("max_features", max_features)
    chosen = choose(components, model.n_components_, 20)
    table = strongest_loadings(model, max_features, max_features)[chosen]
    values, names = table.to_numpy(), [literal(name, 56) for name in table.index]
    width = 2.2 + 0.08 * max(map(len, names)) + 0.5 * min(len(chosen), 14)
    ax = one_axes(ax, (width, 1.5 + 0.2 * min(len(names), 60)))
    limit = max(1, reach(values))  # oblique loadings can pass 1
    image = ax.imshow(values, aspect="auto", interpolation="nearest", **diverging(limit))
    add_colorbar(ax, image, "standardised loading")
    if len(chosen) <= 12 and len(names) <= 60:
        _write_salient(ax, values, limit)
    step = -(-len(names) // 60)
    ax.set_yticks(range(0, len(names), step), names[::step], fontsize="small")
    named_ticks(ax.xaxis, len(chosen), lambda at: str(chosen[at]), 21)
    left_out = len(names) < np.isfinite(model.mean_).sum()
    ax.set(xlabel="component", ylabel=f"feature (the strongest {len(names)})" if left_out else "feature")
    return ax


def _write_salient(ax: Axes, values: Array, limit: float) -> None:
    """Print the loadings that are customarily interpreted: those of 0.3 or more."""
    for row, column in np.argwhere(np.abs(values) >= 0.3):
        value = values[row, column]
        colour = "white" if abs(value) > 0.6 * limit else "black"
        ax.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour, fontsize="x-small")


def convergence(model: Any, *, ax: Any = None) -> Axes:
    """The mean log-likelihood at each iteration.

    A fit under the prior climbs the variational bound instead, so that is the curve. A dashed line then marks
    `log_likelihood_`, which is the likelihood at the posterior mean.

    Parameters
    ----------
    model : fitted PPCA, FactorAnalysis or MixtureOfFactorAnalyzers
    ax : Axes or Figure, optional
        Where to draw. By default a new pyplot figure.

    Returns
    -------
    Axes
    """
    check_model(model, "convergence", Generative, "PPCA, FactorAnalysis and MixtureOfFactorAnalyzers")
    ax, count = one_axes(ax), len(model.history_)
    marker = "o" if count <= MOST_MARKERS else ""
    (curve,) = ax.plot(np.arange(1, count + 1), model.history_, color=INK, marker=marker, markersize=4)
    ax.set(xlabel="iteration", ylabel="log-likelihood per row")
    if climbed_bound(model):
        curve.set_label(f"variational bound: {model.history_[-1]:.6g}")
        label = f"log-likelihood at the posterior mean: {model.log_likelihood_:.6g}"
        ax.axhline(model.log_likelihood_, color="0.4", linewidth=1, linestyle="--", label=label)
        ax.set_ylabel("bound and log-likelihood per row")
        ax.legend(frameon=False, loc="best")
    ax.set_title(f"{'converged' if model.converged_ else 'not converged'} (solver: {model.solver_})", size="medium")
    ax.ticklabel_format(axis="y", useOffset=False)
    whole_ticks(ax.xaxis)
    return ax


def climbed_bound(model: Any) -> bool:
    """Whether a model's `history_` is the variational bound, and so does not end at its `log_likelihood_`."""
    return bool(vars(model).get("bayesian_"))


def paired_scores(
    model: Any, X: Any, Y: Any, components: Any = None, *, max_rows: int = MAX_ROWS, ax: Any = None
) -> Array:
    """Both fields' scores on each mode as series, standardised, over the samples that the fields share.

    With a `lag`, each score of the second field is drawn at the time of the first's that it goes with.

    Parameters
    ----------
    model : fitted MCA or CCA
    X, Y : array, DataFrame, xarray object or path
        The fields to score.
    components : int or list of int, optional
        By default the first four modes.
    max_rows : int
        Of longer lazy fields, only this many rows are read, in eight stretches from their start to their end.
    ax : Axes, array of Axes or Figure, optional
        As many Axes as there are panels, or an empty Figure to divide. By default a new pyplot figure.

    Returns
    -------
    array of Axes
    """
    check_model(model, "paired_scores", Paired, "MCA and CCA; use scores")
    chosen = choose(components, model.n_components_, 4)
    scores = [
        labelled_scores(model._for_scoring(field, data), data).drop_attrs(deep=False) / field._score_deviations()
        for field, data in zip(model.fields_, (X, Y), strict=True)
    ]
    axes = draw_series(model, _on_shared_samples(scores, model.lag), chosen, max_rows, ax, (INK, POSITIVE))
    later = f"{abs(model.lag)} step{'s' * (abs(model.lag) > 1)} {'later' if model.lag > 0 else 'earlier'}"
    names = [_field_label(letter, field) for letter, field in zip(FIELD_NAMES, model.fields_, strict=True)]
    names[1] += f", {later}" if model.lag else ""
    axes[0].legend(axes[0].lines[1:], names, ncols=2, loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    return axes


def _field_label(letter: str, field: Any) -> str:
    """A field's letter, with the names of its variables if it has any."""
    names = ", ".join(str(item.name) for item in field.layout_.fields if item.name is not None)
    return literal(f"{letter}: {names}") if names else letter


def _on_shared_samples(scores: list[xr.DataArray], lag: int) -> list[xr.DataArray]:
    """Two fields' scores, matched as in a fit, with the samples in the order of the first's."""
    shared = []
    first, second = (open_table(item.rename("scores"), item.dims[:-1]) for item in scores)
    for table in pair_samples(first, second, lag):
        assert table.labels is not None
        shared.append(table.labels["scores"].transpose(*table.layout.sample_dims, ...))
    return shared
