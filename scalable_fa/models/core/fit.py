"""The steps of a fit that lie between labelled data and the solvers, which know only column numbers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.moments.features import Treatment
from scalable_fa.algebra.moments.memory import Memory, SeriesSample
from scalable_fa.algebra.notes import FeatureError, Note
from scalable_fa.algebra.rows.baseline import Baseline, Design
from scalable_fa.algebra.rows.panel import BadValueError, Panel
from scalable_fa.algebra.rows.preprocessing import Steps
from scalable_fa.algebra.statistics.memory import component_inflations, estimate_memory
from scalable_fa.algebra.types import Array
from scalable_fa.data.columns import split_off_weights
from scalable_fa.data.integrity import check_integrity
from scalable_fa.data.layout import Layout
from scalable_fa.data.preprocessed import marked, preprocessed
from scalable_fa.data.summary import Summary
from scalable_fa.data.table import Dims, Table, open_table
from scalable_fa.data.time.seasons import period_of
from scalable_fa.data.time.times import Labels, Period, find_times, row_order
from scalable_fa.data.weights import with_sample_weight
from scalable_fa.engine.blocks import Tally
from scalable_fa.engine.budget.resources import Resources, give_back_memory, running_worker
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.engine.system.blas import blas_threads
from scalable_fa.models.core import anomalies
from scalable_fa.models.core.checks import check_limit, generator_of
from scalable_fa.solvers.first_pass.by_rows import SERIES, Folds, as_series, series_sample, survey_with
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.first_pass.forms import Covariance, UnmaskedCovariance
from scalable_fa.solvers.passes import Passes
from scalable_fa.solvers.plan.choice import Setting, choose
from scalable_fa.solvers.plan.route import Route, Shape
from scalable_fa.solvers.problem import Problem, Solution
from scalable_fa.solvers.routes import for_anomalies, for_mean_filling

Fitted: TypeAlias = dict[str, Any]  # fitted attributes by name
Saving: TypeAlias = AbstractContextManager[Checkpoint]  # a checkpoint that is not open yet

ONE_BLAS_THREAD_TO = 512  # features; on small matrices, NumPy's and SciPy's thread pools only get in each other's way
DOMINANT_SHARE = 0.95  # of the total variance
DOMINANT_RATIO = 100  # of the variance of one variable's features to that of the others'


@dataclass(frozen=True)
class Input:
    """A table that is ready to be read: its rows are counted, which may have cost a pass, and have their weights."""

    table: Table
    passes_spent: int

    @classmethod
    def of(cls, table: Table, sample_weight: Any) -> Input:
        """Count a table's rows and attach their weights. A first pass has its own checks of the values."""
        table = replace(table, matrix=replace(table.matrix, check=None))
        return cls(with_sample_weight(table.with_sizes(), sample_weight), 0 if table.sized else 1)

    @classmethod
    def open(cls, data: Any, dim: Dims, sample_weight: Any) -> Input:
        """Open data to fit. `sample_weight` may name one of its columns."""
        data, sample_weight = split_off_weights(data, sample_weight)
        return cls.of(open_table(data, dim), sample_weight)

    def preprocessed(self, steps: Steps, weights: Array) -> Input:
        """The input of a fit that has these steps and feature weights."""
        return replace(self, table=marked(preprocessed(self.table, steps, weights), steps))

    @property
    def shape(self) -> Shape:
        """Its rows and features."""
        return self.table.matrix.shape

    @cached_property
    def times(self) -> Labels | None:
        """The samples' times, if they have any."""
        return find_times(self.table)

    def notes(self) -> list[Note]:
        """What may be wrong with it, as far as its metadata tells. What would change the answer raises a doubt."""
        check_integrity(self.table)
        return [Note(text) for text in self.table.doubts]

    @contextmanager
    def passes(
        self,
        routes: list[Route],
        random_state: Any = 0,
        saving: Saving | None = None,
        layout: Layout | None = None,
        gap_routes: Sequence[Route] = (),
    ) -> Iterator[Passes]:
        """Passes by the first route that fits the budget. Whatever they hold is freed when the block ends.

        Errors name the features by `layout`, if the table's columns were matched to one. See `Setting` for
        `gap_routes`.
        """
        matrix = self.table.matrix
        # Within a task, rows in memory are fitted there and then: the cluster is busy with such tasks.
        resources = Resources.find(local=matrix.in_memory and running_worker() is not None)
        setting = Setting(matrix, resources, saving is not None, gap_routes)
        strategy = choose(routes, setting)
        if not self.table.judged_whole:  # an update has its own rules for rows that are still being written
            self.table.watch.start(matrix)
        tally = Tally(self.passes_spent, check_unchanged=self.table.watch.check)
        generator = generator_of(random_state)
        threads = blas_threads() if matrix.shape[1] <= ONE_BLAS_THREAD_TO else nullcontext()
        with saving or nullcontext(Checkpoint()) as checkpoint, threads, naming_features(layout or self.table.layout):
            begun = [route for route in routes if checkpoint.has(route.stage)]
            if begun and not checkpoint.has(strategy.route.stage):  # another budget or release chose another route
                with suppress(MemoryError):
                    strategy = choose(begun, setting)
            passes = Passes(setting, strategy, checkpoint, tally, generator, row_order(self.table, self.times))
            try:
                yield passes
            finally:
                passes.let_go()
                if not matrix.in_memory:  # what follows, such as writing scores, counts on the whole budget
                    give_back_memory()


