"""A first pass by rows, and what the user asked to have done to the data in it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from scalable_fa.algebra.moments.by_rows import Survey
from scalable_fa.algebra.moments.moments import Moments, Several
from scalable_fa.algebra.moments.regression import Regressed, Regression, beside_design
from scalable_fa.algebra.rows.baseline import Design
from scalable_fa.algebra.rows.compact import AnyPanel
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.types import Array
from scalable_fa.solvers.plan.costs import float32_products

if TYPE_CHECKING:
    from scalable_fa.solvers.passes import Passes

Kernel: TypeAlias = Callable[[AnyPanel], Any]


@dataclass(frozen=True)
class Treatment:
    """What the user asked to have done to the features before a model sees them.

    Attributes
    ----------
    weights : (D), which multiply them; 0 masks one
    groups : (D), which numbers the features that share a scale, or None for no scaling
    missing : the policy for gaps
    design : what they are regressed on, if the model is of anomalies
    lag : how many rows apart the samples lie that follow each other in time
    sampling : whether the rows' weights have no scale, and are to sum to the effective number of rows
    """

    weights: Array
    groups: Array | None = None
    missing: str = "marginalize"
    center: bool = True
    design: Design | None = None
    lag: int = 1
    sampling: bool = False


@dataclass(frozen=True)
class Folds:
    """A division of the rows: `fold_of` takes row numbers to folds from 0 to `count` - 1."""

    count: int
    fold_of: Callable[[Array], Array]


def survey(
    passes: Passes, treatment: Treatment, rider: Kernel | None = None, folds: Folds | None = None, again: bool = False
) -> Any:
    """Make a first pass; or make it `again`, over the anomalies.

    Returns a tuple: the `Moments` of the rows, or of each fold of them, and then the statistic of any `rider`. If the
    treatment has a design, the first is `Regressed`.
    """
    route = passes.route
    design = treatment.design
    masked = None if treatment.weights.all() else treatment.weights == 0
    in_float32 = folds is None and design is None and float32_products(passes.matrix, route.form)
    moments_of = Survey(route.form, treatment.missing, masked, probe_of(passes), in_float32)
    of_rows = moments_of if design is None else partial(_regress, moments_of, design)
    kernel = partial(_survey_panel, of_rows, rider, folds)
    label = "anomalies' moments" if again else "moments"
    label += f" and {route.probes} products" if route.probes else ""
    stage = f"{route.stage}-anomalies" if again else route.stage
    agree = None if again else lambda saved, fresh: same_rows(passes, saved.items, fresh.items)
    return passes.checkpoint.once(stage, lambda: passes.blocks.reduce(kernel, route.needs[0], label), agree).items


def same_rows(passes: Passes, saved: tuple[Any, ...], fresh: tuple[Any, ...]) -> bool:
    """Whether the results of two first passes have the same moments, up to what another budget does to rounding."""
    tolerance = 1e-5 if passes.matrix.fits_float32 else 1e-9
    pairs = [
        (getattr(old, "moments", old), getattr(new, "moments", new)) for old, new in zip(saved, fresh, strict=True)
    ]
    return all(old.agree(new, tolerance) for old, new in pairs if isinstance(old, Moments))


def probe_of(passes: Passes) -> Array | None:
    """The random directions of the route's sketch, if it makes one."""
    count = passes.route.probes
    return passes.seeded(0).standard_normal((count, passes.shape[1]), np.float32) if count else None


def _survey_panel(of_rows: Kernel, rider: Kernel | None, folds: Folds | None, panel: AnyPanel) -> Several:
    if folds is None:
        statistics = [of_rows(panel)]
    else:
        labels = folds.fold_of(panel.index)
        statistics = [of_rows(panel.take(labels == fold)) for fold in range(folds.count)]
    if rider is not None:
        statistics.append(rider(panel))
    return Several(tuple(statistics))


def _regress(moments_of: Survey, design: Design, panel: AnyPanel) -> Regressed:
    regression = Regression.of(design, panel)
    if moments_of.form not in ("gram", "root"):
        return Regressed(moments_of(panel), regression)
    masked = moments_of.masked
    joint = replace(moments_of, masked=None if masked is None else np.pad(masked, (0, design.size)))
    return Regressed(joint(beside_design(design, masked, panel.whole())), regression)


def with_gaps_at_the_mean(passes: Passes, treatment: Treatment, moments: Moments) -> Moments:
    """The moments with gaps at their means. A root cannot be moved to new means, so it alone takes a second pass."""
    if moments.form != "root":
        return moments.with_gaps_at_the_mean()
    kernel = partial(_survey_filled, np.where(moments.count > 0, moments.mean, np.nan), treatment.weights == 0)
    return passes.checkpoint.once(
        "survey-filled", partial(passes.blocks.reduce, kernel, passes.route.needs[0], "filling")
    )


def _survey_filled(mean: Array, masked: Array, panel: Panel) -> Moments:
    gaps = np.isnan(panel.values) | masked
    return Survey("root")(replace(panel, values=np.where(gaps, mean, panel.values)).take(~np.all(gaps, axis=1)))
