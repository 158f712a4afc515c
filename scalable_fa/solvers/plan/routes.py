"""The routes, for callers that name a form of first pass by a string."""

# ruff: noqa: F401
from typing import TYPE_CHECKING, Any, TypeAlias

from scalable_fa.solvers import routes
from scalable_fa.solvers.first_pass.forms import TSQR, Covariance, Marginals
from scalable_fa.solvers.plan import route
from scalable_fa.solvers.plan.route import Shape
from scalable_fa.solvers.routes import (
    EM_SWEEPS,
    for_anomalies,
    for_mean_filling,
    information_route,
    sampling_route,
    saturated_route,
    slice_route,
    summary_route,
    surplus_factors,
)

_FORMS: dict[Any, Any] = {"gram": Covariance, "root": TSQR}

if TYPE_CHECKING:
    Route: TypeAlias = Any
else:

    def Route(solver, form, *rest, **more):
        return route.Route(solver, Marginals(), *rest, **more)


def spectral_forms(shape: Shape, count: int | None) -> list[str]:
    return ["gram"] if Covariance in routes.spectral_forms(shape, count) else []


def spectral_route(solver: str, form: str, shape: Shape, wanted: int) -> route.Route:
    return routes.spectral_route(_FORMS[form], shape, wanted).named(solver)


def batch_route(form: str, shape: Shape) -> route.Route:
    return routes.batch_route(_FORMS[form], shape)


def folds_route(form: str, shape: Shape, folds: int) -> route.Route:
    return routes.folds_route(_FORMS[form], shape, folds)
