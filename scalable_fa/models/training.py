"""One fit in progress: its blocks, what the first pass found, and the warnings that it has earned."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from scalable_fa.algebra.features import Features
from scalable_fa.algebra.moments import Moments, Several, Survey
from scalable_fa.algebra.panel import BadValueError, Panel, Scaling
from scalable_fa.algebra.scatter import Gram, Root, Scatter
from scalable_fa.algebra.spectrum import rounding_variance
from scalable_fa.algebra.types import Array
from scalable_fa.data.layout import Layout
from scalable_fa.data.summary import Summary, check_moments
from scalable_fa.engine.blocks import Blocks
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.engine.costs import krylov_width, single_precision, survey_needs
from scalable_fa.models.strategy import Route, Strategy, choose


@dataclass
class Training:
    """`blocks` and `strategy` are None when the fit is to a `Summary`. `survey` or `adopt` fills in the rest."""

    layout: Layout
    weights: Array
    groups: Array | None
    missing: str
    center: bool
    generator: np.random.Generator
    route: Route
    epsilon: float
    blocks: Blocks | None = None
    unread: Blocks | None = None  # the input itself, where `blocks` may be a copy
    strategy: Strategy | None = None
    growing: bool = False  # more rows may come, so too few of them is no fault
    notes: list[Warning] = field(default_factory=list)
    moments: Moments = field(init=False)
    features: Features = field(init=False)

    @property
    def stream(self) -> Blocks:
        if self.blocks is None:
            raise ValueError(
                'This needs passes over the data, and a Summary has no rows. Use solver="auto", or fit the data itself.'
            )
        return self.blocks

    @property
    def checkpoint(self) -> Checkpoint:
        return self.blocks.checkpoint if self.blocks else Checkpoint()

    @property
    def summary(self) -> Summary | None:
        """The raw moments, if they are whole enough to go on from."""
        exact = isinstance(self.moments.scatter, Gram | Root) and not self.features.gaps
        return Summary(self.moments, self.layout, self.epsilon) if exact else None

    def note(self, message: str, category: type[Warning] = UserWarning) -> None:
        self.notes.append(category(message))

    def seeded(self, purpose: int) -> np.random.Generator:
        """Each stage draws from its own stream, so that one restored from a checkpoint does not shift the others."""
        seeds: Any = self.generator.bit_generator.seed_seq
        return np.random.default_rng([purpose, *seeds.generate_state(2)])

    def survey(self, form: str | None, count: int | None = None) -> None:
        self.adopt(self.first_pass(form, count)[0])

    def first_pass(
        self, form: str | None, count: int | None = None, beside: Callable[[Panel], Any] | None = None
    ) -> tuple[Any, ...]:
        """The `Moments`, and the statistic of any kernel that rides `beside` them."""
        matrix, width = self.stream.matrix, self.layout.width
        probe = (
            self.seeded(0).standard_normal((krylov_width(count or 1, width), width), np.float32)
            if form == "sketch"
            else None
        )
        masked = None if self.weights.all() else self.weights == 0
        kernels: list[Callable[[Panel], Any]] = [
            Survey(form, self.missing, masked, probe, single_precision(matrix, form)),
            *filter(None, [beside]),
        ]
        needs = survey_needs(form, matrix.shape, count or 0)
        try:
            found = self.checkpoint.once(
                f"survey-{form}",
                lambda: self.stream.reduce(
                    lambda panel: Several(tuple(kernel(panel) for kernel in kernels)), needs, "moments"
                ),
            )
        except BadValueError as error:
            plain = self.layout.kind == "array" and self.layout.column_labels() is None
            kind, row, column, remedy = error.args
            raise BadValueError(
                kind, row, column if plain else f"{column} ({self.layout.name_of(column)})", remedy
            ) from None
        return found.items

    def adopt(self, moments: Moments) -> None:
        check_moments(moments, self.layout)
        if moments.size < 2 or moments.weight <= 1:
            cause = (
                "only 1 sample"
                if moments.size < 2
                else f"weights that sum to {moments.weight:g}, and weights are frequencies"
            )
            raise TooFewRowsError(f"A fit needs at least 2 samples, but the input has {cause}.")
        features = Features.of(moments, self.weights, self.groups, self.missing, self.center)
        if not len(features.present):
            raise ValueError('No feature is left: each is masked, or has a gap and missing="drop_features" drops it.')
        if not len(features.varying):
            raise TooFewRowsError("Every feature is constant, so there is no variance to explain.")
        if self.blocks and moments.size == self.blocks.matrix.shape[0] and not moments.holes[features.present].any():
            features = replace(features, missing="none")
        if len(lone := features.present[moments.size - moments.holes[features.present] == 1]):
            self.note(
                f"{len(lone)} feature(s), such as {self.layout.name_of(lone[0])}, are observed only once and so pass "
                "for constants. Mask them with a feature weight of 0."
            )
        self.moments, self.features = moments, features

    def start(self, blocks: Blocks, strategy: Strategy) -> None:
        self.strategy, self.unread, self.blocks = strategy, blocks, blocks.prepared(strategy.keep)

    def reroute(self, route: Route) -> None:
        """Change course after the first pass, if the budget allows. A copy kept in memory may have to go."""
        assert self.strategy is not None
        assert self.unread is not None
        kept = self.stream.matrix.nbytes if self.strategy.keep else 0
        if kept and not self.fits(route, kept):
            self.blocks, self.strategy, kept = self.unread, replace(self.strategy, keep=False), 0
        schedule = self._choose(route, kept).schedule
        self.route, self.blocks = route, replace(self.stream, schedule=schedule)
        if schedule.regroup or self.stream.matrix is self.unread.matrix:
            self.blocks = self.blocks.prepared()

    def fits(self, route: Route, beside: int = 0) -> bool:
        try:
            self._choose(route, beside)
        except MemoryError:
            return False
        return True

    def _choose(self, route: Route, beside: int) -> Strategy:
        blocks, resources = self.stream, self.stream.resources
        resources = replace(resources, memory=resources.memory - beside * resources.threads // resources.slots)
        return choose([route], blocks.matrix, resources, blocks.checkpoint.folder is not None)

    def covariance(self, scaling: Scaling) -> Scatter:
        """The covariance (ddof=0) of the scaled rows, from the first pass."""
        moments, columns = self.moments, scaling.columns
        assert isinstance(moments.scatter, Gram | Root)
        covariance = moments.scatter.select(columns, scaling.gain / np.sqrt(moments.weight))
        return covariance if self.center else covariance.plus_row(moments.mean[columns] * scaling.gain)

    def variance(self, scaling: Scaling) -> Array:
        return self.features.variance[scaling.columns] * scaling.gain**2

    def rounding(self, scaling: Scaling) -> Array:
        return rounding_variance(
            self.moments.mean[scaling.columns] * scaling.gain, self.variance(scaling), self.epsilon
        )

    def single(self, scaling: Scaling) -> bool:
        """Whether later passes may multiply in float32, which also needs values that it can square."""
        return single_precision(self.stream.matrix, None) and bool((np.abs(np.log10(scaling.gain)) < 14).all())


class TooFewRowsError(ValueError):
    """There is nothing to fit yet, though more rows could change that."""
