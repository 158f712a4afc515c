"""What every solver works from: `Passes` over the data, and the `FirstPass`'s findings."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from scalable_fa.algebra.moments.features import Features
from scalable_fa.algebra.moments.moments import ONE_ROW, Moments
from scalable_fa.algebra.moments.scatter import Scatter
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.baseline import Baseline
from scalable_fa.algebra.rows.panel import Scaling
from scalable_fa.algebra.spectrum import rounding_variance
from scalable_fa.algebra.types import Array
from scalable_fa.engine.blocks import Blocks, Tally
from scalable_fa.engine.budget.allotment import Allotment
from scalable_fa.engine.budget.schedule import Needs, Schedule
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.engine.matrix import Matrix
from scalable_fa.engine.transpose import turned, turned_back
from scalable_fa.solvers.first_pass import anomalies
from scalable_fa.solvers.first_pass.anomalies import Removal
from scalable_fa.solvers.first_pass.by_columns import InnerProducts, survey_columns
from scalable_fa.solvers.first_pass.by_rows import Kernel, Treatment, same_rows, survey, with_gaps_at_the_mean
from scalable_fa.solvers.plan.choice import Setting, Strategy, choose, follow
from scalable_fa.solvers.plan.costs import float32_products
from scalable_fa.solvers.plan.routes import Route, Shape

WEIGHTS_REMEDY = 'Scale them to sum to the number of samples, or pass weighting="sampling".'


class Passes:
    """The data of one fit and the means to go over it: blocks, route, checkpoint, seeds and a count of the passes.

    It is the only thing that changes during a fit. It knows no labels.
    """

    def __init__(
        self, setting: Setting, strategy: Strategy, checkpoint: Checkpoint, tally: Tally, generator: np.random.Generator
    ) -> None:
        self.matrix = setting.matrix
        self.strategy = strategy
        self.checkpoint = checkpoint
        self._setting = setting
        self._tally = tally
        self._generator = generator
        self._blocks: Blocks | None = None
        self._columns: list[Blocks] = []

    @property
    def route(self) -> Route:
        """The route that is being followed."""
        return self.strategy.route

    @property
    def blocks(self) -> Blocks:
        """The input in blocks of rows. Asking for them ends the passes by columns."""
        if self._blocks is None:
            rows = self.strategy.rows
            assert rows is not None
            if self.strategy.chained and self._columns:
                source = self._regrouped_rows(rows.schedules[0])
            else:
                self.let_go()
                (source,) = self._sources([self.matrix], rows)
            self._blocks = self._prepare(source, rows, self.route.needs)
        return self._blocks

    @property
    def columns(self) -> list[Blocks]:
        """Each part of the input, turned round, in blocks of features."""
        if not self._columns:
            assert self.strategy.columns is not None and self.route.across is not None
            sources = self._sources(turned(self.matrix), self.strategy.columns)
            self._columns = [self._prepare(source, self.strategy.columns, (self.route.across,)) for source in sources]
        return self._columns

    @property
    def shape(self) -> Shape:
        """The rows and columns of the input."""
        return self.matrix.shape

    @property
    def count(self) -> int:
        """The reads of the source so far."""
        return self._tally.passes

    @property
    def epsilon(self) -> float:
        """The precision that the rows are stored at."""
        return float(np.finfo(self.matrix.dtype).eps)

    @property
    def large_in_float32(self) -> bool:
        """Whether float32 holds the input, and products in it are worth their checks."""
        return float32_products(self.matrix, None)

    def seeded(self, purpose: int) -> np.random.Generator:
        """A stream of its own for each purpose, so that a stage restored from a checkpoint does not shift the others.

        The numbers are a stored format: 0 the sketch, 1 Krylov's start, 2 a sample of rows, 3 random starts, 4 runs
        of rows.
        """
        seeds: Any = self._generator.bit_generator.seed_seq
        return np.random.default_rng([purpose, *seeds.generate_state(2)])

    def allow_float32(self, scaling: Scaling) -> bool:
        """Whether sweeps may multiply in float32, which also needs values that it can square."""
        return self.large_in_float32 and bool((np.abs(np.log10(scaling.gain)) < 14).all())

    def fits(self, route: Route) -> bool:
        """Whether the budget allows a route."""
        try:
            self._follow(route)
        except MemoryError:
            return False
        return True

    def reroute(self, route: Route) -> None:
        """Change course after the first pass, if the budget allows. The copy of the input stays, if it can."""
        self.strategy = self._follow(route)
        blocks = self._blocks
        allotment = self.strategy.rows
        if blocks is None or allotment is None:
            return
        (schedule,) = allotment.schedules
        if blocks.copy is not None and allotment.room and schedule.chunks == blocks.schedule.chunks:
            blocks.copy.go_on(allotment.room.memory)
            self._blocks = replace(blocks, schedule=schedule)
            return
        if blocks.copy is not None:
            blocks.copy.close()
        self._blocks = self._prepare(replace(blocks, schedule=schedule, copy=None), allotment, route.needs)

    def subtract(self, baseline: Baseline | None) -> None:
        """Have the sweeps from here on see the rows less a baseline, or as they are. Any copy stays raw."""
        self._see(baseline=baseline)

    def reweight(self, scale: float) -> None:
        """Have the sweeps from here on see each row's weight multiplied by `scale`."""
        self._see(weight_scale=self.matrix.weight_scale * scale)

    def _see(self, **changes: Any) -> None:
        self.matrix = replace(self.matrix, **changes)
        self._setting = replace(self._setting, matrix=self.matrix)
        if self._blocks is not None:
            self._blocks = replace(self._blocks, matrix=replace(self._blocks.matrix, **changes))

    def let_go(self) -> None:
        """Drop every copy of the input."""
        self._blocks = None
        self._columns = []
        self._tally.free()

    def _sources(self, matrices: list[Matrix], allotment: Allotment) -> list[Blocks]:
        """Blocks of the input itself."""
        resources = self._setting.resources
        resources = allotment.leaves(resources) if allotment.regroups else resources  # for any later route
        total = sum(matrix.nbytes for matrix in matrices)
        return [
            Blocks(matrix, schedule, resources, self.checkpoint, self._tally, matrix.nbytes / total)
            for matrix, schedule in zip(matrices, allotment.schedules, strict=True)
        ]

    def _regrouped_rows(self, schedule: Schedule) -> Blocks:
        """Blocks of rows of the chunks that are held for the passes by columns."""
        matrix = turned_back(self.matrix, [blocks.matrix for blocks in self._columns])
        return replace(self._columns[0], matrix=matrix, schedule=schedule)

    def _prepare(self, blocks: Blocks, allotment: Allotment, needs: tuple[Needs, ...]) -> Blocks:
        blocks = blocks.prepared(allotment.regrouped_on_disk)
        if allotment.room is None or blocks.schedule.regroup:
            return blocks
        largest = max(needs, key=lambda need: need.statistic)
        return blocks.keeping(allotment.room, largest, self.strategy.waits_for_gaps and self.route.passes <= 2)

    def _follow(self, route: Route) -> Strategy:
        """The strategy for another route. It keeps to the blocks of a copy, unless others would allow more threads."""
        setting = replace(self._setting, gaps_possible=False)
        blocks = self._blocks
        before = self.strategy if blocks is None else replace(self.strategy, columns=None)
        if blocks is not None and not blocks.share:  # the rows have been regrouped
            setting = replace(setting, matrix=blocks.matrix, resources=blocks.resources)
        choose([route], setting)  # for its refusal
        free = follow(route, setting, before)
        if blocks is not None and blocks.copy is not None:
            with suppress(MemoryError):
                same = follow(route, setting, before, blocks.schedule)
                return max(same, free, key=lambda strategy: strategy.allotments[-1].threads)
        return free


