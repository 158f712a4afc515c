"""The ways to fit data of some shape, and what each is expected to cost."""

from __future__ import annotations

from dataclasses import replace

from scalable_fa.algebra.rows.baseline import Design
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.solvers.components import Components, integer_or_none
from scalable_fa.solvers.first_pass.forms import (
    COVARIANCE_ALWAYS_TO,
    TSQR,
    Covariance,
    Marginals,
    RandomSketch,
    SnapshotMethod,
    WholeScatter,
)
from scalable_fa.solvers.plan.costs import FLOAT, krylov_width, product_needs, square_sweep_needs
from scalable_fa.solvers.plan.em_costs import em_needs, em_saving, unsummed_rows
from scalable_fa.solvers.plan.route import Form, Route, Shape

COVARIANCE_TALL_TO = 4096  # beyond this a D x D decomposition costs more than Krylov's passes
SMALL_GRAM_TO = 512  # features for which EM starts from a whole covariance matrix, of at most 2 MiB

# Sweeps on spectra that fall as slowly as those of real fields, counts and sensors.
POWER_SWEEPS = 30
EM_SWEEPS = 20
START_SWEEPS = 4


def spectral_forms(shape: Shape, count: int | None) -> list[type[Form]]:
    """The first passes that suit the leading `count` eigenpairs of the covariance, or all of them.

    `choose` takes the covariance, or else a small root, if it fits the budget. It compares the others' arithmetic.
    """
    rows, width = shape
    wide = rows < width
    few_of_many = count is not None and width > COVARIANCE_TALL_TO and 8 * count < width
    rows_fit_a_basis = count is None or rows <= 3 * krylov_width(count, width)
    suitable: dict[type[Form], bool] = {
        Covariance: width <= COVARIANCE_ALWAYS_TO or not (wide or few_of_many),
        TSQR: wide and rows_fit_a_basis,
        SnapshotMethod: wide,
        RandomSketch: count is not None,
    }
    return [form for form, suits in suitable.items() if suits]


def spectral_route(form: type[Form], shape: Shape, wanted: Components, chosen: bool = False) -> Route:
    """A form's route, with advice for when its matrix is too large. `chosen` says that the user named the solver."""
    route = form.route(shape, wanted)
    large = form is SnapshotMethod or (issubclass(form, WholeScatter) and shape[1] > COVARIANCE_ALWAYS_TO)
    changes = [] if route.count else ["an integer n_components"]
    if chosen:
        changes.append('solver="auto"')
    if not (large and changes):
        return route
    return replace(route, remedy=f"Ask for {' and '.join(changes)}, which then builds no D x D matrix.")


def power_route(shape: Shape, count: int, sweeps: int = POWER_SWEEPS) -> Route:
    """A sketch, and then a search in blocks as wide as those of the power method."""
    return RandomSketch(krylov_width(count, shape[1])).search(shape, count, sweeps).named("em")


def _start_route(form: type[Form], shape: Shape, wanted: Components) -> Route:
    """A first pass that leads to a rough start for EM."""
    if form is RandomSketch:
        return power_route(shape, integer_or_none(wanted) or 1, START_SWEEPS)
    return spectral_route(form, shape, wanted).named("em")


def em_route(form: type[Form], shape: Shape, wanted: Components, bayesian: bool = False) -> Route:
    """EM for one linear Gaussian model of complete data, from a start that `form` gives."""
    count = integer_or_none(wanted) or min(shape)
    climb = em_needs(shape[1], count, bayesian=bayesian)
    product = replace(product_needs(shape[1], count), solver=climb.solver, between=0)
    return _start_route(form, shape, wanted).followed_by((product, climb), EM_SWEEPS)


def surplus_factors(count: int) -> int:
    """The spare factors that EM starts with where gaps are heavy."""
    return min(max(count, 2), 6)


def gap_routes(
    shape: Shape, count: int, bayesian: bool = False, modelled: int | None = None, item: int = FLOAT
) -> list[Route]:
    """EM over the observed entries, once the first pass has found gaps: with room for spare factors, and without.

    `modelled` is the number of features that are not masked, and `item` the bytes of a product.
    """
    form = Covariance if shape[1] <= SMALL_GRAM_TO else RandomSketch
    width = modelled or shape[1]
    routes = []
    for size in (count + surplus_factors(count), count):
        unsummed = unsummed_rows((shape[0], width), size)
        climb = em_needs(width, size, gaps=True, item=item, bayesian=bayesian, unsummed=unsummed)
        saving = EM_SWEEPS * em_saving((shape[0], width), size)
        start = _start_route(form, (shape[0], width), size)
        if form is RandomSketch:  # so short a search never fills its basis
            most = (START_SWEEPS + 6) * krylov_width(size, width) * width * FLOAT
            start = replace(start, needs=tuple(replace(need, solver=min(need.solver, most)) for need in start.needs))
        routes.append(start.followed_by((climb,), EM_SWEEPS, saving=saving))
    return routes


