"""Choosing how to fit, from shapes and the budget alone. `fit` and `plan` both come here."""

from __future__ import annotations

from dataclasses import dataclass

from scalable_fa.engine.budget import KEEP_FROM, Needs, Resources, Schedule, schedule
from scalable_fa.engine.costs import em_needs, krylov_width, survey_needs
from scalable_fa.engine.matrix import Matrix

COVARIANCE_ALWAYS_TO = 1024  # features
COVARIANCE_TALL_TO = 4096  # beyond this a D x D decomposition costs more than Krylov's passes
SMALL_GRAM_TO = 512  # features for which EM starts from a whole covariance matrix, of at most 2 MiB


@dataclass(frozen=True)
class Route:
    """A solver, the `form` of scatter that its first pass makes, and what it is expected to cost.

    `held` is bytes of derived rows that go to scratch if they do not fit. A route that `streams` never keeps the input.
    """

    solver: str
    form: str | None
    needs: tuple[Needs, ...]
    passes: int
    held: int = 0
    streams: bool = False


@dataclass(frozen=True)
class Strategy:
    route: Route
    schedule: Schedule
    keep: bool
    held_on_disk: bool
    peak: int

    @property
    def passes(self) -> int:
        return 1 if self.keep or self.schedule.regroup else self.route.passes


def choose(routes: list[Route], matrix: Matrix, resources: Resources, checkpointing: bool = False) -> Strategy:
    """The first route that fits the budget."""
    refusals = []
    for route in routes:
        try:
            found = schedule(matrix, list(route.needs), resources, 16 if checkpointing and not matrix.in_memory else 1)
        except MemoryError as refusal:
            refusals.append(refusal)
            continue
        processes = resources.slots / resources.threads
        on_disk = not resources.client and found.peak + route.held > resources.memory
        peak = min(found.peak + int(0 if on_disk else route.held / processes), resources.memory)
        kept = peak + int(matrix.nbytes / processes)
        # Fresh memory costs about as much as two reads, and a checkpointed fit must not begin with one unbroken pass.
        wanted = route.passes > 3 and not (route.streams or checkpointing or matrix.in_memory)
        keep = wanted and matrix.nbytes >= KEEP_FROM and kept <= resources.memory
        return Strategy(route, found, keep, on_disk, kept if keep else peak)
    if routes[-1].form in ("gram", "root") and matrix.shape[1] > COVARIANCE_ALWAYS_TO:
        remedy = 'Ask for an integer n_components with solver="auto", which then builds no D x D matrix.'
        raise SpectrumOutOfReachError(f"{refusals[-1]} {remedy}")
    raise refusals[-1]


class SpectrumOutOfReachError(MemoryError, ValueError):
    """The whole spectrum does not fit the budget: more memory would do, and so would other parameters."""


def spectral_forms(shape: tuple[int, int], count: int | None) -> list[str]:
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


def spectral_route(solver: str, form: str, shape: tuple[int, int], count: int | None, streams: bool = False) -> Route:
    needs = survey_needs(form, shape, count or 0)
    return Route(solver, form, (needs,), {"sketch": 12 if solver == "em" else 6}.get(form, 1), streams=streams)


def em_route(form: str, shape: tuple[int, int], count: int | None, streams: bool) -> Route:
    needs = (survey_needs(form, shape, count or 0), em_needs(shape[1], count or min(shape)))
    return Route("em", form, needs, 10, streams=streams)


def surplus_factors(count: int) -> int:
    return min(max(count, 2), 6)


def gap_routes(shape: tuple[int, int], count: int) -> list[Route]:
    """EM over the observed entries, once the first pass has found gaps: with room for spare factors, and without."""
    form = "gram" if shape[1] <= SMALL_GRAM_TO else "sketch"
    return [
        Route("em", form, (survey_needs(form, shape, size), em_needs(shape[1], size, gaps=True)), 10, streams=True)
        for size in (count + surplus_factors(count), count)
    ]


def diagonal_routes(shape: tuple[int, int], count: int | None) -> list[Route]:
    """Factor analysis: the profile likelihood where the covariance is at hand, else EM."""
    return [
        spectral_route("profile", form, shape, count) if form == "gram" else em_route(form, shape, count, streams=False)
        for form in spectral_forms(shape, count)
    ]
