"""The `.fa` accessor on DataArray and Dataset. Each method imports its own model, to keep start-up short."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import xarray as xr

if TYPE_CHECKING:
    from scalable_fa.models.registry import CCA, ICA, MCA, PCA, PPCA, FactorAnalysis, MixtureOfFactorAnalyzers

Method = TypeVar("Method", bound=Callable[..., Any])

_COMMON_PARAMETERS = """\
climatology : str, optional
    A seasonal cycle to remove: a mean for each "month", "season", "dayofyear" or "hour", or for each value of a
    sample coordinate that is named; or three annual harmonics, with "harmonic". New data is given raw.
detrend : bool or int, default False
    True removes a line in time, and a number a polynomial of that degree.
dim : str or sequence of str, optional
    The dimensions along which the samples lie; all others are features. By default time, or else the first
    of two.
standardize : bool or str, default False
    True divides each feature by its standard deviation. "variable", or a coordinate's name, uses one scale for
    each group of features.
feature_weights : array, DataArray, Dataset, "coslat" or "area", optional
    A weight for each feature, of which 0 masks it. The names weight the cells of a grid by area.
missing : {"marginalize", "drop_rows", "drop_features", "mean", "raise"}
    What to do about scattered NaN. The default is "marginalize", which fits the observed entries. ICA, MCA and
    CCA cannot do that, and their default is "drop_rows".
tol : float, optional
    The tolerance at which an iterative solver stops. By default each solver has its own.
max_iter : int, default 1000
    The most iterations. A fit that stops short warns with `ConvergenceWarning`.
random_state : int, numpy.random.Generator or None, default 0
    The seed of every random choice.
sample_weight : array or DataArray, optional
    A frequency for each sample: a weight of 2 equals repeating it.
checkpoint : str or path-like, optional
    A folder in which progress is kept. Running the same fit again resumes from it.
"""


def _with_common_parameters(method: Method) -> Method:
    """Write the parameters that every model has into a method's docstring, so that `help` shows them all."""
    method.__doc__ = inspect.cleandoc(method.__doc__ or "").replace("{common_parameters}\n", _COMMON_PARAMETERS)
    return method


