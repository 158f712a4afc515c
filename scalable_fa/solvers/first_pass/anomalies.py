"""The first pass of a fit to anomalies. It finds the baseline, which every later sweep then takes from the rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from scalable_fa.algebra.moments.features import Treatment
from scalable_fa.algebra.moments.memory import Memory
from scalable_fa.algebra.moments.moments import Moments
from scalable_fa.algebra.moments.regression import LOST_SHARE, RESOLVED_SHARE, Coefficients, Regressed, flattened
from scalable_fa.algebra.moments.scatter import Gram, Root
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.baseline import Baseline, Design
from scalable_fa.algebra.types import Array
from scalable_fa.solvers.first_pass.by_columns import InnerProducts, survey_column_anomalies
from scalable_fa.solvers.first_pass.by_rows import Kernel, probe_of, same_rows, survey, survey_with
from scalable_fa.solvers.passes import Passes


@dataclass(frozen=True)
class Removal:
    """What was taken from the rows, and what they were before.

    Attributes
    ----------
    raw : the moments of the raw rows
    regressed : all that was learnt of them, if more rows could be added to it
    """

    design: Design
    coefficients: Coefficients
    raw: Moments
    regressed: Regressed | None = None

    @property
    def baseline(self) -> Baseline:
        """The baseline of the training rows, of which none has a value where a level is unknown."""
        return Baseline(self.design, np.nan_to_num(self.coefficients.values, posinf=0, neginf=0))

    @property
    def seen_groups(self) -> Array:
        """Which groups had a row that counts."""
        return ~np.all(np.isnan(self.coefficients.values[self.design.n_terms :]), axis=1)

    def remembering(self, memory: Memory | None) -> Removal:
        """The same with the memory of the anomalies, which a summary of the raw rows hands on."""
        regressed = self.regressed and replace(self.regressed, moments=replace(self.regressed.moments, memory=memory))
        return replace(self, raw=replace(self.raw, memory=memory), regressed=regressed)

    def notes(self, used: Array) -> list[Note]:
        """What the user should know of the features that are `used`."""
        kept = np.r_[np.ones(self.design.n_terms, bool), self.seen_groups]
        return replace(self.coefficients, values=self.coefficients.values[kept]).notes(self.design, used)


def without_passes(regressed: Regressed, design: Design) -> tuple[Removal, Moments]:
    """What is to be removed, and the moments of the anomalies, from an exact scatter alone."""
    raw = regressed.raw()
    raw.check()
    removal = Removal(design, regressed.coefficients(design), raw, regressed)
    moments = regressed.anomalies(design, removal.coefficients.values)
    moments = replace(moments, memory=regressed.moments.memory)
    return removal, flattened(moments, raw, LOST_SHARE if isinstance(raw.scatter, Gram) else 0.0)


def by_rows(
    passes: Passes, treatment: Treatment, kernels: dict[str, Kernel]
) -> tuple[Removal, Moments, dict[str, Any]]:
    """What is removed, the moments of the anomalies, and the statistics of extra `kernels`, which see raw rows.

    Complete data takes one sweep, unless its anomalies are so small that a difference of sums cannot resolve them,
    or it has a base period and the route keeps no exact scatter.
    """
    design = treatment.design
    assert design is not None
    (regressed,), extras = survey_with(passes, treatment, kernels)
    raw = regressed.raw()
    raw.check()
    removal = Removal(design, regressed.coefficients(design), raw, regressed if raw.is_exact else None)
    passes.subtract(removal.baseline)
    gaps = treatment.missing != "drop_features" and raw.holes[raw.count > 0].any()
    moments = None
    if not gaps and (raw.is_exact or not (raw.dropped or design.base is not None)):
        moments = regressed.anomalies(design, removal.coefficients.values, probe_of(passes))
    if moments is None or (not isinstance(raw.scatter, Root) and _cancelled(moments, raw)):
        (moments,) = survey(passes, replace(treatment, design=None), again=True)
    return removal, flattened(moments, raw), extras


def _cancelled(moments: Moments, raw: Moments) -> bool:
    return bool((moments.squares < RESOLVED_SHARE * raw.squares)[raw.holes == 0].any())


def by_columns(passes: Passes, treatment: Treatment) -> tuple[Removal, Moments, InnerProducts]:
    """What is removed, and the moments and inner products of the anomalies. A block of columns has all it needs."""
    design = treatment.design
    assert design is not None
    read = partial(survey_column_anomalies, passes, treatment)
    coefficients, raw, moments, inner = passes.checkpoint.once(passes.route.stage, read, partial(same_rows, passes))
    raw.check()
    removal = Removal(design, coefficients, raw)
    passes.subtract(removal.baseline)
    return removal, flattened(moments, raw), inner
