"""Choosing how to fit, from shapes and the budget alone. `fit` and `plan` both come here."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeAlias

from scalable_fa.engine.budget import KEEP_FROM, Needs, Resources, Schedule, schedule
from scalable_fa.engine.matrix import Matrix
from scalable_fa.solvers.costs import FLOAT, em_needs, krylov_width, square_needs, survey_needs

Shape: TypeAlias = tuple[int, int]

COVARIANCE_ALWAYS_TO = 1024  # features
COVARIANCE_TALL_TO = 4096  # beyond this a D x D decomposition costs more than Krylov's passes
SMALL_GRAM_TO = 512  # features for which EM starts from a whole covariance matrix, of at most 2 MiB
CHECKPOINTED_BLOCKS = 16  # at least, so that part of a pass can be saved


@dataclass(frozen=True)
class Route:
    """One way to a result, and what it is expected to cost.

    Attributes
    ----------
    solver : the name that `solver_` and `plan` give
    form : the scatter that the first pass sums: "gram", "root", "sketch" or None
    needs : the memory of each kind of pass, beginning with the first pass
    passes : sweeps over the input
    probes : the number of random directions in a sketch
    held : bytes of derived rows, which go to scratch if they do not fit
    streams : whether the input must be read afresh in each sweep, even if it would fit in memory
    remedy : what else the user can do if the budget is too small
    """

    solver: str
    form: str | None
    needs: tuple[Needs, ...]
    passes: int
    probes: int = 0
    held: int = 0
    streams: bool = False
    remedy: str = ""


@dataclass(frozen=True)
class Strategy:
    """A route that fits the budget: its blocks and threads, what it keeps where, and its peak in bytes."""

    route: Route
    schedule: Schedule
    keep: bool
    held_on_disk: bool
    peak: int

    @property
    def passes(self) -> int:
        """The expected reads of the source."""
        return 1 if self.keep or self.schedule.regroup else self.route.passes


class SpectrumOutOfReachError(MemoryError, ValueError):
    """The whole spectrum does not fit the budget: more memory would do, and so would other parameters."""


def choose(routes: list[Route], matrix: Matrix, resources: Resources, checkpointing: bool = False) -> Strategy:
    """The first route that fits the budget, or the last one's `MemoryError`."""
    refusals = []
    for route in routes:
        try:
            return _strategy(route, matrix, resources, checkpointing)
        except MemoryError as refusal:
            refusals.append(refusal)
    if remedy := routes[-1].remedy:
        raise SpectrumOutOfReachError(f"{refusals[-1]} {remedy}")
    raise refusals[-1]


def _strategy(route: Route, matrix: Matrix, resources: Resources, checkpointing: bool) -> Strategy:
    least_blocks = CHECKPOINTED_BLOCKS if checkpointing and not matrix.in_memory else 1
    found = schedule(matrix, list(route.needs), resources, least_blocks)
    processes = resources.slots / resources.threads
    on_disk = not resources.client and found.peak + route.held > resources.memory
    peak = min(found.peak + int(0 if on_disk else route.held / processes), resources.memory)
    peak_if_kept = peak + int(matrix.nbytes / processes)
    # Fresh memory costs about as much as two reads, and a checkpointed fit must not begin with one unbroken pass.
    wanted = route.passes > 3 and not (route.streams or checkpointing or matrix.in_memory)
    keep = wanted and matrix.nbytes >= KEEP_FROM and peak_if_kept <= resources.memory
    return Strategy(route, found, keep, on_disk, peak_if_kept if keep else peak)


def spectral_forms(shape: Shape, count: int | None) -> list[str]:
    """The ways to the leading `count` eigenpairs of the covariance, or to all of them, best first."""
    rows, width = shape
    dense = ["gram"] if width <= COVARIANCE_ALWAYS_TO or width <= rows else []
    short = ["root"] if rows < width else []
    if count is None:
        return dense + short
    if width > COVARIANCE_TALL_TO and 8 * count < width:
        dense = []
    # With few rows, the rows themselves take no more room than a Krylov basis.
    return dense + (short if rows <= 3 * krylov_width(count, width) else []) + ["sketch"]