def diagonal_routes(shape: Shape, wanted: Components) -> list[Route]:
    """Factor analysis: the profile likelihood where the covariance is at hand, else EM."""
    count = integer_or_none(wanted)
    routes = []
    for form in spectral_forms(shape, count):
        if form is Covariance:
            routes.append(spectral_route(form, shape, wanted).named("profile"))
        elif count or form is not SnapshotMethod:
            route = em_route(form, shape, wanted)
            if isinstance(route.form, SnapshotMethod):
                route = replace(route, form=replace(route.form, unit_variances=True))
            routes.append(route)
    return routes


def summary_route(shape: Shape) -> Route:
    """One pass to a covariance matrix that is only handed over."""
    return Route("moments", Covariance(), (Covariance.needs(shape, decomposed=False),), 1)


def saturated_route(shape: Shape) -> Route:
    """Sweeps over rows with gaps, each of which sums D x D matrices."""
    return Route("em", Marginals(), (Marginals.needs(shape), square_sweep_needs(shape[1], shape[1] ** 2)), EM_SWEEPS)


def information_route(shape: Shape, count: int, unrestricted: bool = False) -> Route:
    """A first pass, and sweeps that sum the information about `count` factors, and perhaps about any covariance."""
    entries = 2 * (shape[1] * (count + 2)) ** 2 + unrestricted * (shape[1] * (shape[1] + 3) // 2) ** 2 + 2**19
    return Covariance.route(shape).named("information").followed_by((square_sweep_needs(shape[1], entries),), 2)


def batch_route(form: type[WholeScatter] | None, shape: Shape) -> Route:
    """One pass over a batch whose moments join earlier ones, so that there must be room for all D x D of them."""
    assert form is not None
    width = shape[1]
    route = form.route(shape).named("moments").followed_by((form.needs((width + 1, width)),), 0)
    remedy = (
        "Use fit on all the rows, which builds no D x D matrix; or for PCA and PPCA update, which then keeps only the "
        "leading directions (keep_rank)."
    )
    return replace(route, remedy=remedy if width > COVARIANCE_ALWAYS_TO else "")


def slice_route(shape: Shape, rank: int) -> Route:
    """One pass over a few rows, which join a root that is truncated to so many."""
    roots = 3 * (shape[0] + rank) * shape[1] * FLOAT
    needs = replace(TSQR.needs(shape), solver=roots, between=roots // 2)
    return Route("moments", TSQR(), (needs,), 1, remedy="Lower keep_rank.")


def folds_route(form: type[WholeScatter], shape: Shape, folds: int) -> Route:
    """One pass to the moments of each fold, with room to add them up in every way."""
    one = Covariance.needs(shape)
    moments = folds * one.statistic
    needs = Needs(row=2 * one.row, statistic=moments, solver=one.solver + 2 * moments, panel=one.panel)
    return Route("moments", form(), (needs,), 1)


def sampling_route(shape: Shape, rows: int) -> Route:
    """One pass that draws some rows."""
    sample = rows * shape[1] * FLOAT
    return Route("sampling", Marginals(), (replace(Marginals.needs(shape), solver=3 * sample),), 1)


def for_mean_filling(route: Route) -> Route:
    """The route where gaps count as means."""
    return replace(route, needs=(*map(route.form.with_mean_filling, route.needs[:1]), *route.needs[1:]))


def for_anomalies(route: Route, shape: Shape, design: Design | None) -> Route:
    """The route where the first pass also sums a regression, whose coefficients are held from then on."""
    if design is None:
        return route
    anomaly = shape[1] * FLOAT
    coefficients = 4 * design.size * shape[1] * FLOAT
    needs = tuple(replace(need, row=need.row + anomaly, solver=need.solver + coefficients) for need in route.needs)
    uncached = route.uncached and for_anomalies(route.uncached, shape, design)
    return route.form.with_regression(replace(route, needs=needs, uncached=uncached), shape, design)
