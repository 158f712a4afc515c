"""PCA, probabilistic PCA, factor analysis, mixtures of factor analysers and ICA for data larger than memory."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

from scalable_fa.models.registry import ESTIMATORS

if TYPE_CHECKING:  # for editors and type checkers, which do not run `__getattr__`
    from scalable_fa import plot as plot
    from scalable_fa.data.files.opener import open_data as open_data
    from scalable_fa.data.output.writer import write as write
    from scalable_fa.data.summary import Summary as Summary
    from scalable_fa.engine.system.doubts import DoubtError as DoubtError
    from scalable_fa.engine.system.files import TryLaterError as TryLaterError
    from scalable_fa.models.factor_analysis import FactorAnalysis as FactorAnalysis
    from scalable_fa.models.ica import ICA as ICA
    from scalable_fa.models.mixture import MixtureOfFactorAnalyzers as MixtureOfFactorAnalyzers
    from scalable_fa.models.paired.estimators import CCA as CCA
    from scalable_fa.models.paired.estimators import MCA as MCA
    from scalable_fa.models.pca import PCA as PCA
    from scalable_fa.models.ppca import PPCA as PPCA
    from scalable_fa.models.registry import load as load
    from scalable_fa.operations.bootstrap import bootstrap as bootstrap
    from scalable_fa.operations.inspect import inspect as inspect
    from scalable_fa.operations.plan import plan as plan
    from scalable_fa.operations.select import select as select
    from scalable_fa.operations.summarize import summarize as summarize
    from scalable_fa.operations.update import list_alarms as list_alarms
    from scalable_fa.operations.update import update as update
    from scalable_fa.reporting import report as report

__version__ = "0.3.0"

# Names are imported on first use, so that the command line starts without SciPy, scikit-learn and Dask.
_HOMES = {
    **{entry.class_name: f"scalable_fa.models.{entry.module}" for entry in ESTIMATORS},
    "Summary": "scalable_fa.data.summary",
    "summarize": "scalable_fa.operations.summarize",
    "open_data": "scalable_fa.data.files.opener",
    "inspect": "scalable_fa.operations.inspect",
    "write": "scalable_fa.data.output.writer",
    "load": "scalable_fa.models.registry",
    "plan": "scalable_fa.operations.plan",
    "select": "scalable_fa.operations.select",
    "bootstrap": "scalable_fa.operations.bootstrap",
    "update": "scalable_fa.operations.update",
    "list_alarms": "scalable_fa.operations.update",
    "report": "scalable_fa.reporting",
    "DoubtError": "scalable_fa.engine.system.doubts",
    "TryLaterError": "scalable_fa.engine.system.files",
    "ConvergenceWarning": "sklearn.exceptions",
}
__all__ = list(_HOMES)

# The accessor is registered as soon as anything has imported xarray, which takes several times as long as `--help`.
wrapt.register_post_import_hook(lambda _: importlib.import_module("scalable_fa.accessor"), "xarray")


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("scalable_fa.plot")
    if name not in _HOMES:
        raise AttributeError(f"module 'scalable_fa' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "plot", "__version__"]
