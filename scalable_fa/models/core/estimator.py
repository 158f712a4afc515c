"""`Estimator`: the steps of a fit, and the fitted state, for one field and for two."""

from __future__ import annotations

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import xarray as xr
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError

from scalable_fa.algebra.rows.preprocessing import checked_steps
from scalable_fa.data.output.publication import PathLike
from scalable_fa.engine.system.doubts import trusted, trusting
from scalable_fa.models.core import anomalies, checks
from scalable_fa.models.core.docstrings import with_shared_text
from scalable_fa.models.core.fit import Fitted, Outcome, Posed, Saving, as_warnings
from scalable_fa.models.results import quantities, tables
from scalable_fa.models.results.text_table import SummaryText, TextTable
from scalable_fa.models.storage import stores
from scalable_fa.models.storage.identity import open_checkpoint
from scalable_fa.models.storage.migrations import Stored
from scalable_fa.solvers.components import Components

# The default of `standardize`. It equals False and is stored as False, but is not the False that a user gives.
UNSTATED = np.False_


def fields_of(model: Estimator) -> tuple[Any, ...]:
    """Return the model of each field: `model` itself, or the two `fields_` of MCA and CCA."""
    return model._fields()


@dataclass(eq=False, repr=False, kw_only=True)
class SharedParameters:
    """The parameters that every estimator has. Each estimator is a dataclass that adds its own."""

    preprocess: Any = None
    climatology: str | None = None
    detrend: bool | int = False
    base_period: Any = None
    standardize: Any = UNSTATED
    dim: Any = None
    feature_weights: Any = None
    missing: str = "marginalize"
    weighting: str = "frequency"
    tol: float | None = None
    max_iter: int = 1000
    random_state: Any = 0