def require_passes(passes: Passes | None) -> Passes:
    """The passes, for a solver that cannot work from moments alone."""
    if passes is None:
        raise ValueError(
            'This needs passes over the data, and a Summary has no rows. Use solver="auto" and bayesian="auto", or fit '
            "the data itself."
        )
    return passes


class TooFewRowsError(ValueError):
    """There is nothing to fit yet, though more rows could change that."""


@dataclass(frozen=True)
class FirstPass:
    """The moments of the data and what they settle about each feature, from its rows or from a `Summary`.

    Attributes
    ----------
    epsilon : the precision that the rows were stored at
    ridden : the rows that a kernel picked as it rode on the pass, if any
    growing : whether more rows may come, so that too few of them is no fault
    unfilled : where gaps count as means, the moments of the observed entries, without their scatter
    inner : the inner products of the rows, if the pass was by columns
    removal : what was taken from the rows, if all of this is of their anomalies. It keeps the weights as they were.
    weight_scale : what the rows' weights were multiplied by, if they are sampling weights
    """

    moments: Moments
    features: Features
    treatment: Treatment
    epsilon: float
    ridden: Any = None
    growing: bool = False
    unfilled: Moments | None = None
    inner: InnerProducts | None = None
    removal: Removal | None = None
    weight_scale: float = 1.0

    @classmethod
    def of_rows(cls, passes: Passes, treatment: Treatment, rider: Kernel | None = None) -> FirstPass:
        """Read the data once."""
        inner = None
        ridden = None
        removal = None
        if treatment.design is not None:
            passes.subtract(None)
            if passes.route.across:
                removal, moments, inner = anomalies.by_columns(passes, treatment)
            else:
                removal, moments, ridden = anomalies.by_rows(passes, treatment, rider)
        elif passes.route.across:
            read = partial(survey_columns, passes, treatment)
            moments, inner = passes.checkpoint.once(passes.route.stage, read, partial(same_rows, passes))
        elif rider is None:
            (moments,) = survey(passes, treatment)
        else:
            moments, ridden = survey(passes, treatment, rider)
        unfilled = None
        if treatment.missing == "mean" and moments.holes[moments.count > 0].any():
            unfilled = replace(moments, scatter=None)
            moments = with_gaps_at_the_mean(passes, treatment, moments)
        first = cls.of_moments(moments, treatment, passes.epsilon)
        if (scale := first.weight_scale) != 1:
            passes.reweight(scale)
            unfilled = unfilled and unfilled.reweighted(scale)
            inner = inner and inner.reweighted(scale)
            ridden = ridden and replace(ridden, weights=ridden.weights * scale)
        first = replace(first, unfilled=unfilled)
        features = first.features
        if moments.size == passes.shape[0] and not first.observed.holes[features.present].any():
            features = replace(features, missing="none")  # so that later passes do not look for gaps
        return replace(first, features=features, ridden=ridden, inner=inner, removal=removal)

    @classmethod
    def of_moments(cls, moments: Moments, treatment: Treatment, epsilon: float, growing: bool = False) -> FirstPass:
        """Settle the features, or raise if there is nothing to fit."""
        moments.check()
        scale = moments.kish_scale if treatment.sampling else 1.0
        moments = moments.reweighted(scale)
        if moments.size < 2:
            raise TooFewRowsError("A fit needs at least 2 samples, but the input has only 1 sample.")
        if moments.weight <= ONE_ROW:
            raise TooFewRowsError(
                f"A fit needs at least 2 samples, but the input has weights that sum to {moments.weight:g}, "
                f"and weights are frequencies. {WEIGHTS_REMEDY}"
            )
        features = Features.of(moments, treatment.weights, treatment.groups, treatment.missing, treatment.center)
        if not len(features.present):
            raise ValueError('No feature is left: each is masked, or has a gap and missing="drop_features" drops it.')
        if not len(features.varying) and treatment.design is not None:
            raise TooFewRowsError(
                f"The climatology and trend, with {treatment.design.size} number(s) for each feature, leave no "
                f"variance in these {moments.size} samples. Use a longer record, or larger groups."
            )
        if not len(features.varying):
            raise TooFewRowsError("Every feature is constant, so there is no variance to explain.")
        return cls(moments, features, treatment, epsilon, growing=growing, weight_scale=scale)

    @property
    def observed(self) -> Moments:
        """The moments of the entries that were read."""
        return self.unfilled or self.moments

    @property
    def baseline(self) -> Baseline | None:
        """What was taken from the rows, if anything."""
        return None if self.removal is None else self.removal.baseline

    @property
    def free_rows(self) -> int:
        """The most directions that the rows can span, once their mean or their baseline is taken from them."""
        size = self.moments.size
        if self.removal is None or self.moments.dropped or self.observed.holes[self.features.present].any():
            return size - 1 if self.treatment.center else size
        return size - self.removal.coefficients.rank

    @property
    def notes(self) -> list[Note]:
        """What the user should know about the data, whatever the model."""
        removal = self.removal
        notes = (removal.raw if removal else self.observed).notes(self.treatment.weights > 0, self.epsilon)
        notes += removal.notes(self.features.present) if removal else []
        return [*notes, *self._weight_notes(), *self._lone_notes(), *self._dropping_notes()]

    def _dropping_notes(self) -> list[Note]:
        moments = self.moments
        kept, dropped, noun = moments.size, moments.dropped, "rows"
        if self.treatment.missing == "drop_features":
            kept = len(self.features.present)
            dropped = int((moments.seen & (self.treatment.weights > 0)).sum()) - kept
            noun = "features"
        text = (
            f'missing="drop_{noun}" leaves only {kept:,} of the {kept + dropped:,} {noun}, which may not be typical. '
            'PPCA and FactorAnalysis use every observed entry with missing="marginalize".'
        )
        return [Note(text)] if dropped > kept else []

    def _weight_notes(self) -> list[Note]:
        weight = self.moments.weight
        text = (
            f"The sample weights sum to only {weight:.3g}, and weights are frequencies, so variances with ddof=1 are "
            f"{weight / (weight - 1):.3g} times those with ddof=0. {WEIGHTS_REMEDY}"
        )
        return [Note(text)] if weight < 2 else []

    def _lone_notes(self) -> list[Note]:
        present = self.features.present
        lone = present[self.observed.size - self.observed.holes[present] == 1]
        text = (
            f"{len(lone)} feature(s), such as {{feature}}, are observed only once and so pass "
            "for constants. Mask them with a feature weight of 0."
        )
        return [Note.about(lone, text)] if len(lone) else []

    def covariance(self, scaling: Scaling) -> Scatter:
        """The covariance (ddof=0) of the scaled rows."""
        moments = self.moments
        covariance = moments.exact_scatter.select(scaling.columns, scaling.gain / np.sqrt(moments.weight))
        if self.treatment.center:
            return covariance
        return covariance.plus_row(moments.mean[scaling.columns] * scaling.gain)

    def variance(self, scaling: Scaling) -> Array:
        """The variance (ddof=0) of each scaled feature."""
        return self.features.variance[scaling.columns] * scaling.gain**2

    def rounding(self, scaling: Scaling) -> Array:
        """The variance that rounding alone can give each scaled feature."""
        raw = self.removal.raw if self.removal else self.moments
        mean = raw.mean[scaling.columns] * scaling.gain
        return rounding_variance(mean, self.variance(scaling), self.epsilon)