@dataclass(frozen=True)
class Posed:
    """A fit that is ready to run: its parameters are checked and its input is open.

    Attributes
    ----------
    period : that of the rows, if they have times
    start_from : a fitted model to start from, or None
    """

    data: Input
    problem: Problem
    routes: list[Route]
    treatment: Treatment
    period: Period | None
    start_from: Any


@dataclass(frozen=True)
class Outcome:
    """A finished fit, before the model takes it on. `layout` names the features that the `notes` give by number."""

    fitted: Fitted
    notes: list[Note]
    layout: Layout
    passes: int


def read_summaries(
    table: Table, passes: Passes, treatment: Treatment, layout: Layout, folds: Folds | None = None
) -> list[Summary]:
    """Make one pass to the summary of a table's rows, or to one for each fold. `layout` labels their features."""
    period = period_of(table)
    design = treatment.design
    sample = series_sample(passes, treatment)
    parts, extras = survey_with(passes, treatment, {SERIES: sample}, folds)
    memory = _memory_of(sample, extras.get(SERIES), design, parts[0])
    summaries = []
    for found in parts:
        if design is not None:
            found = replace(found, moments=replace(found.moments, memory=memory))
        moments = replace(found if design is None else found.raw(), memory=memory)
        summary = Summary(moments, layout, passes.epsilon, period=period, sampling=treatment.sampling)
        summaries.append(summary if design is None else replace(summary, scheme=design.scheme, regressed=found))
    return summaries


def routes_for(problem: Problem, shape: Shape, treatment: Treatment) -> list[Route]:
    """A problem's routes, if data of this shape can be fitted at all."""
    rows, width = shape
    if rows == 1:
        raise ValueError("A fit needs at least 2 samples, but the input has only 1 sample.")
    check_limit(problem.n_components, min(rows, problem.most_components(width)), shape)
    routes = [for_anomalies(route, shape, treatment.design) for route in problem.routes(shape)]
    unmasked = int(np.count_nonzero(treatment.weights))
    if treatment.design is None and (problem.count or 0) < unmasked < width:
        narrow = [route for route in problem.routes((rows, unmasked)) if isinstance(route.form, Covariance)]
        routes = [*routes, *(UnmaskedCovariance.in_place_of(route, width) for route in narrow[:1])]
    return [for_mean_filling(route) if treatment.missing == "mean" else route for route in routes]


def _memory_of(sample: SeriesSample, picked: Panel | None, design: Design | None, found: Any) -> Memory | None:
    """The memory of a batch of rows, or of its anomalies from a baseline of its own. None if it is too short."""
    baseline = None
    if design is not None:
        if found.moments.size < 3 * design.size:
            return None
        baseline = Baseline(design, np.nan_to_num(found.coefficients(design).values, posinf=0, neginf=0))
    series = as_series(sample, picked, baseline)
    return estimate_memory(series) if series else None


@contextmanager
def naming_features(layout: Layout) -> Iterator[None]:
    """Put the features' names into errors that give column numbers."""
    try:
        yield
    except FeatureError as error:
        raise ValueError(error.args[0].worded(layout.name_of)) from None
    except BadValueError as error:
        if layout.kind == "array" and layout.column_labels() is None:
            raise
        kind, row, column, remedy = error.args
        raise BadValueError(kind, row, f"{column} ({layout.name_of(column)})", remedy) from None


def as_warnings(notes: Iterable[Note], layout: Layout) -> list[Warning]:
    """Notes with the features' names put in, each once."""
    categories = {
        note.worded(layout.name_of): ConvergenceWarning if note.about_convergence else UserWarning for note in notes
    }
    return [category(text) for text, category in categories.items()]


