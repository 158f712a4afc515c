"""The forms of first pass: what each one sums over N rows of D features, and what that costs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from scalable_fa.algebra.kernels.intake import suits_compiled_gram
from scalable_fa.algebra.moments.crosstabs import RUN, most_categories
from scalable_fa.algebra.moments.scatter import Gram, Root, Sketch
from scalable_fa.algebra.rows.baseline import Design
from scalable_fa.algebra.types import Array
from scalable_fa.engine.budget import MIB
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.solvers.components import Components, integer_or_none
from scalable_fa.solvers.plan.costs import FLOAT, lanczos_width, moments_bytes, product_needs
from scalable_fa.solvers.plan.route import Form, Route, Shape, Work

COVARIANCE_ALWAYS_TO = 1024  # features
ROOT_ALWAYS_TO = 8192  # features for which a root, from which `partial_fit` can go on, is worth its cost
SMALL_ROOT_TO = 2**22  # entries, of which a root takes about a second

# Sweeps of a Krylov search, on spectra that fall as slowly as those of real fields, counts and sensors.
CACHED_SWEEPS = 9  # and three more for each block of the pairs that are sought
UNCACHED_SWEEPS = 6


class Marginals(Form):
    """Only each feature's own count, mean and variance."""

    stage = "survey-None"
    solver = "moments"

    @staticmethod
    def needs(shape: Shape) -> Needs:
        """The memory of the pass."""
        moments = moments_bytes(shape[1])
        return Needs(row=2 * shape[1] * FLOAT, statistic=moments, solver=3 * moments, compact=True, thin=8)

    @classmethod
    def route(cls, shape: Shape, wanted: Components = None) -> Route:
        return Route(cls.solver, cls(), (cls.needs(shape),), 1)


