"""The p-values of the modes of two fields. Resamples take no pass: they are made of each field's principal components.

Those do not depend on which rows go together, so a test within them is as valid as one of the whole fields.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.linalg

from scalable_fa.algebra.moments.memory import Memory, RowOrder
from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.rows.panel import Panel, Scaling
from scalable_fa.algebra.statistics.mode_tests import (
    distant_shifts,
    flipped_products,
    mode_p_values,
    reordered_products,
    seasonal_evenness,
)
from scalable_fa.algebra.types import Array
from scalable_fa.engine.budget import MIB
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.passes import Passes, require_passes
from scalable_fa.solvers.plan.costs import FLOAT
from scalable_fa.solvers.plan.route import Route, Shape
from scalable_fa.solvers.problem import Solution
from scalable_fa.solvers.two_fields import modes
from scalable_fa.solvers.two_fields.modes import FIELDS, Pair
from scalable_fa.solvers.two_fields.problem import CrossProblem

MOST_SCORES = 2**21  # that are held and reordered; more are summed in long runs, whose signs are drawn
RUNS = 20
ROWS_A_SEASON = 10  # on average; the variance of fewer cannot be told


@dataclass(frozen=True)
class ModeTests:
    """The singular values of the cross-covariance that was tested, in the solver's units, and their p-values.

    `resolution` is the p-value of a mode that no resample reached.
    """

    values: Array
    p_values: Array
    resolution: float


@dataclass(frozen=True)
class SignificanceProblem(CrossProblem):
    """A test of every mode within each field's leading `n_pcs`, which are `whitened` for CCA.

    Attributes
    ----------
    sizes : the most principal components that each field can give
    order : how the rows make up series
    """

    whitened: bool
    sizes: tuple[int, int]
    n_resamples: int
    order: RowOrder

    def routes(self, shape: Shape) -> list[Route]:
        """CCA's routes to the principal axes. Those by rows then make one more sweep, to the scores."""
        needs = self._needs(shape)
        return [route if route.solver == "gram" else route.followed_by((needs,), 1) for route in super().routes(shape)]

    def _holds_scores(self, rows: int) -> bool:
        return rows * sum(self.sizes) <= MOST_SCORES

    def _needs(self, shape: Shape) -> Needs:
        rows, width = shape
        size = sum(self.sizes)
        axes = 2 * size * width * FLOAT
        row = 2 * (width + size) * FLOAT
        if self._holds_scores(rows):
            scores = rows * (size + 2) * FLOAT
            return Needs(row, solver=axes + 8 * scores, panel=16 * MIB, between=6 * scores)
        sums = RUNS * self.sizes[0] * self.sizes[1] * FLOAT
        return Needs(row, sums, axes + 2 * sums, 16 * MIB)

    def solve(self, first: FirstPass, passes: Passes | None) -> Solution[ModeTests]:  # type: ignore[override]
        passes = require_passes(passes)
        pair = Pair.of(first, self.widths[0], None, self.n_pcs, self.stopping)
        if passes.route.solver == "gram":
            tests = self._reordered(first, passes, *self._scores_of_inner_products(pair, passes))
            return Solution(tests, pair.scaling, first, "gram", 1, True)
        ours, theirs = self._axes(pair, passes)
        scores = partial(_scores, pair.scaling, scipy.linalg.block_diag(ours, theirs))
        needs = self._needs(passes.shape)
        if self._holds_scores(passes.shape[0]):
            tests = self._reordered(first, passes, passes.blocks.reduce(scores, needs, "scores"), len(ours))
        else:
            kernel = partial(_products_of_runs, scores, len(ours), self.order, passes.shape[0])
            of_runs = passes.blocks.reduce(kernel, needs, "cross-covariance").terms[0] / first.moments.weight
            cross = of_runs.sum(axis=0)
            p_values = mode_p_values(cross, flipped_products(of_runs, self.n_resamples, passes.seeded(5)))
            tests = ModeTests(scipy.linalg.svdvals(cross), p_values, 1 / (self.n_resamples + 1))
        return Solution(tests, pair.scaling, first, passes.route.solver, 1, True)

    def _axes(self, pair: Pair, passes: Passes) -> list[Array]:
        """For each field, the weights (p, D) that give its principal components."""
        if passes.route.solver == "covariance":
            spectra = modes.axes_by_covariance(pair)
        else:
            spectra = modes.axes_by_sweeps(pair, passes, modes.streamed_covariance(pair, passes))[0]
        kept = [pair.kept_pcs(field, spectra[field][0]) for field in FIELDS]
        power = -0.5 if self.whitened else 0
        return [axes[:size] * values[:size, None] ** power for (values, axes), size in zip(spectra, kept, strict=True)]

    def _scores_of_inner_products(self, pair: Pair, passes: Passes) -> tuple[Panel, int]:
        """Both fields' principal components side by side, and how many are the first's."""
        inner = pair.first.inner
        assert inner is not None
        power = 0 if self.whitened else 0.5
        found = modes.components_by_inner_products(pair, passes)
        scores = np.vstack([vectors * values[:, None] ** power for values, vectors in found]).T
        weights = np.ones(len(scores)) if inner.weights is None else inner.weights
        scores *= np.sqrt(pair.first.moments.weight / weights)[:, None]
        return Panel(scores, inner.rows, inner.weights), len(found[0][0])

    def _reordered(self, first: FirstPass, passes: Passes, scores: Panel, split: int) -> ModeTests:
        """The tests from other orders of the second field's scores, which begin at the column `split`."""
        scores = scores.take(np.argsort(_along_time(self.order, scores.index)))
        size = len(scores.index)
        weights = None if scores.weights is None or np.ptp(scores.weights) == 0 else scores.weights
        ours, theirs = np.split(scores.values, [split], axis=1)
        (cross,) = reordered_products(ours, theirs, weights, False, [np.arange(size)])
        memory = first.moments.memory or Memory()
        shifted = bool(memory) or size > self.n_resamples
        design = first.treatment.design
        if design is not None and size >= ROWS_A_SEASON * design.n_groups > ROWS_A_SEASON:
            # Fields that vary most in the same season share more by chance. A reordered field takes on the variance
            # of the season that it is moved to.
            evenness = seasonal_evenness(theirs, design.at(scores.index)[1])[:, None]
            ours = ours / evenness
            theirs = theirs * evenness
        generator = passes.seeded(5)
        count = self.n_resamples
        orders = (generator.permutation(size) for _ in range(count))
        if shifted:
            shifts = distant_shifts(size, count, memory.inflation("leading"), generator)
            orders = (np.roll(np.arange(size), shift) for shift in shifts)
            count = len(shifts)
        resamples = reordered_products(ours, theirs, weights, self.whitened, orders)
        lost = shifted + (0 if design is None else design.degree)  # a shift joins the two ends of the record
        p_values = mode_p_values(cross, resamples, size / memory.inflation(), lost)
        return ModeTests(scipy.linalg.svdvals(cross), p_values, 1 / (count + 1))


def _along_time(order: RowOrder, index: Array) -> Array:
    """The places of some rows, when their series are laid end to end."""
    return order.series(index) * order.length + order.steps(index)


def _scores(scaling: Scaling, axes: Array, panel: Panel) -> Panel:
    """The scores of the rows that count."""
    panel = panel.weighted()
    rows, usable = scaling.rows(panel)
    return Panel(rows.values @ axes.T, panel.index[usable], rows.weights)


def _products_of_runs(scores_of: partial[Panel], split: int, order: RowOrder, n_rows: int, panel: Panel) -> Sums:
    """The weighted products of the two fields' scores, in each of `RUNS` stretches of the record."""
    scores = scores_of(panel)
    assert scores.weights is not None
    runs = _along_time(order, scores.index) * RUNS // n_rows
    ours, theirs = np.split(scores.values, [split], axis=1)
    products = np.zeros((RUNS, split, theirs.shape[1]))
    for run in np.unique(runs):
        chosen = runs == run
        products[run] = (ours[chosen].T * scores.weights[chosen]) @ theirs[chosen]
    return Sums((products,))
