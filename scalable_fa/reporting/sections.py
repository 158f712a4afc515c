"""Which figures and tables stand under each heading of a report."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, singledispatch
from typing import Any

from scalable_fa import plot
from scalable_fa.data.columns import split_off_weights
from scalable_fa.data.layout import Layout
from scalable_fa.data.pairs import FIELD_NAMES
from scalable_fa.models.core.estimator import fields_of
from scalable_fa.models.factor_analysis import FactorAnalysis
from scalable_fa.models.mixins.assess import assessment_or_reason
from scalable_fa.models.mixture import MixtureOfFactorAnalyzers
from scalable_fa.models.paired.estimators import Paired
from scalable_fa.models.results.tables import fit_table, reliability_tables
from scalable_fa.models.results.text_table import TextTable
from scalable_fa.plot.model_scores import independent_samples
from scalable_fa.reporting import figures, inputs, results

Sections = dict[str, list[Any]]


def sections(model: Any, X: Any, sample_weight: Any) -> Sections:
    """The results, which depend on the kind of model, and then the sections that every model has."""
    fields = fields_of(model)
    named = dict(zip(FIELD_NAMES if len(fields) > 1 else [""], fields, strict=True))
    gaps: list[TextTable] = []
    data: list[TextTable] = []
    for name, field in named.items():
        gaps += _of_field(name, [*inputs.coverage(field), *inputs.validation(field)])
        data += _of_field(name, inputs.data(field.layout_, field.mean_))
    return _results(model, X, sample_weight) | {
        "Diagnostics": [results.diagnostics(model, named), *figures.convergence(model)],
        "Gaps": gaps,
        "Data": data,
        "Parameters": [inputs.parameters(model)],
    }


def _of_field(name: str, tables: list[TextTable]) -> list[TextTable]:
    return [replace(table, title=f"{name}. {table.title}") for table in tables] if name else tables


def _has_maps(layout: Layout) -> bool:
    """Whether the features are the cells of maps, which are better seen than listed."""
    return any(sum(size > 1 for size in field.shape) > 1 for field in layout.fields)


@singledispatch
def _results(model: Any, X: Any, sample_weight: Any) -> Sections:
    """The results of a model with one list of components. Other kinds of model register their own below."""
    if X is not None:
        X, sample_weight = split_off_weights(X, sample_weight, model.layout_)
    assessment = None
    if isinstance(model, FactorAnalysis):  # whose summary, if it has one, spares a pass
        needs_rows = model.summary_ is None or model.non_normal_
        assessment = assessment_or_reason(model, X if needs_rows else None, sample_weight, "auto")
    n_effective = independent_samples(model, X)
    listed = [] if _has_maps(model.layout_) else [results.loadings(model)]
    return {
        "Components": [figures.spectrum(model, n_effective, assessment), *results.components(model, n_effective)],
        "Patterns": [*figures.patterns(model), *listed],
        "Fit": [] if assessment is None else _fit_tables(assessment),
        "Scores": figures.scores(model, X),
    }


def _fit_tables(assessment: Any) -> list[TextTable]:
    reliability = [replace(table, title=f"{table.title}.") for table in reliability_tables(assessment)]
    return [replace(fit_table(assessment), title="How well the factors fit."), *reliability]


@_results.register(MixtureOfFactorAnalyzers)
def _clusters(model: Any, X: Any, sample_weight: Any) -> Sections:
    if X is not None:
        X, _ = split_off_weights(X, sample_weight, model.layout_)
    means = [] if _has_maps(model.layout_) else [results.cluster_means(model)]
    return {
        "Clusters": [results.clusters(model)],
        "Patterns": [*figures.cluster_patterns(model), *means],
        "Scores": figures.scores(model, X, " Each row is placed by the factors of its likeliest cluster."),
    }


@_results.register(Paired)
def _modes(model: Any, X: Any, sample_weight: Any) -> Sections:
    spectrum = "canonical correlation" if model._is_whitened else "share of the squared covariance (SCF)"
    return {
        "Modes": [figures.picture(f"Each mode's {spectrum}.", partial(plot.scree, model)), results.modes(model)],
        "Patterns": figures.paired_patterns(model),
        "Scores": figures.paired_scores(model, X),
    }
