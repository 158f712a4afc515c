"""A first pass by rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from scalable_fa.algebra.moments.by_rows import Survey
from scalable_fa.algebra.moments.crosstabs import Crosstabs
from scalable_fa.algebra.moments.features import Treatment
from scalable_fa.algebra.moments.memory import Series, SeriesSample
from scalable_fa.algebra.moments.moments import Moments, Several
from scalable_fa.algebra.moments.regression import Regressed, Regression, beside_design
from scalable_fa.algebra.moments.scatter import Gram, Root, Sketch
from scalable_fa.algebra.rows.baseline import Baseline, Design
from scalable_fa.algebra.rows.compact import AnyPanel, Compact
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.types import Array
from scalable_fa.solvers.first_pass.forms import PairTables, UnmaskedCovariance
from scalable_fa.solvers.passes import Passes
from scalable_fa.solvers.plan.precision import use_float32

Kernel: TypeAlias = Callable[[AnyPanel], Any]
SAMPLE = "sample"  # the name of the kernel that picks whole rows for a solver
SERIES = "series"  # and of the one that picks those which show the rows' memory
SPREAD = "spread"  # and of the one that picks `Passes.sample`


@dataclass(frozen=True)
class Folds:
    """A division of the rows: `fold_of` takes row numbers to folds from 0 to `count` - 1."""

    count: int
    fold_of: Callable[[Array], Array]


def survey(passes: Passes, treatment: Treatment, folds: Folds | None = None, again: bool = False) -> Any:
    """Make a first pass; or make it `again`, over the anomalies.

    Returns a tuple of the `Moments` of the rows, or of each fold of them. If the treatment has a design, they are
    `Regressed`.
    """
    return survey_with(passes, treatment, {}, folds, again)[0]


def survey_with(
    passes: Passes, treatment: Treatment, kernels: dict[str, Kernel], folds: Folds | None = None, again: bool = False
) -> tuple[Any, dict[str, Any]]:
    """What `survey` gives, and by name the statistics of some extra `kernels`, which see the same panels.

    A pass that is resumed from the checkpoint of an earlier release has none but `SAMPLE`'s.
    """
    route = passes.route
    design = treatment.design
    masked = None if treatment.weights.all() else treatment.weights == 0
    passes.mask(masked)
    scatter = route.form.scatter
    float32 = folds is None and use_float32(passes.matrix, covariance=scatter is Gram)
    probe = probe_of(passes)
    moments_of = Survey(scatter, treatment.missing, masked, probe, float32, passes.compiled)
    narrow = isinstance(route.form, UnmaskedCovariance)
    of_rows: Kernel = moments_of.unmasked if narrow else moments_of
    if design is not None:
        of_rows = partial(_regress, moments_of, design)
    if isinstance(route.form, PairTables):
        of_rows = partial(_tabulate, moments_of)
    if passes.spread and not again:
        kernels = kernels | {SPREAD: passes.spread}
    kernel = partial(_survey_panel, of_rows, kernels, folds)
    label = "anomalies' moments" if again else "moments"
    label += " of the unmasked features" if narrow else ""
    label += "" if probe is None else f" and {len(probe)} products"
    stage = f"{route.stage}-anomalies" if again else route.stage
    count = 1 if folds is None else folds.count
    agree = None if again else lambda saved, fresh: same_rows(passes, saved.items[:count], fresh.items[:count])

    def read() -> Several:
        found = passes.blocks.reduce(kernel, route.needs[0], label)
        if not narrow:
            return found
        moments = found.items[0].widened(np.flatnonzero(treatment.weights), passes.shape[1], whole_scatter=False)
        return replace(found, items=(moments, *found.items[1:]))

    found = passes.checkpoint.once(stage, read, agree)
    extras = dict(zip([SAMPLE], found.unnamed[count:], strict=False)) | found.named
    passes.sample = extras.pop(SPREAD, passes.sample)
    return found.items[:count], extras


def series_sample(passes: Passes, treatment: Treatment) -> SeriesSample:
    """The kernel that picks the values which show the rows' memory."""
    return SeriesSample.of(passes.order, passes.shape[0], np.flatnonzero(treatment.weights))


def as_series(sample: SeriesSample, picked: Panel | None, baseline: Baseline | None) -> Series | None:
    """The values that were picked, as series of anomalies if there is a baseline."""
    if picked is None:
        return None
    return sample.arranged(picked if baseline is None else baseline.remove(picked, sample.columns, float))


def same_rows(passes: Passes, saved: tuple[Any, ...], fresh: tuple[Any, ...]) -> bool:
    """Whether the results of two first passes have the same moments, up to what another budget does to rounding."""
    tolerance = 1e-5 if passes.matrix.fits_float32 else 1e-9
    pairs = [
        (getattr(old, "moments", old), getattr(new, "moments", new)) for old, new in zip(saved, fresh, strict=True)
    ]
    return all(old.agree(new, tolerance) for old, new in pairs if isinstance(old, Moments))


def probe_of(passes: Passes) -> Array | None:
    """The random directions of the route's sketch, if it makes one."""
    return passes.route.form.probe(passes.shape[1], passes.seeded(0))


def _survey_panel(of_rows: Kernel, kernels: dict[str, Kernel], folds: Folds | None, panel: AnyPanel) -> Several:
    if folds is None:
        statistics = [of_rows(panel)]
    else:
        labels = folds.fold_of(panel.index)
        statistics = [of_rows(panel.take(labels == fold)) for fold in range(folds.count)]
    if SAMPLE in kernels:  # checkpoints hold it without a name
        statistics.append(kernels[SAMPLE](panel))
    names = tuple(name for name in kernels if name != SAMPLE)
    return Several((*statistics, *(kernels[name](panel) for name in names)), names)


def _tabulate(moments_of: Survey, panel: AnyPanel) -> Moments:
    """The moments, with the tables of the same rows and features."""
    moments = moments_of(panel)
    return replace(moments, tables=Crosstabs.of(panel.whole(), np.flatnonzero(moments.seen), moments.whole))


def _regress(moments_of: Survey, design: Design, panel: AnyPanel) -> Regressed:
    """Anomalies are differences of sums, which must be in float64. A sketch only starts a search, and need not."""
    regression = Regression.of(design, panel)
    only_sketch = moments_of.scatter is Sketch and isinstance(panel, Compact) and moments_of.takes(panel)
    moments_of = replace(moments_of, float32=moments_of.float32 and only_sketch)
    if moments_of.scatter not in (Gram, Root):
        return Regressed(moments_of(panel), regression)
    masked = moments_of.masked
    joint = replace(moments_of, masked=None if masked is None else np.pad(masked, (0, design.size)))
    return Regressed(joint(beside_design(design, masked, panel.whole())), regression)


def with_gaps_at_the_mean(passes: Passes, treatment: Treatment, moments: Moments) -> Moments:
    """The moments with gaps at their means. A root cannot be moved to new means, so it alone takes a second pass."""
    if not isinstance(moments.scatter, Root):
        return moments.with_gaps_at_the_mean()
    kernel = partial(_survey_filled, np.where(moments.count > 0, moments.mean, np.nan), treatment.weights == 0)
    return passes.checkpoint.once(
        "survey-filled", partial(passes.blocks.reduce, kernel, passes.route.needs[0], "filling")
    )


def _survey_filled(mean: Array, masked: Array, panel: Panel) -> Moments:
    gaps = np.isnan(panel.values) | masked
    return Survey(Root)(replace(panel, values=np.where(gaps, mean, panel.values)).take(~np.all(gaps, axis=1)))