class WholeScatter(Form):
    """A form that holds all of the covariance, so that one pass and a dense decomposition give every eigenpair."""

    @staticmethod
    def needs(shape: Shape) -> Needs:
        """The memory of the pass and of the decomposition."""
        raise NotImplementedError

    @classmethod
    def route(cls, shape: Shape, wanted: Components = None) -> Route:
        count = integer_or_none(wanted) or 0
        return Route(cls.solver, cls(), (cls.needs(shape),), 1, count)

    def with_regression(self, route: Route, shape: Shape, design: Design) -> Route:
        """The design's columns join the features in the scatter matrix."""
        first, *later = route.needs
        joint = self.needs((shape[0], shape[1] + design.size))
        statistic = max(first.statistic, joint.statistic)
        first = replace(first, row=first.row + joint.row, statistic=statistic, solver=first.solver + joint.solver // 3)
        return super().with_regression(replace(route, needs=(first, *later)), shape, design)


class Covariance(WholeScatter):
    """The D x D scatter matrix."""

    stage = "survey-gram"
    solver = "covariance"
    scatter = Gram

    @staticmethod
    def needs(shape: Shape, decomposed: bool = True) -> Needs:
        width = shape[1]
        square = width * width * FLOAT
        return Needs(
            row=2 * width * FLOAT,
            statistic=square + moments_bytes(width),
            solver=(7 if decomposed else 1) * square,
            panel=64 * MIB,
            compact=True,
            thin=8,
            by_columns_too=True,
        )

    def saving(self, width: int, dtype: np.dtype) -> float:
        return 5e-9 if suits_compiled_gram(width, dtype) else 0

    def with_mean_filling(self, first: Needs) -> Needs:
        """A `FilledGram` is three matrices."""
        return replace(first, row=2 * first.row, statistic=3 * first.statistic)


class UnmaskedCovariance(Covariance):
    """The scatter matrix of only the features that are not masked, where that of all of them would not do."""

    @classmethod
    def in_place_of(cls, route: Route, width: int) -> Route:
        """A `Covariance` route that was planned for those features alone, within rows of `width` features."""
        wide = moments_bytes(width)
        first, *later = (
            replace(needs, row=needs.row + 2 * width * FLOAT, solver=needs.solver + 4 * wide) for needs in route.needs
        )
        decomposition = route.needs[0].solver - route.needs[0].statistic
        return replace(route, form=cls(), needs=(replace(first, outweighs=8, between=decomposition), *later))


class PairTables(WholeScatter):
    """The scatter matrix, and the contingency table of each pair of features."""

    stage = "survey-tables"
    solver = "covariance"
    scatter = Gram

    @staticmethod
    def needs(shape: Shape) -> Needs:
        """Of as many categories as the items may have, since only the pass tells how many they do."""
        plain = Covariance.needs(shape)
        categories = most_categories(shape[1])
        tables = categories**2 * FLOAT
        indicators = categories * min(RUN, shape[0]) * (FLOAT + 5)
        return Needs(
            row=2 * plain.row,
            statistic=plain.statistic + tables + indicators // 3,  # a task has room for three
            solver=plain.solver + 2 * tables + 16 * MIB,
            panel=32 * MIB,
            by_columns_too=True,
        )


class TSQR(WholeScatter):
    """A root of the scatter matrix, by tall-skinny QR. That of wide data is the centred rows themselves."""

    stage = "survey-root"
    solver = "tsqr"
    scatter = Root

    @staticmethod
    def needs(shape: Shape) -> Needs:
        rows, width = shape
        root = min(rows + rows // 8 + 1, width) * width * FLOAT  # each merge adds a row
        partial_root = root if rows > width else root // 4
        statistic = partial_root + moments_bytes(width)
        return Needs(row=4 * width * FLOAT, statistic=statistic, solver=8 * root, panel=64 * MIB)

    @classmethod
    def route(cls, shape: Shape, wanted: Components = None) -> Route:
        rows, width = shape
        route = super().route(shape, wanted)
        if width <= ROOT_ALWAYS_TO or rows * width <= SMALL_ROOT_TO:
            return route
        return replace(route, work=Work(dense=20 * rows**2 * width))


@dataclass(frozen=True)
class RandomSketch(Form):
    """The scatter matrix times so many random directions, from which a search by further sweeps starts."""

    probes: int

    stage = "survey-sketch"
    solver = "krylov"
    scatter = Sketch

    @classmethod
    def route(cls, shape: Shape, wanted: Components = None) -> Route:
        count = integer_or_none(wanted) or 0
        narrow = lanczos_width(count, shape[1], kept=True)
        cached = cls(narrow).search(shape, count, CACHED_SWEEPS + 3 * count // narrow)
        uncached = cls(lanczos_width(count, shape[1], kept=False)).search(shape, count, UNCACHED_SWEEPS)
        return replace(cached, uncached=uncached)

    def search(self, shape: Shape, count: int, sweeps: int) -> Route:
        """The route of a search for `count` eigenpairs that takes so many sweeps."""
        rows, width = shape
        # A product takes 4 operations for each entry and vector, and runs at two thirds of the speed of a Gram matrix.
        work = Work(sweeps=6 * rows * width * self.probes * sweeps)
        return Route(self.solver, self, (product_needs(width, self.probes, count),), sweeps, count, work=work)

    def saving(self, width: int, dtype: np.dtype) -> float:
        return 12e-9

    def probe(self, width: int, generator: np.random.Generator) -> Array:
        return generator.standard_normal((self.probes, width), np.float32)


@dataclass(frozen=True)
class SnapshotMethod(Form):
    """The N x N inner products of the rows, from passes by columns.

    Attributes
    ----------
    float64, float32 : the memory of those passes in each precision that they may use
    unit_variances : whether the model gives every feature the same variance
    first_field_parts : with two fields, the parts of the first, whose inner products are kept apart from the second's
    """

    float64: Needs
    float32: Needs | None
    unit_variances: bool = False
    first_field_parts: int = 0

    stage = "survey-inner"
    solver = "gram"

    @staticmethod
    def needs(shape: Shape, count: int, item: int) -> Needs:
        """The memory of a pass to the inner products, in numbers of `item` bytes, and of one to `count` axes."""
        rows, width = shape
        square = rows * rows * FLOAT
        axes = count * width * FLOAT
        decomposition = 4 * max(square, axes)
        statistic = rows * rows * item
        return Needs(
            row=(item + 2) * rows,
            statistic=statistic,
            solver=square + axes + 4 * moments_bytes(width) + decomposition,
            panel=max(32 * MIB, 13 * statistic // 2),  # a block has half of it: twice as many columns as rows
            between=decomposition,
            compact=True,
        )

    @classmethod
    def route(cls, shape: Shape, wanted: Components = None) -> Route:
        rows, width = shape
        count = integer_or_none(wanted) or 0
        axes = min(shape) if wanted is None else count or 1
        form = cls(cls.needs(shape, axes, FLOAT), cls.needs(shape, axes, 4) if count else None)
        return Route(cls.solver, form, (), 0, count, work=Work(dense=rows**2 * (width + 8 * rows)))

    def saving(self, width: int, dtype: np.dtype) -> float:
        return 3e-9

    def column_needs(self, float32: bool = False) -> Needs | None:
        return self.float32 if float32 else self.float64

    def enlarged(self, change: Callable[[Needs], Needs]) -> SnapshotMethod:
        """The same form, with a change to its memory in both precisions."""
        return replace(self, float64=change(self.float64), float32=self.float32 and change(self.float32))

    def with_regression(self, route: Route, shape: Shape, design: Design) -> Route:
        """Each block of columns is regressed by itself."""
        anomalies = 3 * shape[0] * FLOAT
        equations = 2 * design.size * (design.n_terms + 1) * FLOAT
        coefficients = 4 * design.size * shape[1] * FLOAT
        form = self.enlarged(
            lambda needs: replace(needs, row=needs.row + anomalies + equations, solver=needs.solver + coefficients)
        )
        return replace(route, form=form)