def spectral_route(solver: str, form: str, shape: Shape, count: int | None, streams: bool = False) -> Route:
    """A first pass and a decomposition; or, from a sketch, a Krylov search."""
    needs = (survey_needs(form, shape, count or 0),)
    if form == "sketch":
        sweeps = 12 if solver == "em" else 6
        return Route(solver, form, needs, sweeps, probes=krylov_width(count or 1, shape[1]), streams=streams)
    remedy = 'Ask for an integer n_components with solver="auto", which then builds no D x D matrix.'
    return Route(solver, form, needs, 1, streams=streams, remedy=remedy if shape[1] > COVARIANCE_ALWAYS_TO else "")


def em_route(form: str, shape: Shape, count: int | None, streams: bool, bayesian: bool = False) -> Route:
    """EM for one linear Gaussian model of complete data, from a start that `form` gives."""
    start = spectral_route("em", form, shape, count, streams)
    return replace(start, needs=(*start.needs, em_needs(shape[1], count or min(shape), bayesian=bayesian)), passes=10)


def surplus_factors(count: int) -> int:
    """The spare factors that EM starts with where gaps are heavy."""
    return min(max(count, 2), 6)


def gap_routes(
    shape: Shape, count: int, bayesian: bool = False, modelled: int | None = None, item: int = FLOAT
) -> list[Route]:
    """EM over the observed entries, once the first pass has found gaps: with room for spare factors, and without.

    `modelled` is the number of features that are not masked, and `item` the bytes of a product.
    """
    form = "gram" if shape[1] <= SMALL_GRAM_TO else "sketch"
    width = modelled or shape[1]
    routes = []
    for size in (count + surplus_factors(count), count):
        start = spectral_route("em", form, (shape[0], width), size, streams=True)
        climb = em_needs(width, size, gaps=True, item=item, bayesian=bayesian)
        routes.append(replace(start, needs=(*start.needs, climb), passes=10))
    return routes


def diagonal_routes(shape: Shape, count: int | None) -> list[Route]:
    """Factor analysis: the profile likelihood where the covariance is at hand, else EM."""
    return [
        spectral_route("profile", form, shape, count) if form == "gram" else em_route(form, shape, count, streams=False)
        for form in spectral_forms(shape, count)
    ]


def summary_route(shape: Shape) -> Route:
    """One pass to a covariance matrix that is only handed over."""
    return Route("moments", "gram", (survey_needs("gram", shape, spectrum=False),), 1)


def batch_route(form: str, shape: Shape) -> Route:
    """One pass over a batch whose moments join earlier ones, so that there must be room for all D x D of them."""
    route = spectral_route("moments", form, shape, None)
    return replace(route, needs=(*route.needs, square_needs(form, shape[1])))


def folds_route(form: str, shape: Shape, folds: int) -> Route:
    """One pass to the moments of each fold, with room to add them up in every way."""
    one = survey_needs("gram", shape)
    needs = Needs(2 * one.row, folds * one.statistic, one.solver + 2 * folds * one.statistic, one.panel)
    return Route("moments", form, (needs,), 1)


def sampling_route(shape: Shape, rows: int) -> Route:
    """One pass that draws some rows."""
    needs = survey_needs(None, shape)
    return Route("sampling", None, (replace(needs, solver=3 * rows * shape[1] * FLOAT),), 1)


def for_mean_filling(route: Route) -> Route:
    """The route where gaps count as means, for which a first pass sums three matrices in place of one."""
    first, *others = route.needs
    if route.form != "gram":
        return route
    return replace(route, needs=(replace(first, row=2 * first.row, statistic=3 * first.statistic), *others))
