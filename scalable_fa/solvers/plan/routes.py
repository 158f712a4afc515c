"""The ways to fit data of some shape, and what each is expected to cost."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from scalable_fa.algebra.rows.baseline import Design
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.solvers.plan.costs import (
    FLOAT,
    em_needs,
    inner_needs,
    krylov_width,
    lanczos_width,
    sketch_needs,
    square_needs,
    square_sweep_needs,
    survey_needs,
)
from scalable_fa.solvers.rank import Components, integer_or_none

Shape: TypeAlias = tuple[int, int]

COVARIANCE_ALWAYS_TO = 1024  # features
COVARIANCE_TALL_TO = 4096  # beyond this a D x D decomposition costs more than Krylov's passes
SMALL_GRAM_TO = 512  # features for which EM starts from a whole covariance matrix, of at most 2 MiB
ROOT_ALWAYS_TO = 8192  # features for which a root, from which `partial_fit` can go on, is worth its cost
SMALL_ROOT_TO = 2**22  # entries, of which a root takes about a second

# Sweeps on spectra that fall as slowly as those of real fields, counts and sensors.
KEPT_SWEEPS = 10
READ_SWEEPS = 6
POWER_SWEEPS = 30
EM_SWEEPS = 20
START_SWEEPS = 4


@dataclass(frozen=True)
class Route:
    """One way to a result, and what it is expected to cost.

    Attributes
    ----------
    solver : the name that `solver_` and `plan` give
    form : what the first pass sums: the scatter as a "gram", "root" or "sketch"; "inner" products of rows; or None
    needs : the memory of each kind of pass by rows, beginning with the first
    passes : sweeps by rows
    probes : the number of random directions in a sketch
    held : bytes of derived rows, which go to scratch if they do not fit
    remedy : which parameters the user can change if the budget is too small
    count : the number of components, if it is known
    across : the memory of passes by columns, which come first, if there are any
    across_in_float32 : the same in that type, if they may use it
    unit_variances : whether the model gives every feature the same variance
    work, swept : operations, on all entries and on the stored ones. Routes are tried in the order of their sum.
    unkept : the route to take instead if no copy of the input can be kept
    apart : with two fields, the parts of the first. Its inner products are then kept apart from the second's.
    """

    solver: str
    form: str | None
    needs: tuple[Needs, ...]
    passes: int
    probes: int = 0
    held: int = 0
    remedy: str = ""
    count: int = 0
    across: Needs | None = None
    across_in_float32: Needs | None = None
    unit_variances: bool = False
    work: float = 0
    swept: float = 0
    unkept: Route | None = None
    apart: int = 0

    @property
    def stage(self) -> str:
        """The name under which a checkpoint keeps the first pass."""
        return f"survey-{self.form}"

    def followed_by(self, needs: tuple[Needs, ...], passes: int, held: int = 0) -> Route:
        """This route, and then more sweeps by rows."""
        unkept = self.unkept and self.unkept.followed_by(needs, passes, held)
        return replace(self, needs=self.needs + needs, passes=self.passes + passes, held=held, unkept=unkept)


def spectral_forms(shape: Shape, count: int | None) -> list[str]:
    """The ways to the leading `count` eigenpairs of the covariance, or to all of them."""
    rows, width = shape
    dense = ["gram"] if width <= COVARIANCE_ALWAYS_TO or width <= rows else []
    wide = ["root", "inner"] if rows < width else []
    if count is None:
        return dense + wide
    if width > COVARIANCE_TALL_TO and 8 * count < width:
        dense = []
    # With few rows, the rows themselves take no more room than a Krylov basis.
    return dense + (wide if rows <= 3 * krylov_width(count, width) else wide[1:]) + ["sketch"]


def spectral_route(solver: str, form: str, shape: Shape, wanted: Components, chosen: bool = False) -> Route:
    """A first pass and a decomposition; or, from a sketch, a Krylov search. `chosen` says that the user named it."""
    rows, width = shape
    count = integer_or_none(wanted) or 0
    if form == "sketch":
        return _search_route(solver, shape, count)
    remedy = _remedy(count, chosen) if width > COVARIANCE_ALWAYS_TO or form == "inner" else ""
    if form == "inner":
        needs = partial(inner_needs, shape, min(shape) if wanted is None else count or 1)
        route = Route(solver, form, (), 0, remedy=remedy, count=count, work=rows**2 * (width + 8 * rows))
        return replace(route, across=needs(FLOAT), across_in_float32=needs(4) if count else None)
    costly = form == "root" and width > ROOT_ALWAYS_TO and rows * width > SMALL_ROOT_TO
    work = 20 * rows**2 * width if costly else 0
    return Route(solver, form, (survey_needs(form, shape),), 1, remedy=remedy, count=count, work=work)


def _search_route(solver: str, shape: Shape, count: int) -> Route:
    width = shape[1]
    if solver == "em":
        return _sketch_route(solver, shape, count, krylov_width(count, width), POWER_SWEEPS)
    unkept = _sketch_route(solver, shape, count, lanczos_width(count, width, kept=False), READ_SWEEPS)
    kept = _sketch_route(solver, shape, count, lanczos_width(count, width, kept=True), KEPT_SWEEPS)
    return replace(kept, unkept=unkept)


def _sketch_route(solver: str, shape: Shape, count: int, probes: int, sweeps: int) -> Route:
    # A product takes 4 operations for each entry and vector, and runs at two thirds of the speed of a Gram matrix.
    swept = 6 * shape[0] * shape[1] * probes * sweeps
    return Route(solver, "sketch", (sketch_needs(shape[1], probes, count),), sweeps, probes, count=count, swept=swept)


def _remedy(count: int, chosen: bool) -> str:
    """What to change so that a whole matrix of features, or of rows, need not be decomposed."""
    changes = ["an integer n_components"] * (not count) + ['solver="auto"'] * chosen
    return f"Ask for {' and '.join(changes)}, which then builds no D x D matrix." if changes else ""


def start_route(form: str, shape: Shape, wanted: Components) -> Route:
    """A first pass that leads to a rough start for EM."""
    count = integer_or_none(wanted) or 1
    if form == "sketch":
        return _sketch_route("em", shape, count, krylov_width(count, shape[1]), START_SWEEPS)
    return spectral_route("em", form, shape, wanted)


def em_route(form: str, shape: Shape, wanted: Components, bayesian: bool = False) -> Route:
    """EM for one linear Gaussian model of complete data, from a start that `form` gives."""
    count = integer_or_none(wanted) or min(shape)
    climb = em_needs(shape[1], count, bayesian=bayesian)
    product = replace(sketch_needs(shape[1], count), solver=climb.solver, between=0)
    return start_route(form, shape, wanted).followed_by((product, climb), EM_SWEEPS)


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
        climb = em_needs(width, size, gaps=True, item=item, bayesian=bayesian)
        routes.append(start_route(form, (shape[0], width), size).followed_by((climb,), EM_SWEEPS))
    return routes


def diagonal_routes(shape: Shape, wanted: Components) -> list[Route]:
    """Factor analysis: the profile likelihood where the covariance is at hand, else EM."""
    count = integer_or_none(wanted)
    forms = [form for form in spectral_forms(shape, count) if count or form != "inner"]
    routes = [
        spectral_route("profile", form, shape, wanted) if form == "gram" else em_route(form, shape, wanted)
        for form in forms
    ]
    return [replace(route, unit_variances=True) for route in routes]


def summary_route(shape: Shape) -> Route:
    """One pass to a covariance matrix that is only handed over."""
    return Route("moments", "gram", (survey_needs("gram", shape, spectrum=False),), 1)


def saturated_route(shape: Shape) -> Route:
    """Sweeps over rows with gaps, each of which sums D x D matrices."""
    return Route("em", None, (survey_needs(None, shape), square_sweep_needs(shape[1], shape[1] ** 2)), EM_SWEEPS)


def information_route(shape: Shape, count: int) -> Route:
    """A first pass, and sweeps that sum the information about the parameters of `count` factors."""
    entries = 2 * (shape[1] * (count + 2)) ** 2 + 2**19
    return Route("information", "gram", (survey_needs("gram", shape), square_sweep_needs(shape[1], entries)), 3)


def batch_route(form: str, shape: Shape) -> Route:
    """One pass over a batch whose moments join earlier ones, so that there must be room for all D x D of them."""
    route = spectral_route("moments", form, shape, None)
    remedy = route.remedy and (
        "Use fit on all the rows, which builds no D x D matrix; or for PCA and PPCA update, which then keeps only the "
        "leading directions (keep_rank)."
    )
    return replace(route, needs=(*route.needs, square_needs(form, shape[1])), remedy=remedy)


def slice_route(shape: Shape, rank: int) -> Route:
    """One pass over a few rows, which join a root that is truncated to so many."""
    needs = survey_needs("root", shape)
    held = 3 * (shape[0] + rank) * shape[1] * FLOAT
    return Route("moments", "root", (replace(needs, solver=held, between=held // 2),), 1, remedy="Lower keep_rank.")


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
    if route.form != "gram":
        return route
    first, *others = route.needs
    return replace(route, needs=(replace(first, row=2 * first.row, statistic=3 * first.statistic), *others))


def for_anomalies(route: Route, shape: Shape, design: Design | None) -> Route:
    """The route where a regression rides on the first pass, and its coefficients are held from then on."""
    if design is None:
        return route
    rows, width = shape
    coefficients = design.size * width * FLOAT
    needs = [replace(need, row=need.row + width * FLOAT, solver=need.solver + 4 * coefficients) for need in route.needs]

    def by_columns(need: Needs | None) -> Needs | None:
        row = 3 * rows * FLOAT + 2 * design.size * (design.n_terms + 1) * FLOAT
        return need and replace(need, row=need.row + row, solver=need.solver + 4 * coefficients)

    if route.across is None:
        first = needs[0]
        if route.form in ("gram", "root"):
            joint = survey_needs(route.form, (rows, width + design.size))
            statistic = max(first.statistic, joint.statistic)
            first = replace(
                first, row=first.row + joint.row, statistic=statistic, solver=first.solver + joint.solver // 3
            )
        equations = coefficients * (design.n_terms + 2)  # with gaps, each feature has its own
        needs[0] = replace(first, statistic=first.statistic + equations, thin=0)
    return replace(
        route,
        needs=tuple(needs),
        across=by_columns(route.across),
        across_in_float32=by_columns(route.across_in_float32),
        unkept=route.unkept and for_anomalies(route.unkept, shape, design),
    )
