"""The passes over the data, and the findings of the first."""

from scalable_fa.algebra.moments.features import Treatment
from scalable_fa.solvers.first_pass.findings import FirstPass, TooFewRowsError
from scalable_fa.solvers.plan.passes import Passes, require_passes

__all__ = ["FirstPass", "Passes", "TooFewRowsError", "Treatment", "require_passes"]
