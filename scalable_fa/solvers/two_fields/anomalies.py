"""The first pass over two fields that have each had their own climatology and trend taken from them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from scalable_fa.algebra.rows.panel import Scaling
from scalable_fa.algebra.spectrum import rounding_variance
from scalable_fa.algebra.types import Array
from scalable_fa.solvers.first_pass.findings import FirstPass


@dataclass(frozen=True, kw_only=True)
class FirstPassOfAnomalies(FirstPass):
    """A pass over anomalies side by side. `fields` holds the earlier pass over each field, which found its baseline."""

    fields: tuple[FirstPass, ...]

    @classmethod
    def of(cls, joint: FirstPass, fields: tuple[FirstPass, ...]) -> FirstPassOfAnomalies:
        """The treatment gets the second field's design, since that is the field which a test of the modes reorders."""
        treatment = replace(joint.treatment, design=fields[1].treatment.design)
        return cls(**vars(replace(joint, treatment=treatment)), fields=fields)

    @property
    def free_rows(self) -> int:
        """The most directions that the rows can span, which the baselines have lessened."""
        return min(super().free_rows, max(field.free_rows for field in self.fields))

    def rounding(self, scaling: Scaling) -> Array:
        """The variance that rounding alone can give each scaled feature, whose raw values may be far larger."""
        means = np.concatenate([field.raw.mean for field in self.fields])
        return rounding_variance(means[scaling.columns] * scaling.gain, self.variance(scaling), self.epsilon)
