"""What a run of `update` is asked to do, and what must stay the same from run to run."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

from scalable_fa.data.align.selection import described
from scalable_fa.data.layout import Layout
from scalable_fa.data.reading import Reading
from scalable_fa.data.weights import feature_weights
from scalable_fa.engine.checkpoint import Identity
from scalable_fa.models.core.checks import check_count, is_number
from scalable_fa.models.factor_analysis import FactorAnalysis
from scalable_fa.models.linear import Linear
from scalable_fa.models.storage.identity import identity_of
from scalable_fa.operations.update.folding.ages import checked_span
from scalable_fa.operations.update.intake.source import Opened
from scalable_fa.solvers.components import is_integer

ALARM_LEVEL = 1e-6


@dataclass(frozen=True)
class Request:
    """The arguments of `update`, checked."""

    estimator: Any
    holdback: int
    frozen: bool
    score: bool
    rebuild: bool
    keep_rank: int | None
    half_life: Any
    window: Any
    exclude_below: Any

    def __post_init__(self) -> None:
        estimator = self.estimator
        if not isinstance(estimator, Linear):
            raise ValueError("Only pca, ppca and fa can be updated, as only they need no more than a covariance.")
        if estimator._summary_form is None:
            name, value = estimator._sweeping_setting
            raise ValueError(f"--{name} {value} reads all the rows, so it cannot update. Leave it out.")
        if self.score and getattr(estimator, "correlation", None) == "polychoric":
            raise ValueError("--score needs a likelihood, which polychoric correlations do not give. Leave it out.")
        if self.holdback < 0:
            raise ValueError(f"--holdback must not be negative, but it is {self.holdback}.")
        if self.frozen and self.rebuild:
            raise ValueError("--frozen keeps the model and --rebuild replaces it. Choose one.")
        if not (is_number(self.exclude_below) and 0 <= float(self.exclude_below) < 1):
            raise ValueError(f"exclude_below must be a p-value such as 1e-6, or 0, not {self.exclude_below!r}.")
        for name in ("half_life", "window"):
            object.__setattr__(self, name, checked_span(name, getattr(self, name)))
        if self.keep_rank is None:
            return
        check_count("keep_rank", self.keep_rank)
        if isinstance(estimator, FactorAnalysis):
            raise ValueError("keep_rank is for pca and ppca. A factor analysis needs the whole covariance.")
        count: Any = estimator.n_components
        if is_integer(count) and self.keep_rank < count:
            raise ValueError(
                f"keep_rank={self.keep_rank} is below n_components. Give several times as many; the default is 8."
            )

    @property
    def excludes(self) -> bool:
        """Whether alarms are kept out of the model."""
        return self.score and self.exclude_below > 0

    @property
    def level(self) -> float:
        """The p-value below which a row is an alarm."""
        return float(self.exclude_below or ALARM_LEVEL)

    @property
    def is_by_age(self) -> bool:
        """Whether the age of a row matters."""
        return self.half_life is not None or self.window is not None

    def identity(self, layout: Layout, opened: Opened | None, said: Reading) -> Identity:
        """What a state whose model has this layout belongs to. With no file open, only what the call has `said` counts.

        The keys are a stored format. A state that lacks one is taken to have None.
        """
        weights = self.estimator.feature_weights
        if not isinstance(weights, str | None):
            weights = hashlib.sha256(feature_weights(layout, weights).astype("<f8").tobytes()).hexdigest()[:16]
        reading = said if opened is None else opened.reading
        of_input = {
            "concat_dim": reading.concat_dim,
            "missing_value": (*sorted(map(float, reading.numeric_codes)), *sorted(reading.text_codes)) or None,
            "valid_range": None if reading.valid_range else False,
            "sel": described(reading.sel) or None,
            **reading.identity,
        }
        if opened is not None:
            of_input |= {
                "dim": opened.dim,
                "other_sample_dims": {dim: size for dim, size in opened.sizes.items() if dim != opened.dim},
                "variables": tuple(sorted(str(field.name) for field in opened.table.layout.fields if field.name)),
            }
        own = {"keep_rank": self.keep_rank, "half_life": self.half_life, "window": self.window}
        identity = identity_of(self.estimator, feature_weights=weights, **own, **of_input)
        if opened is None:
            for name in ("dim", *(name for name, value in of_input.items() if value is None)):
                del identity.values[name]
        return identity