class Estimator(SharedParameters, TransformerMixin, BaseEstimator, ABC):
    """The base of every estimator. The attributes that end in an underscore are the whole of its fitted state.

    Members that begin with an underscore are for subclasses and for the rest of the package, and not for users.
    """

    _component_noun: ClassVar[str] = "component"
    _choices: ClassVar[dict[str, Collection[Any]]] = {}  # the valid values of parameters that have few

    n_components: Components

    n_components_: int
    n_samples_: float
    n_passes_: int
    converged_: bool
    warnings_: list[str]
    trusted_: list[str]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.__doc__ = cls.__doc__ and with_shared_text(cls.__doc__)

    # The steps of a fit. `fit` checks the parameters and opens its input, and `_fit` does the rest.

    def _check_parameters(self) -> None:
        """Refuse any parameter that is wrong whatever the data."""
        for name, valid in {"missing": checks.POLICIES, "weighting": checks.WEIGHTINGS, **self._choices}.items():
            checks.check_choice(name, getattr(self, name), valid)
        checks.check_count("max_iter", self.max_iter)
        checks.check_tolerance(self.tol)
        anomalies.scheme_for(self)
        self._steps_of_fields()

    def _steps_of_fields(self) -> tuple[tuple[str, ...], ...]:
        """The steps that `preprocess` asks for in each field. It also checks them."""
        return (checked_steps(self.preprocess),)

    def _fit(self, posed: Posed, checkpoint: PathLike | None) -> Self:
        """Open any checkpoint, solve the problem, and take on the result."""
        saving = None
        if checkpoint is not None:
            treatment = posed.treatment
            start = [] if posed.start_from is None else posed.start_from._start_parameters()
            # missing="auto" begins as the treatment's policy does, so the two share their checkpoints.
            begun_as = copy.copy(self)
            begun_as.missing = treatment.missing
            saving = open_checkpoint(checkpoint, begun_as, posed.data.table, treatment.weights, treatment.design, start)
        return self._publish(self._solve(posed, saving), stacklevel=4)

    @abstractmethod
    def _solve(self, posed: Any, saving: Saving | None) -> Outcome:
        """Make the passes over the data, and work out the fitted attributes. The model is not changed."""

    def _publish(self, outcome: Outcome, stacklevel: int = 3) -> Self:
        """Take on a finished fit in one step, and then warn."""
        found = as_warnings(outcome.notes, outcome.layout)
        record = {"n_passes_": outcome.passes, "warnings_": [str(warning) for warning in found]}
        model = self._holding(outcome.fitted | record)
        for field in fields_of(model):
            vars(field).update(record, trusted_=sorted(trusted()))
        self.__dict__ = model.__dict__
        for warning in found:
            warnings.warn(warning, stacklevel=stacklevel)
        return self

    # The fitted state

    @property
    def is_fitted(self) -> bool:
        """Whether the model has components."""
        return "components_" in vars(self)

    @property
    def reading_(self) -> Any:
        """How the training input was read, and so how new input is; or None. A model of two fields gives a pair."""
        readings = tuple(field.layout_.reading for field in self._fields())
        return readings if len(readings) > 1 else readings[0]

    def _require_fit(self) -> None:
        if not self.is_fitted:
            raise NotFittedError(
                f"This {type(self).__name__} is not fitted yet. Call fit first, or load a saved model."
            )

    def _trusting(self) -> AbstractContextManager[None]:
        """A context in which the doubts that were settled for the fit are settled again.

        A fit that ends within it remembers them too, which is how `partial_fit` hands them on.
        """
        fields = self._fields() if self.is_fitted else (self,)
        return trusting(name for field in fields for name in vars(field).get("trusted_", ()))

    def _fields(self) -> tuple[Any, ...]:
        return (self,)

    def _fitted_attributes(self) -> Fitted:
        """The attributes that end in an underscore, by name. There are none before a fit."""
        return {name: value for name, value in vars(self).items() if name.endswith("_")}

    def _holding(self, fitted: Fitted) -> Self:
        """A model with these parameters and those fitted attributes."""
        for name, value in fitted.items():
            if isinstance(value, np.ndarray) and name not in quantities.QUANTITIES:
                raise TypeError(f"The fitted array {name} needs a row in QUANTITIES, in models/results/quantities.py.")
        model = copy.copy(self)
        model.__dict__ = {name: value for name, value in vars(self).items() if not name.endswith("_")} | fitted
        return model

    # Results

    def summary(self, *, cutoff: float = 0.1) -> SummaryText:
        """Describe the fitted model, as `scalable-fa info` does.

        Parameters
        ----------
        cutoff : float, default 0.1
            Smaller loadings are left blank in the text.

        Returns
        -------
        str
            A notebook shows it as tables.
        """
        self._require_fit()
        return tables.summary_text(self, self._tables(), cutoff)

    @abstractmethod
    def _key_facts(self) -> dict[str, str]:
        """The named lines at the head of `summary` and of the report."""

    def _tables(self) -> list[TextTable]:
        """The tables that follow the key facts."""
        return []

    def _component_label(self, component: int) -> str:
        """A component's name in a plot, with its strength if it has one."""
        return f"{self._component_noun} {component}"

    @abstractmethod
    def to_dataset(self) -> xr.Dataset:
        """Give every fitted quantity, with the training input's coordinates."""

    def save(
        self,
        path: PathLike,
        overwrite: bool = False,
        storage_options: dict[str, Any] | None = None,
        *,
        keep_rows: bool = False,
    ) -> None:
        """Write the model to a Zarr folder, which `scalable_fa.load` and `xarray.open_zarr` open.

        Parameters
        ----------
        path : path or URL
            The folder appears there only when it is whole.
        overwrite : bool, default False
            Whether to replace a Zarr store that is there.
        storage_options : dict, optional
            Passed to fsspec, and never saved.
        keep_rows : bool, default False
            Whether to store a summary from which the training rows could be recovered, as that of wide data can.

        Returns
        -------
        None
        """
        self._require_fit()
        stores.save(self._to_stored(keep_rows), path, overwrite, storage_options)

    @abstractmethod
    def _to_stored(self, keep_rows: bool) -> Stored:
        """What `save` writes."""

    @classmethod
    @abstractmethod
    def _from_stored(cls, stored: Stored) -> Self:
        """The fitted model that `load` gives."""

    # scikit-learn's protocol

    def __sklearn_is_fitted__(self) -> bool:
        return self.is_fitted

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing != "raise"
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _repr_html_inner(self) -> str:
        return tables.summary_text(self, [], 0)._repr_html_() if self.is_fitted else super()._repr_html_inner()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_inner()}
