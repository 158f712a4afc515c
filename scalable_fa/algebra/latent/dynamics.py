"""The posterior of factors that have memory, a panel at a time, and exact in any chunking.

A panel holds a stretch of each of some series. A first sweep condenses each stretch to a few M x M matrices. From
those, `Smoother.linked` finds what the past and the future say at both ends of each, and a second sweep over the same
panels then smooths each stretch by itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from scalable_fa.algebra.kernels import kalman
from scalable_fa.algebra.latent import em
from scalable_fa.algebra.latent.autoregression import StateSpace
from scalable_fa.algebra.latent.gaussian import Factors, Posterior
from scalable_fa.algebra.moments.memory import RowOrder
from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.rows.compact import AnyPanel
from scalable_fa.algebra.rows.operator import numbered_rows
from scalable_fa.algebra.rows.panel import Panel, Rows, Scaling, row_hash
from scalable_fa.algebra.types import Array

Message: TypeAlias = tuple[Array, Array]  # a mean and a covariance; or a pull and a precision
END_ROWS = (
    48  # at each end of a long stretch, which are all that its summary needs if the factors are forgotten by then
)
FORGOTTEN = 1e-14


@dataclass(frozen=True)
class Timeline:
    """How rows make up series, and the step in time of each place along one. Without `steps`, none is absent."""

    order: RowOrder
    steps: Array | None = None

    def stretches(self, index: Array) -> Iterator[Stretch]:
        """Those of a panel that has the rows of these numbers."""
        series = self.order.series(index)
        by_series = np.argsort(series, kind="stable")
        for rows in np.split(by_series, 1 + np.flatnonzero(np.diff(series[by_series]))):
            places = self.order.steps(index[rows])
            offsets = places - places[0]
            if self.steps is not None:  # the absent steps before a row belong to its stretch
                offsets = self.steps[places] - (self.steps[places[0] - 1] + 1 if places[0] else self.steps[0])
            yield Stretch(int(index[rows[0]]), rows, offsets, len(rows) == self.order.length)


class Stretch(NamedTuple):
    """Some `rows` of a panel that follow one another, at these `offsets` in time. `key` is the number of the first."""

    key: int
    rows: Array
    offsets: Array
    is_whole: bool


class Evidence(NamedTuple):
    """The terms of `Factors.evidence` for each row of a panel, times its weight. They are zero in an empty row."""

    information: Array
    score: Array
    constant: Array

    def of_steps(self, rows: Array, offsets: Array) -> tuple[Array, Array]:
        """The information and the score of some rows, with zeros for the absent steps among them."""
        if offsets[-1] + 1 == len(rows) == len(self.score):
            return self.information, self.score
        information, score = (np.zeros((offsets[-1] + 1, *terms.shape[1:])) for terms in self[:2])
        information[offsets], score[offsets] = self.information[rows], self.score[rows]
        return information, score


@dataclass(frozen=True)
class Smoother:
    """A model with dynamics over some series of rows. Products are taken in `dtype`.

    Attributes
    ----------
    starts : the state before each series, by its number, where that is known and not stationary
    messages : for each stretch by its key, what the past says of the state before it, and the future of its last
    ends : the state at the end of each series, if `condensed` was asked for them
    """

    scaling: Scaling
    factors: Factors
    timeline: Timeline
    dtype: DTypeLike = np.float64
    compiled: bool = False
    starts: Mapping[int, Message] = field(default_factory=dict)
    messages: Mapping[int, tuple[Message, Message]] = field(default_factory=dict)
    ends: Mapping[int, Message] = field(default_factory=dict)

    @cached_property
    def space(self) -> StateSpace:
        """The factors' process."""
        assert self.factors.dynamics is not None
        return StateSpace.of(self.factors.dynamics)

    # The first sweep

    def condensed(self, panel: AnyPanel, for_ends: bool = False) -> Panel:
        """The kernel: a row of numbers for each stretch, by its key. A whole series needs none but `for_ends`."""
        size = len(self.space.transition)
        stretches = list(self.timeline.stretches(panel.index))
        summaries = np.zeros((len(stretches), size * (3 * size + 2)))
        evidence = None
        for summary, stretch in zip(summaries, stretches, strict=True):
            if stretch.is_whole and not for_ends:
                continue
            found = self._from_ends(panel, stretch) if len(stretch.rows) > 4 * END_ROWS else None
            if found is None:
                evidence = evidence or self._evidence(panel)[0]
                found = self._condense(evidence, stretch.rows, stretch.offsets)
            summary[:] = np.concatenate([part.ravel() for part in found])
        return Panel(summaries, np.array([stretch.key for stretch in stretches]))

    def _from_ends(self, panel: AnyPanel, stretch: Stretch) -> tuple[Array, ...] | None:
        """The summary of a stretch from its first and last rows, if no state is remembered through either."""
        places = np.r_[:END_ROWS, len(stretch.rows) - END_ROWS : len(stretch.rows)]
        evidence = self._evidence(panel.take(stretch.rows[places]))[0]
        first, last = np.split(np.arange(len(places)), 2)
        offsets = stretch.offsets[places]
        head = self._condense(evidence, first, offsets[first])
        tail = self._condense(evidence, last, offsets[last] - offsets[END_ROWS])
        return (0 * tail[0], *tail[1:3], *head[3:]) if np.abs([head[0], tail[0]]).max() < FORGOTTEN else None

    def _condense(self, evidence: Evidence, rows: Array, offsets: Array) -> tuple[Array, ...]:
        terms = evidence.of_steps(rows, offsets)
        return kalman.condense(self.space.transition, self.space.noise, *terms, compiled=self.compiled)

    def linked(self, condensed: Panel) -> Smoother:
        """The smoother that has the messages of all the stretches that were `condensed`."""
        size = len(self.space.transition)
        identity = np.eye(size)
        series = self.timeline.order.series(condensed.index)
        parts = np.split(condensed.values, np.cumsum([size * size, size, size * size, size]), axis=1)
        gains, means, covariances, pulls, precisions = (
            part.reshape(-1, size, size) if number % 2 == 0 else part for number, part in enumerate(parts)
        )
        messages, ends = {}, {}
        for number, group in groupby(np.lexsort((condensed.index, series)).tolist(), lambda at: int(series[at])):
            own = list(group)
            past = [self.starts.get(number, (np.zeros(size), self.space.stationary))]
            for at in own:
                mean, covariance = past[-1]
                moved = gains[at] @ np.linalg.inv(identity + covariance @ precisions[at])
                spread = moved @ covariance @ gains[at].T + covariances[at]
                past.append((moved @ (mean + covariance @ pulls[at]) + means[at], (spread + spread.T) / 2))
            ends[number] = past.pop()
            pull, precision = np.zeros(size), np.zeros((size, size))
            for at in reversed(own):
                messages[int(condensed.index[at])] = (past.pop(), (pull, precision))
                moved = gains[at].T @ np.linalg.inv(identity + precision @ covariances[at])
                pull = moved @ (pull - precision @ means[at]) + pulls[at]
                precision = moved @ precision @ gains[at] + precisions[at]
        return replace(self, messages=messages, ends=ends)

    def after_first_sweep(self, reduce: Callable[[Callable[[AnyPanel], Panel]], Panel]) -> Smoother:
        """The linked smoother. `reduce` must run a kernel over the very panels that the second sweep will see."""
        return self.linked(reduce(self.condensed))

    def lagged_in_some(self, share: float, panel: AnyPanel) -> Sums:
        """A kernel that needs no first sweep: `Expectations.lagged` of a `share` of the panels, each by itself."""
        size = len(self.space.transition)
        if row_hash(panel.index[:1], 0)[0] >= share:
            return Sums((np.zeros((self.factors.count + size + 1,) * 2),))
        unknown = ((np.zeros(size), self.space.stationary), (np.zeros(size), np.zeros((size, size))))
        alone = replace(self, messages={stretch.key: unknown for stretch in self.timeline.stretches(panel.index)})
        return Sums((alone._smoothed(self._evidence(panel)[0], panel.index, backward=True)[3],))

    # The second sweep

    def expect(self, summed: bool, panel: AnyPanel) -> em.Expectations:
        """The kernel of an E-step."""
        evidence, rows, squares, places = self._evidence(panel)
        means, covariances, likelihoods, lagged = self._smoothed(evidence, panel.index, backward=True)
        if not len(rows):
            return replace(em.expect(self.factors, rows), lagged=lagged)
        found = em.expect_given(rows, squares, means[places], covariances[places], float(likelihoods.sum()), summed)
        return replace(found, lagged=lagged)

    def means(self, backward: bool, panel: Panel) -> Array:
        """The factors' means in every row, (n, L): given all rows, or without `backward` only those up to it."""
        return self._smoothed(self._evidence(panel)[0], panel.index, backward)[0]

    def log_likelihood(self, panel: Panel) -> Array:
        """The log density of each row's observed entries given the past, in the input's units; NaN if it has none."""
        evidence, rows, _, places = self._evidence(panel)
        log_gain = np.log(self.scaling.gain)
        jacobian = log_gain.sum() if rows.observed is None else rows.observed @ log_gain
        values = np.full(len(panel.index), np.nan)
        values[places] = self._smoothed(evidence, panel.index, backward=False)[2][places] + jacobian
        return values

    def posterior(self, panel: Panel) -> Posterior:
        """That of every row of a panel, given all rows."""
        means, covariances, likelihoods, _ = self._smoothed(self._evidence(panel)[0], panel.index, backward=True)
        rounding = 1e-13 * np.eye(means.shape[1])  # of a variance that the data has taken almost to zero
        # A posterior's root T is lower triangular with T'T for its covariance: Cholesky's, in the reverse order.
        roots = np.linalg.cholesky(((covariances + covariances.mT) / 2 + rounding)[:, ::-1, ::-1])[:, ::-1, ::-1]
        return Posterior(means.T[None], roots.transpose(2, 1, 0)[:, :, None], likelihoods[None])

    def _smoothed(self, evidence: Evidence, index: Array, backward: bool) -> tuple[Array, Array, Array, Array]:
        """What `kalman.smooth` gives, for the rows of a panel, with each one's whole log-likelihood."""
        count = self.factors.count
        means, covariances = np.empty((len(index), count)), np.empty((len(index), count, count))
        likelihoods = evidence.constant.astype(float)
        lagged = np.zeros((count + len(self.space.transition) + 1,) * 2)
        process = (self.space.transition, self.space.noise)
        for key, rows, offsets, _ in self.timeline.stretches(index):
            terms = evidence.of_steps(rows, offsets)
            found = kalman.smooth(*process, *terms, *self.messages[key], backward, compiled=self.compiled)
            lagged += found[3]
            if len(found[0]) == len(rows) == len(index):
                return found[0], found[1], likelihoods + found[2], lagged
            means[rows], covariances[rows] = found[0][offsets], found[1][offsets]
            likelihoods[rows] += found[2][offsets]
        return means, covariances, likelihoods, lagged

    def _evidence(self, panel: AnyPanel) -> tuple[Evidence, Rows, Array, Array | slice]:
        """That of a panel's rows; those that count, with their squares; and their places in the panel."""
        rows, numbers = numbered_rows(self.scaling, panel, self.dtype)
        squares = rows.values**2
        count = self.factors.count
        terms = self.factors.evidence(rows, squares, self.compiled) if len(rows) else None
        if terms is not None and panel.weights is not None:  # a weight of 2 is two measurements of the same step
            terms = (terms[0] * rows.weights[:, None, None], terms[1] * rows.weights[:, None], terms[2] * rows.weights)
        if terms is not None and len(rows) == len(panel.index):
            return Evidence(*terms), rows, squares, slice(None)
        places = panel.index.searchsorted(numbers)
        evidence = Evidence(*(np.zeros((len(panel.index), *(count,) * axes)) for axes in (2, 1, 0)))
        for whole, part in zip(evidence, terms or (), strict=False):
            whole[places] = part
        return evidence, rows, squares, places