@xr.register_dataarray_accessor("fa")
@xr.register_dataset_accessor("fa")
class Accessor:
    """The models of scalable-fa as methods of a DataArray or Dataset, such as `data.fa.pca(10)`.

    Each method takes an estimator's arguments together with those of its `fit`, and returns the fitted estimator,
    whose results carry the data's coordinates. The variables of a Dataset are fitted together, side by side.
    """

    def __init__(self, data: xr.DataArray | xr.Dataset) -> None:
        self._data = data

    def _fit(
        self,
        estimator: Any,
        *arguments: Any,
        other: Any = None,
        sample_weight: Any = None,
        checkpoint: Any = None,
        **parameters: Any,
    ) -> Any:
        """Make an estimator and fit it to the data and any `other`, giving each keyword to the call that takes it."""
        model = estimator(*arguments, **parameters)
        return model.fit(self._data, other, sample_weight=sample_weight, checkpoint=checkpoint)

    @_with_common_parameters
    def pca(self, n_components: Any = None, **options: Any) -> PCA:
        """Fit principal component analysis (PCA). For a field, the components are its EOFs.

        Parameters
        ----------
        n_components : int, float, str or None, default None
            How many components to keep: a number, a share of the variance in (0, 1), or one of the rules "minka",
            "scree", "parallel" and "bic". None keeps the numerical rank.
        solver : {"auto", "covariance", "tsqr", "gram", "krylov", "em"}, default "auto"
            "covariance" and "tsqr" take one pass over the data, and memory for a features by features matrix.
            "krylov" and "em" take several passes and far less memory.
        center : bool, default True
            Whether to subtract the mean.
        whiten : bool, default False
            Whether scores have unit variance.
        rotation : {"varimax", "quartimax", "promax", "oblimin"}, optional
            A rotation towards simple structure. The first two keep the components uncorrelated.
        {common_parameters}

        Returns
        -------
        PCA
            The fitted model. Its `patterns` gives the components, and its `transform` the scores.

        Examples
        --------
        >>> import numpy as np
        >>> import xarray as xr
        >>> import scalable_fa
        >>> rng = np.random.default_rng(0)
        >>> values = rng.normal(size=(500, 2)) @ rng.normal(size=(2, 12)) + rng.normal(size=(500, 12))
        >>> data = xr.DataArray(values, dims=("time", "site"))
        >>> data.fa.pca(2).transform(data).shape
        (500, 2)
        """
        from scalable_fa.models.pca import PCA

        return self._fit(PCA, n_components, **options)

    @_with_common_parameters
    def ppca(self, n_components: Any = None, **options: Any) -> PPCA:
        """Fit probabilistic PCA: factors, plus noise of the same variance in every feature.

        Parameters
        ----------
        n_components : int, float, str or None, default None
            How many components to keep: a number, a share of the variance in (0, 1), or one of the rules "minka",
            "scree", "parallel" and "bic". None keeps one less than the numerical rank.
        solver : {"auto", "closed_form", "gram", "em"}, default "auto"
            "auto" takes the closed form, or EM where there are gaps.
        rotation : {"varimax", "quartimax", "promax", "oblimin"}, optional
            A rotation towards simple structure. The first two keep the components uncorrelated.
        {common_parameters}

        Returns
        -------
        PPCA
            The fitted model. Its `impute` fills gaps, and its `score` gives the log-likelihood.

        Examples
        --------
        >>> import numpy as np
        >>> import xarray as xr
        >>> import scalable_fa
        >>> rng = np.random.default_rng(0)
        >>> values = rng.normal(size=(500, 2)) @ rng.normal(size=(2, 12)) + rng.normal(size=(500, 12))
        >>> data = xr.DataArray(values, dims=("time", "site"))
        >>> data[0, 0] = np.nan
        >>> filled = data.fa.ppca(2).impute(data)
        >>> int(filled.isnull().sum())
        0
        """
        from scalable_fa.models.ppca import PPCA

        return self._fit(PPCA, n_components, **options)

    @_with_common_parameters
    def factor_analysis(self, n_components: Any = None, **options: Any) -> FactorAnalysis:
        """Fit factor analysis: factors, plus noise with its own variance in each feature.

        Parameters
        ----------
        n_components : int, float, str or None, default None
            How many factors to keep: a number, a share of the variance in (0, 1), or one of the rules "minka",
            "scree", "parallel" and "bic". None keeps the most that the data can identify.
        solver : {"auto", "profile", "em"}, default "auto"
            "profile" takes one pass over the data, and memory for a features by features matrix. "em" takes a pass
            for each iteration.
        min_uniqueness : float, default 1e-6
            The floor on each feature's noise, as a share of its variance.
        rotation : {"varimax", "quartimax", "promax", "oblimin"}, optional
            A rotation towards simple structure. The first two keep the factors uncorrelated.
        {common_parameters}

        Returns
        -------
        FactorAnalysis
            The fitted model. Its `loadings` gives a table of loadings, and its `transform` the factor scores.

        Examples
        --------
        >>> import numpy as np
        >>> import xarray as xr
        >>> import scalable_fa
        >>> rng = np.random.default_rng(0)
        >>> values = rng.normal(size=(500, 2)) @ rng.normal(size=(2, 12)) + rng.normal(size=(500, 12))
        >>> data = xr.DataArray(values, dims=("time", "site"))
        >>> data.fa.factor_analysis(2, rotation="varimax").transform(data).shape
        (500, 2)
        """
        from scalable_fa.models.factor_analysis import FactorAnalysis

        return self._fit(FactorAnalysis, n_components, **options)

    @_with_common_parameters
    def mixture(self, n_clusters: int = 2, n_components: int = 1, **options: Any) -> MixtureOfFactorAnalyzers:
        """Fit a mixture of factor analysers: clusters of samples, each with its own factors.

        Parameters
        ----------
        n_clusters : int, default 2
            The number of clusters.
        n_components : int, default 1
            The number of factors in each cluster.
        noise : {"shared", "per_cluster", "isotropic"}, default "shared"
            The noise variances: one for each feature, one for each cluster and feature, or one for each cluster.
        n_init : int, default 6
            The number of starts to try, on a sample of the data.
        init : array of labels or MixtureOfFactorAnalyzers, optional
            A cluster for each sample, or a fitted mixture, to start from instead.
        min_uniqueness : float, default 1e-6
            The floor on each feature's noise, as a share of its variance.
        {common_parameters}

        Returns
        -------
        MixtureOfFactorAnalyzers
            The fitted model. Its `predict` gives each sample's cluster.

        Examples
        --------
        >>> import numpy as np
        >>> import xarray as xr
        >>> import scalable_fa
        >>> rng = np.random.default_rng(0)
        >>> values = rng.normal(size=(500, 2)) @ rng.normal(size=(2, 12)) + rng.normal(size=(500, 12))
        >>> data = xr.DataArray(values, dims=("time", "site"))
        >>> data[:200] += 10
        >>> clusters = data.fa.mixture(2, 1).predict(data)
        >>> sorted(np.bincount(clusters).tolist())
        [200, 300]
        """
        from scalable_fa.models.mixture import MixtureOfFactorAnalyzers

        return self._fit(MixtureOfFactorAnalyzers, n_clusters, n_components, **options)

    @_with_common_parameters
    def ica(self, n_components: Any = None, **options: Any) -> ICA:
        """Fit independent component analysis (ICA): independent sources that are not Gaussian, mixed linearly.

        Parameters
        ----------
        n_components : int, float, str or None, default None
            How many sources to keep: a number, a share of the variance in (0, 1), or one of the rules "minka",
            "scree", "parallel" and "bic". None keeps the numerical rank.
        prior : {"auto", "laplace", "uniform"}, default "auto"
            The sources' distribution: peaked, flat, or with "auto" chosen for each source.
        reduction : {"pca", "fa"}, default "pca"
            How the data is first reduced to `n_components` dimensions. "fa" allows each feature its own noise.
        n_init : int, default 1
            The number of random starts. With several, the model's `stability_` tells how well they agree.
        max_samples : int, optional
            Unmix on a random sample of this many rows. The reduction still uses them all.
        {common_parameters}

        Returns
        -------
        ICA
            The fitted model. Its `transform` gives the sources, and its `remove` takes some out of the data.

        Examples
        --------
        >>> import numpy as np
        >>> import xarray as xr
        >>> import scalable_fa
        >>> rng = np.random.default_rng(0)
        >>> values = rng.laplace(size=(500, 2)) @ rng.normal(size=(2, 6))
        >>> data = xr.DataArray(values, dims=("time", "site"))
        >>> data.fa.ica(2).transform(data).shape
        (500, 2)
        """
        from scalable_fa.models.ica import ICA

        return self._fit(ICA, n_components, **options)

    @_with_common_parameters
    def mca(self, other: Any, n_components: int | None = None, **options: Any) -> MCA:
        """Fit maximum covariance analysis (MCA): the patterns of this field and of another that covary the most.

        `dim`, `standardize` and `feature_weights` may each be a pair, with a value for either field.

        Parameters
        ----------
        other : array, DataFrame, xarray object or path
            The second field, on any grid. Its samples are matched to these by label.
        n_components : int or None, default None
            How many modes to keep. None keeps all that there are.
        solver : {"auto", "covariance", "gram", "krylov"}, default "auto"
            "covariance" takes memory for a features by features matrix, and "gram" for samples by samples. "krylov"
            takes many passes and far less memory.
        {common_parameters}

        Returns
        -------
        MCA
            The fitted model. Its `patterns` and its `transform` give a pair.

        Examples
        --------
        >>> import numpy as np
        >>> import xarray as xr
        >>> import scalable_fa
        >>> rng = np.random.default_rng(0)
        >>> values = rng.normal(size=(500, 2)) @ rng.normal(size=(2, 12)) + rng.normal(size=(500, 12))
        >>> data = xr.DataArray(values, dims=("time", "site"))
        >>> [pattern.shape for pattern in data[:, :8].fa.mca(data[:, 8:], 2).patterns()]
        [(2, 8), (2, 4)]
        """
        from scalable_fa.models.paired.estimators import MCA

        return self._fit(MCA, n_components, other=other, **options)

    @_with_common_parameters
    def cca(self, other: Any, n_components: int | None = None, n_pcs: Any = None, **options: Any) -> CCA:
        """Fit canonical correlation analysis (CCA): the scores of this field and of another that correlate the most.

        `dim`, `standardize` and `feature_weights` may each be a pair, with a value for either field.

        Parameters
        ----------
        other : array, DataFrame, xarray object or path
            The second field, on any grid. Its samples are matched to these by label.
        n_components : int or None, default None
            How many modes to keep. None keeps all that there are.
        n_pcs : int, float, None or a pair of them, default None
            How many principal components of each field to use, or what fraction of its variance. None uses every
            feature, which needs far more samples than features.
        solver : {"auto", "covariance", "gram", "krylov"}, default "auto"
            "covariance" takes memory for a features by features matrix, and "gram" for samples by samples. "krylov"
            takes many passes and far less memory.
        {common_parameters}

        Returns
        -------
        CCA
            The fitted model. Its `patterns` and its `transform` give a pair.

        Examples
        --------
        >>> import numpy as np
        >>> import xarray as xr
        >>> import scalable_fa
        >>> rng = np.random.default_rng(0)
        >>> values = rng.normal(size=(500, 2)) @ rng.normal(size=(2, 12)) + rng.normal(size=(500, 12))
        >>> data = xr.DataArray(values, dims=("time", "site"))
        >>> [pattern.shape for pattern in data[:, :8].fa.cca(data[:, 8:], 2, n_pcs=3).patterns()]
        [(2, 8), (2, 4)]
        """
        from scalable_fa.models.paired.estimators import CCA

        return self._fit(CCA, n_components, n_pcs, other=other, **options)