def dominant_variable(layout: Layout, problem: Problem, solution: Solution[Any], weights_given: bool) -> list[Note]:
    """A note if one of three or more variables, or named columns, holds nearly all the variance by its scale alone."""
    if solution.first.treatment.groups is not None or weights_given or not problem.depends_on_scale:
        return []
    columns = layout.column_labels()
    if layout.kind == "array" and columns is not None and columns.dtype.kind == "O":
        names = list(columns)
        sizes = [1] * len(names)
    else:
        names = [field.name for field in layout.fields]
        sizes = [field.size for field in layout.fields]
    if len(names) < 3:
        return []
    features = solution.first.features
    varying = features.varying
    owners = np.searchsorted(np.cumsum(sizes), varying, side="right")
    if len(np.unique(owners)) < 3:
        return []
    variance = (features.variance * features.gain**2)[varying]
    largest = int(np.bincount(owners, variance).argmax())
    own = variance[owners == largest]
    share = own.sum() / variance.sum()
    if share < DOMINANT_SHARE or own.mean() < DOMINANT_RATIO * variance[owners != largest].mean():
        return []
    text = (
        f"The variable {names[largest]!r} holds {share:.1%} of the variance, so the leading components describe "
        "little else. To give each the same say, pass standardize=True."
    )
    return [Note(text)]


def common_attributes(solution: Solution[Any], layout: Layout, period: Period | None = None) -> Fitted:
    """The fitted attributes that every model has. `period` is that of the rows, if they have times."""
    features = solution.first.features
    present = features.present
    moments = solution.first.moments
    return {
        "layout_": layout,
        "period_": period and [period.first, period.last],
        **anomalies.attributes(solution.first, period),
        "feature_weights_": features.weights,
        "n_features_in_": layout.width,
        "mean_": features.widen(features.mean[present], present),
        "scale_": features.widen(features.scale[present], present),
        "feature_variance_": features.widen((features.variance * features.gain**2)[present], present),
        "n_samples_": _as_count(moments.weight),
        "n_effective_": _as_count(moments.effective_rows()),
        "memory_": None if moments.memory in (None, Memory()) else _as_json(moments.memory),
        **({"weight_scale_": float(solution.first.weight_scale)} if solution.first.treatment.sampling else {}),
        "solver_": solution.solver,
        "n_iter_": max(1, int(solution.iterations)),
        "converged_": bool(solution.converged),
    }


def _as_count(rows: float) -> float:
    return int(rows) if float(rows).is_integer() else float(rows)


def _as_json(memory: Any) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(memory).items()}


def component_memory(fitted: Fitted, first: FirstPass) -> Fitted:
    """The independent rows behind each component's variance, if the rows show memory and are at hand."""
    memory = first.moments.memory
    if not memory or first.series is None or fitted["components_"].ndim != 2:
        return {}
    inflations = component_inflations(first.series, fitted["components_"] * first.features.gain, memory)
    return {"component_n_effective_": first.moments.counted_rows / inflations}


def common_notes(solution: Solution[Any], model_name: str) -> list[Note]:
    """What the first pass and the solver have to say."""
    notes = [*solution.first.notes, *solution.notes]
    if not solution.converged:
        text = (
            f"{model_name} had not converged after {solution.iterations} iterations of {solution.solver}. "
            "Raise max_iter or tol, or ask for fewer components."
        )
        notes.append(Note(text, about_convergence=True))
    return notes


def gap_attributes(solution: Solution[Any], bayesian: bool) -> Fitted:
    """The fitted attributes of a model that can marginalise gaps."""
    counts = solution.first.observed.count
    whole_numbers = (counts == np.round(counts)).all()
    return {"bayesian_": bayesian, "n_observed_": counts.astype(np.int64) if whole_numbers else counts}


def lacked_values(model: Any) -> bool:
    """Whether the rows that a model was fitted to had gaps in the features that it did not mask."""
    counts = model.n_observed_[~np.isnan(model.mean_)]
    return bool((counts < model.n_samples_ * (1 - 1e-9)).any())


def is_polychoric(model: Any) -> bool:
    """Whether a model was fitted to polychoric correlations."""
    return "polychoric_" in vars(model)


def likelihood_attributes(solution: Solution[Any], model: Factors) -> Fitted:
    """The fitted attributes of a model that was found by its likelihood. `model` is in its final units and basis."""
    assert solution.history is not None
    likelihood = solution.history[-1] if solution.likelihood is None else solution.likelihood
    fitted = gap_attributes(solution, model.uncertainty is not None) | {
        "history_": solution.history + solution.log_jacobian,
        "log_likelihood_": float(likelihood + solution.log_jacobian),
        "deviation_scale_": 1.0,
    }
    if model.uncertainty is not None:
        widen = partial(solution.first.features.widen, columns=solution.scaling.columns)
        clusters = slice(None) if len(model.weights) > 1 else 0
        fitted["loading_mean_"] = widen(model.loadings.mT[clusters])
        fitted["loading_covariance_"] = widen(model.uncertainty.covariance.transpose(1, 0, 2)[clusters])
    return fitted
