"""The `.fa` accessor on DataArray and Dataset, with a method for each estimator in the registry."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import xarray as xr

from scalable_fa.models.registry import ESTIMATORS, Entry

OTHER_FIELD = """\
other : array, DataFrame, xarray object or path
    The second field, on any grid. Its samples are matched to these by label.
"""


@xr.register_dataarray_accessor("fa")
@xr.register_dataset_accessor("fa")
class Accessor:
    """The models of scalable-fa as methods of a DataArray or Dataset, such as `data.fa.pca(10)`.

    Each method takes an estimator's arguments together with those of its `fit`, and returns the fitted estimator,
    whose results carry the data's coordinates. The variables of a Dataset are fitted together, side by side.

    Examples
    --------
    >>> import numpy as np, xarray as xr, scalable_fa
    >>> data = xr.DataArray(np.random.default_rng(0).normal(size=(500, 12)), dims=("time", "site"))
    >>> data.fa.pca(2).transform(data).shape
    (500, 2)
    >>> [pattern.shape for pattern in data[:, :8].fa.mca(data[:, 8:], 2).patterns()]
    [(2, 8), (2, 4)]
    """

    def __init__(self, data: xr.DataArray | xr.Dataset) -> None:
        self._data = data


class _LazyMethod:
    """A method that imports its estimator when it is first looked up, so that importing xarray stays quick."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry

    def __get__(self, accessor: Accessor | None, owner: type | None = None) -> Any:
        return _method_for(self._entry).__get__(accessor, owner)


@cache
def _method_for(entry: Entry) -> Callable[..., Any]:
    """A function that makes an estimator and fits it, with the signature and the help of both steps."""
    estimator = entry.load_class()
    parameters = inspect.signature(estimator).parameters
    fit_parameters = list(inspect.signature(estimator.fit).parameters.values())[3:]  # after self, X and y
    inputs = ["self", "other"] if entry.n_fields == 2 else ["self"]
    signature = inspect.Signature(
        [
            *(inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in inputs),
            *parameters.values(),
            *(item.replace(kind=item.KEYWORD_ONLY) for item in fit_parameters),
        ]
    )

    def method(*arguments: Any, **keywords: Any) -> Any:
        given = signature.bind(*arguments, **keywords).arguments
        accessor, *others = (given.pop(name) for name in inputs)
        model = estimator(**{name: given.pop(name) for name in parameters if name in given})
        return model.fit(accessor._data, *others, **given)

    method.__name__ = entry.method
    method.__qualname__ = f"Accessor.{entry.method}"
    method.__doc__ = _help_for(entry)
    vars(method).update(__signature__=signature)
    return method


def _help_for(entry: Entry) -> str:
    """The estimator's description and parameters, followed by those of its `fit` from `sample_weight` on."""
    estimator = entry.load_class()
    description, parameters = _sections(estimator)
    of_fit = _sections(estimator.fit)[1]
    other = OTHER_FIELD if entry.n_fields == 2 else ""
    return (
        f"{description}Parameters\n----------\n{other}{parameters}{of_fit[of_fit.index('sample_weight :') :]}\n"
        f"Returns\n-------\n{entry.class_name}\n    Fitted to this data.\n"
    )


def _sections(documented: Any) -> tuple[str, str]:
    """The text of a docstring before its parameters, and the text of those."""
    description, _, rest = (inspect.getdoc(documented) or "").partition("Parameters\n----------\n")
    return description, re.split(r"\n\w+\n---", rest)[0].rstrip() + "\n"


for _entry in ESTIMATORS:
    setattr(Accessor, _entry.method, _LazyMethod(_entry))
